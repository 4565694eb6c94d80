// Attention for one new token on the CPU: checks, outputs and threads around core.h.
#include <opdeck/binding.h>

#include "core.h"

namespace opdeck::attention {
namespace {

Tensor decode_attention(Tensor query, Tensor key, Tensor value, OptionalTensor mask, double scale) {
  check_floats(query, "query");
  const Dtype dtype = query.scalar_type();
  check_dtype(key, dtype, "key"), check_dtype(value, dtype, "value");
  OPDECK_CHECK(query.dim() == 4 && key.dim() == 4, "query and key must have four dimensions, not ",
               describe(query.sizes()), " and ", describe(key.sizes()));
  const int64_t batch = key.size(0), kv_heads = key.size(1), tokens = key.size(2);
  const int64_t size = key.size(3), heads = query.size(1);
  OPDECK_CHECK(kv_heads > 0 && heads % kv_heads == 0, "key's ", kv_heads,
               " heads must divide query's ", heads);
  check_shape(query, {batch, heads, 1, size}, "query");
  check_shape(value, key.sizes(), "value");
  const bool shared_mask = mask && mask->dim() > 0 && mask->size(0) == 1;
  if (mask) {
    check_dtype(*mask, Dtype::Bool, "mask");
    check_shape(*mask, {shared_mask ? 1 : batch, 1, 1, tokens}, "mask");
    mask = contiguous(*mask);
  }
  query = contiguous(query), key = contiguous(key), value = contiguous(value);

  Tensor output = empty({batch, 1, heads * size}, dtype);
  const int64_t rows = batch * heads;
  const int64_t parts = std::min(thread_count(), divide_up(rows, grain_for(2 * tokens * size)));
  const int64_t pitch = divide_up(tokens, 16) * 16;
  const Scratch<float> scores(parts * pitch);
  const uint8_t* masks = data<uint8_t>(mask);
  with_float_type(dtype, [&]<class T>(T) {
    const T *queries = data<T>(query), *keys = data<T>(key), *values = data<T>(value);
    T* outputs = mutable_data<T>(output);
    parallel_for(parts, 1, [&](int64_t first, int64_t last) {
      for (int64_t row = rows * first / parts; row < rows * last / parts; ++row) {
        const int64_t cached = row / (heads / kv_heads) * tokens * size;
        const uint8_t* own_mask = masks && !shared_mask ? masks + row / heads * tokens : masks;
        attend(queries + row * size, keys + cached, values + cached, own_mask, tokens, size, scale,
               scores.get() + first * pitch, outputs + row * size);
      }
    });
  });
  return output;
}

}  // namespace
}  // namespace opdeck::attention

OPDECK_KERNELS(m) { m.impl("decode_attention", TORCH_BOX(&opdeck::attention::decode_attention)); }
