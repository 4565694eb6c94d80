// The gated activation on the CPU.
#include <opdeck/binding.h>
#include <opdeck/exp.h>

namespace opdeck::activation {
namespace {

Tensor gated_silu(Tensor input) {
  check_floats(input, "x");
  const Rows x(input, "x");
  OPDECK_CHECK(x.width % 2 == 0, "x must end in an even size, not ", describe(input.sizes()));
  const int64_t n = x.width / 2;
  Tensor output = empty(with_last(input.sizes(), n), input.scalar_type());
  with_float_type(input.scalar_type(), [&]<class T>(T) {
    const T* xs = x.data<T>();
    T* ys = mutable_data<T>(output);
    launch(x.count, grain_for(2 * n), [=, stride = x.stride](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T* gates = xs + row * stride;
        T* y = ys + row * n;
        for_each_vector(n, [&](int64_t i, auto count) OPDECK_LAMBDA {
          const Floats gate = load(gates + i, count);
          store(y + i, gate / (1 + exp(-gate)) * load(gates + n + i, count), count);
        });
      }
    });
  });
  return output;
}

}  // namespace
}  // namespace opdeck::activation

OPDECK_KERNELS(m) { m.impl("gated_silu", TORCH_BOX(&opdeck::activation::gated_silu)); }
