// The rotary position embedding on the CPU.
#include <opdeck/binding.h>

namespace opdeck::rotary {
namespace {

template <class T>
OPDECK_INLINE void rotate(const T* x, const float* cos, const float* sin, T* y, int64_t half) {
  for_each_vector(half, [&](int64_t i, auto count) OPDECK_LAMBDA {
    const int64_t j = i + half;
    const Floats first = load(x + i, count), second = load(x + j, count);
    store(y + i, first * load(cos + i, count) - second * load(sin + i, count), count);
    store(y + j, second * load(cos + j, count) + first * load(sin + j, count), count);
  });
}

std::tuple<Tensor, Tensor, Tensor> split_rotary(Tensor qkv, Tensor cos, Tensor sin, int64_t heads,
                                                int64_t kv_heads) {
  check_floats(qkv, "qkv"), check_floats(cos, "cos"), check_floats(sin, "sin");
  OPDECK_CHECK(qkv.dim() == 3 && cos.dim() == 3, "qkv and cos must have three dimensions, not ",
               describe(qkv.sizes()), " and ", describe(cos.sizes()));
  const int64_t batch = qkv.size(0), tokens = qkv.size(1), size = cos.size(2);
  OPDECK_CHECK(size % 2 == 0, "cos must end in an even size, not ", size);
  OPDECK_CHECK(0 < std::min(heads, kv_heads) && std::max(heads, kv_heads) < 1 << 20,
               "heads and kv_heads must be from 1 to 2^20, not ", heads, " and ", kv_heads);
  const int64_t tables = cos.size(0) == 1 ? 1 : batch;
  check_shape(cos, {tables, tokens, size}, "cos");
  check_shape(sin, cos.sizes(), "sin");
  check_shape(qkv, {batch, tokens, (heads + 2 * kv_heads) * size}, "qkv");
  cos = contiguous(cos, Dtype::Float), sin = contiguous(sin, Dtype::Float);
  const Rows x(qkv, "qkv");

  const Dtype dtype = qkv.scalar_type();
  const Tensor query = empty({batch, heads, tokens, size}, dtype);
  const Tensor key = empty({batch, kv_heads, tokens, size}, dtype);
  const Tensor value = empty({batch, kv_heads, tokens, size}, dtype);
  const float *cosines = data<float>(cos), *sines = data<float>(sin);
  with_float_type(dtype, [&]<class T>(T) {
    const T* xs = x.data<T>();
    T* outputs[] = {mutable_data<T>(query), mutable_data<T>(key), mutable_data<T>(value)};
    const int64_t stride = x.stride;
    launch(size ? x.count : 0, grain_for(x.width), [=](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t sequence = row / tokens, token = row % tokens;
        const int64_t angles = (tables == 1 ? token : row) * size;
        const T* from = xs + row * stride;
        for (int part = 0; part < 3; ++part) {
          const int64_t count = part == 0 ? heads : kv_heads;
          for (int64_t head = 0; head < count; ++head, from += size) {
            T* to = outputs[part] + ((sequence * count + head) * tokens + token) * size;
            if (part == 2) {
              std::copy_n(from, size, to);
            } else {
              rotate(from, cosines + angles, sines + angles, to, size / 2);
            }
          }
        }
      }
    });
  });
  return {query, key, value};
}

}  // namespace
}  // namespace opdeck::rotary

OPDECK_KERNELS(m) { m.impl("split_rotary", TORCH_BOX(&opdeck::rotary::split_rotary)); }
