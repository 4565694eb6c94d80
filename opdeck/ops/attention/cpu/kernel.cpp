// Attention on the CPU: checks, outputs and threads around core.h.
#include <opdeck/binding.h>

#include "core.h"
#include "pack.h"

namespace opdeck::attention {
namespace {

// Each panel reads and transposes all its keys, so a large one pays even where its scores outgrow
// the second-level cache. They should stay within a core's share of the third.
constexpr int64_t kScoresInPanel = 400 << 10;

// A tensor of four dimensions as rows. One of size 1 serves every index.
struct Strided {
  OptionalTensor tensor;
  int64_t strides[3] = {};

  explicit Strided(const OptionalTensor& source) : tensor(source) {
    if (!tensor) return;
    if (tensor->size(3) > 1 && tensor->stride(3) != 1) tensor = contiguous(*tensor);
    for (int d = 0; d < 3; ++d) {
      strides[d] = tensor->size(d) > 1 && tensor->numel() ? tensor->stride(d) : 0;
    }
  }

  template <class T>
  auto rows() const {
    return
        [start = data<T>(tensor), batch = strides[0], head = strides[1], token = strides[2]](
            int64_t b, int64_t h, int64_t t) { return start + b * batch + h * head + t * token; };
  }
};

struct Options {
  float scale, cap = 0;
  bool causal = false;
  int64_t window = 0;
  OptionalTensor sinks = std::nullopt;
};

bool is_packed(const Tensor& heads) { return heads.scalar_type() == Dtype::Byte; }
int64_t head_size(const Tensor& heads) {
  return is_packed(heads) ? codes_in(heads.size(3)) : heads.size(3);
}

// Calls body(T{}, Stored{}) with the types of the queries, and of the keys and values.
template <class Body>
void with_types(const Tensor& query, const Tensor& key, Body&& body) {
  with_float_type(query.scalar_type(), [&]<class T>(T) {
    if (key.scalar_type() == query.scalar_type()) return body(T{}, T{});
    if (key.scalar_type() == Dtype::BFloat16) return body(T{}, BFloat16{});
    if (key.scalar_type() == Dtype::Half) return body(T{}, Half{});
    body(T{}, uint8_t{});
  });
}

Tensor run(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
           const OptionalTensor& bias, const Options& options) {
  const int64_t batch = query.size(0), heads = query.size(1), length = query.size(2);
  const int64_t kv_heads = key.size(1), group = heads / kv_heads, rows = length * group;
  const Sizes sizes{head_size(key), head_size(value), key.size(2), options.scale, options.cap};
  const Tensor output = empty({batch, length, heads * sizes.value}, query.scalar_type());
  if (!output.numel()) return output;

  const int64_t fitting = std::max<int64_t>(kScoresInPanel / pitch_for(sizes.tokens), 8 * kRows);
  const int64_t share = std::max<int64_t>(batch * kv_heads * rows / thread_count(), 4 * kRows);
  const int64_t most = std::min({fitting, share, kMostQueries}) / kRows * kRows;
  const int64_t panels = divide_up(rows, most);
  const int64_t panel = std::min(rows, divide_up(divide_up(rows, panels), kRows) * kRows);
  const int64_t items = batch * kv_heads * panels;
  const int64_t work = panel * sizes.tokens * (sizes.key + sizes.value);
  const int64_t parts = std::min(thread_count(), divide_up(items, grain_for(work)));
  const Scratch<float> memory(parts * sizes.scratch(panel));
  const Strided q(query), k(key), v(value), masks(mask), biases(bias);
  OptionalTensor sinks = options.sinks;
  if (sinks) sinks = contiguous(*sinks);
  const bool is_sink_by_query = sinks && sinks->dim() == 3;
  const bool has_wide_sinks = sinks && sinks->scalar_type() == Dtype::Float;

  with_types(query, key, [&]<class T, class Stored>(T, Stored) {
    const auto sink_of = [=, each = data<char>(sinks)](int64_t b, int64_t h, int64_t t) {
      if (!each) return kNoSink;
      const int64_t at = is_sink_by_query ? (b * heads + h) * length + t : h;
      return has_wide_sinks ? reinterpret_cast<const float*>(each)[at]
                            : float(load(reinterpret_cast<const T*>(each) + at, 1)[0]);
    };
    const auto attend_to = [=, causal = options.causal, window = options.window,
                            outputs = mutable_data<T>(output), queries = q.rows<T>(),
                            keys = k.rows<Stored>(), values = v.rows<Stored>(),
                            mask = masks.rows<uint8_t>(), bias = biases.rows<T>(),
                            key_stride = k.strides[2],
                            value_stride = v.strides[2]](int64_t item, float* scratch) {
      const int64_t b = item / panels / kv_heads, kv_head = item / panels % kv_heads;
      const int64_t first = item % panels * panel, count = std::min(panel, rows - first);
      Query<T> panel_queries[kMostQueries];
      for (int64_t r = 0; r < count; ++r) {
        const int64_t t = (first + r) / group, h = kv_head * group + (first + r) % group;
        const int64_t after = std::max<int64_t>(0, sizes.tokens - (length - 1 - t));
        const Range seen{window ? std::max<int64_t>(0, after - window) : 0,
                         causal ? after : sizes.tokens};
        panel_queries[r] = {queries(b, h, t), mask(b, h, t), bias(b, h, t),
                            outputs + ((b * length + t) * heads + h) * sizes.value,
                            counted_keys(mask(b, h, t), bias(b, h, t), seen), sink_of(b, h, t)};
      }
      const Memory<Stored> seen{{keys(b, kv_head, 0), key_stride, sizes.key},
                                {values(b, kv_head, 0), value_stride, sizes.value}};
      if (count > 0) attend(panel_queries, count, seen, sizes, scratch);
    };
    // In turns, since later panels of a causal call have more keys.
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
void check_by_score(const OptionalTensor& tensor, Dtype dtype, const char* name,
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
  for (const Tensor* heads : {&key, &value}) {
    const int64_t width = heads->size(3);
    OPDECK_CHECK(!is_packed(*heads) || row_bytes(codes_in(width)) == width, "no head packs into ",
                 width, " bytes");
  }
}

Tensor checked_run(const Tensor& query, const Tensor& key, const Tensor& value,
                   const OptionalTensor& mask, const OptionalTensor& bias, const Options& options,
                   bool is_narrow = false) {
  check_heads(query, key, value, is_narrow);
  const int64_t batch = key.size(0), tokens = key.size(2);
  check_shape(query, {batch, query.size(1), query.size(2), head_size(key)}, "query");
  check_values(key, value);
  const std::vector<int64_t> scores{batch, query.size(1), query.size(2), tokens};
  check_by_score(mask, Dtype::Bool, "mask", scores);
  check_by_score(bias, query.scalar_type(), "bias", scores);
  OPDECK_CHECK(options.window >= 0 && options.cap >= 0, "window and softcap must not be negative");
  if (const OptionalTensor& sinks = options.sinks) {
    const bool is_wide = sinks->scalar_type() == Dtype::Float;
    check_dtype(*sinks, is_wide ? Dtype::Float : query.scalar_type(), "sinks");
    const std::vector<int64_t> by_head{query.size(1)};
    check_shape(*sinks, sinks->dim() == 3 ? leading(query.sizes()) : Shape(by_head), "sinks");
  }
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
