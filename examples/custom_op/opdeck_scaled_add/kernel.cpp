// scaled_add on the CPU. opdeck builds it for the widest vectors that the processor has.
#include <opdeck/binding.h>

namespace {

using namespace opdeck;

Tensor scaled_add(Tensor x, Tensor y, double alpha) {
  check_floats(x, "x");
  check_dtype(y, x.scalar_type(), "y");
  check_shape(y, x.sizes(), "y");
  x = contiguous(x), y = contiguous(y);
  Tensor result = empty(x.sizes(), x.scalar_type());

  with_float_type(x.scalar_type(), [&]<class T>(T) {
    const T *xs = data<T>(x), *ys = data<T>(y);
    T* results = mutable_data<T>(result);
    const Floats scale = splat(static_cast<float>(alpha));
    parallel_for(x.numel(), grain_for(1), [&](int64_t begin, int64_t end) {
      for_each_vector(end - begin, [&](int64_t offset, auto count) OPDECK_LAMBDA {
        const int64_t i = begin + offset;
        store(results + i, fma(load(ys + i, count), scale, load(xs + i, count)), count);
      });
    });
  });
  return result;
}

}  // namespace

OPDECK_KERNELS(m) { m.impl("scaled_add", TORCH_BOX(&scaled_add)); }
