// Attention on the CPU: checks, outputs and threads around core.h.
#include <opdeck/binding.h>

#include "core.h"
#include "pack.h"
#include "tensors.h"

namespace opdeck::attention {
namespace {

struct Options {
  float scale, cap = 0;
  bool causal = false;
  int64_t window = 0;
  OptionalTensor sinks = std::nullopt;
};

Tensor run(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
           const OptionalTensor& bias, const Options& options) {
  const int64_t batch = query.size(0), heads = query.size(1), length = query.size(2);
  const int64_t kv_heads = key.size(1), group = heads / kv_heads, rows = length * group;
  const Sizes sizes{head_size(key), head_size(value), key.size(2), options.scale, options.cap};
  const Tensor output = empty({batch, length, heads * sizes.value}, query.scalar_type());
  if (!output.numel()) return output;

  const int64_t panel = panel_for(batch * kv_heads, rows, sizes.tokens, thread_count());
  const int64_t panels = divide_up(rows, panel), items = batch * kv_heads * panels;
  const int64_t work = panel * sizes.tokens * (sizes.key + sizes.value);
  const int64_t parts = std::min(thread_count(), divide_up(items, grain_for(work)));
  const Scratch<float> memory(parts * sizes.scratch(panel));
  const Strided q(query), k(key), v(value), masks(mask), biases(bias);
  const Sinks sinks(options.sinks);

  with_types(query, key, [&]<class T, class Stored>(T, Stored) {
    const auto sink_of = sinks.of_queries<T>(heads, length);
    const auto attend_to = [=, causal = options.causal, window = options.window,
                            outputs = mutable_data<T>(output), queries = q.rows<T>(),
                            keys = k.rows<Stored>(), values = v.rows<Stored>(),
                            mask = masks.rows<uint8_t>(), bias = biases.rows<T>(),
                            key_stride = k.strides[2],
                            value_stride = v.strides[2]](int64_t item, float* scratch) {
      const int64_t b = item / panels / kv_heads, kv_head = item / panels % kv_heads;
      const int64_t first = item % panels * panel, count = std::min(panel, rows - first);
      Query<T> panel_queries[kMaxQueries];
      for (int64_t r = 0; r < count; ++r) {
        const int64_t t = (first + r) / group, h = kv_head * group + (first + r) % group;
        const int64_t after = std::max<int64_t>(0, sizes.tokens - (length - 1 - t));
        const Range seen{window ? std::max<int64_t>(0, after - window) : 0,
                         causal ? after : sizes.tokens};
        panel_queries[r] = {queries(b, h, t), mask(b, h, t), bias(b, h, t),
                            outputs + ((b * length + t) * heads + h) * sizes.value,
                            unmasked_keys(mask(b, h, t), bias(b, h, t), seen), sink_of(b, h, t)};
      }
      const KvHead<Stored> seen{{keys(b, kv_head, 0), key_stride, sizes.key},
                                {values(b, kv_head, 0), value_stride, sizes.value}};
      attend(panel_queries, count, seen, sizes, scratch);
    };
    // Panels are dealt out round-robin, since the later ones of a causal call have more keys.
    launch(parts, 1, [=, scratch = memory.get()](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        for (int64_t item = part; item < items; item += parts) {
          attend_to(item, scratch + part * sizes.scratch(panel));
        }
      }
    });
  });
  return output;
}

void check_heads(const Tensor& query, const Tensor& key, const Tensor& value, bool is_narrow) {
  check_floats(query, "query");
  const Dtype stored = is_narrow ? key.scalar_type() : query.scalar_type();
  OPDECK_CHECK(!is_narrow || stored == Dtype::Half || stored == Dtype::BFloat16 || is_packed(key),
               "key must be float16, bfloat16 or uint8, not ", stored);
  check_dtype(key, stored, "key"), check_dtype(value, stored, "value");
  OPDECK_CHECK(query.dim() == 4 && key.dim() == 4, "query and key must have four dimensions, not ",
               describe(query.sizes()), " and ", describe(key.sizes()));
  OPDECK_CHECK(key.size(1) > 0 && query.size(1) % key.size(1) == 0, "key's ", key.size(1),
               " heads must divide query's ", query.size(1));
}

// Each of its first three sizes is the scores' or 1.
void check_broadcasts_to_scores(const OptionalTensor& tensor, Dtype dtype, const char* name,
                    std::vector<int64_t> scores) {
  if (!tensor) return;
  check_dtype(*tensor, dtype, name);
  for (int d = 0; d < 3 && tensor->dim() == 4; ++d) {
    if (tensor->size(d) == 1) scores[d] = 1;
  }
  check_shape(*tensor, scores, name);
}

void check_values(const Tensor& key, const Tensor& value) {
  const int64_t size = value.dim() == 4 ? value.size(3) : key.size(3);
  check_shape(value, {key.size(0), key.size(1), key.size(2), size}, "value");
  check_packing(key), check_packing(value);
}

Tensor checked_run(const Tensor& query, const Tensor& key, const Tensor& value,
                   const OptionalTensor& mask, const OptionalTensor& bias, const Options& options,
                   bool is_narrow = false) {
  check_heads(query, key, value, is_narrow);
  const int64_t batch = key.size(0), tokens = key.size(2);
  check_shape(query, {batch, query.size(1), query.size(2), head_size(key)}, "query");
  check_values(key, value);
  const std::vector<int64_t> scores{batch, query.size(1), query.size(2), tokens};
  check_broadcasts_to_scores(mask, Dtype::Bool, "mask", scores);
  check_broadcasts_to_scores(bias, query.scalar_type(), "bias", scores);
  OPDECK_CHECK(options.window >= 0 && options.cap >= 0, "window and softcap must not be negative");
  check_sinks(query, options.sinks);
  return run(query, key, value, mask, bias, options);
}

Tensor attention(Tensor query, Tensor key, Tensor value, OptionalTensor mask, OptionalTensor bias,
                 double scale, bool causal, int64_t window, double cap) {
  return checked_run(query, key, value, mask, bias, {float(scale), float(cap), causal, window});
}

Tensor attention_with_sinks(Tensor query, Tensor key, Tensor value, OptionalTensor mask,
                            OptionalTensor bias, double scale, bool causal, int64_t window,
                            double cap, Tensor sinks) {
  const Options options{float(scale), float(cap), causal, window, sinks};
  return checked_run(query, key, value, mask, bias, options);
}

Tensor narrow_attention(Tensor query, Tensor key, Tensor value, OptionalTensor mask,
                        OptionalTensor bias, double scale, bool causal, int64_t window, double cap,
                        OptionalTensor sinks) {
  const Options options{float(scale), float(cap), causal, window, sinks};
  return checked_run(query, key, value, mask, bias, options, true);
}

Tensor decode_attention(Tensor query, Tensor key, Tensor value, OptionalTensor mask, double scale) {
  check_heads(query, key, value, false);
  check_shape(query, {key.size(0), query.size(1), 1, key.size(3)}, "query");
  check_values(key, value);
  if (mask) {
    const bool is_shared = mask->dim() > 0 && mask->size(0) == 1;
    check_dtype(*mask, Dtype::Bool, "mask");
    check_shape(*mask, {is_shared ? 1 : key.size(0), 1, 1, key.size(2)}, "mask");
  }
  return run(query, key, value, mask, std::nullopt, {float(scale)});
}

Tensor pack_heads(Tensor input) {
  check_floats(input, "x");
  const Rows x(input, "x");
  const int64_t size = x.width, width = row_bytes(size), stride = x.stride;
  const Tensor output = empty(with_last(input.sizes(), width), Dtype::Byte);
  with_float_type(input.scalar_type(), [&]<class T>(T) {
    const T* heads = x.data<T>();
    uint8_t* rows = mutable_data<uint8_t>(output);
    launch(size ? x.count : 0, grain_for(size), [=](int64_t begin, int64_t end) {
      for (int64_t r = begin; r < end; ++r) pack_head(heads + r * stride, size, rows + r * width);
    });
  });
  return output;
}

}  // namespace
}  // namespace opdeck::attention

OPDECK_KERNELS(m) {
  m.impl("attention", TORCH_BOX(&opdeck::attention::attention));
  m.impl("attention_with_sinks", TORCH_BOX(&opdeck::attention::attention_with_sinks));
  m.impl("decode_attention", TORCH_BOX(&opdeck::attention::decode_attention));
  m.impl("narrow_attention", TORCH_BOX(&opdeck::attention::narrow_attention));
  m.impl("pack_heads", TORCH_BOX(&opdeck::attention::pack_heads));
}
