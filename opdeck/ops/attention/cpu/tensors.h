// Shared with paged attention: tensors as pointers, their checks, and the size of a panel.
#pragma once

#include <opdeck/binding.h>

#include "core.h"

namespace opdeck::attention {

// Each panel reads and transposes all its keys, so a large one pays even where its scores outgrow
// the second-level cache. They should stay within a core's share of the third.
constexpr int64_t kScoresInPanel = 400 << 10;
// Only an expanded tensor has more, and the size of their scores would overflow.
constexpr int64_t kMaxTokens = int64_t{1} << 40;

// How many of a head's `rows` queries make a panel, in a call with `heads` such heads.
inline int64_t panel_for(int64_t heads, int64_t rows, int64_t tokens, int64_t threads) {
  OPDECK_ENSURE(tokens <= kMaxTokens, "there is not enough memory for ", tokens, " tokens");
  const int64_t fitting = std::max<int64_t>(kScoresInPanel / pitch_for(tokens), 8 * kRows);
  const int64_t share = std::max<int64_t>(heads * rows / threads, 4 * kRows);
  const int64_t most = std::min({fitting, share, kMaxQueries}) / kRows * kRows;
  return std::min(rows, divide_up(divide_up(rows, divide_up(rows, most)), kRows) * kRows);
}

// The rows of a tensor with four dimensions. A leading dimension of size 1 is broadcast.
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

struct Sinks {
  OptionalTensor tensor;

  explicit Sinks(const OptionalTensor& source) {
    if (source) tensor = contiguous(*source);
  }

  // A function that gives a query's sink. T is the queries' type.
  template <class T>
  auto of_queries(int64_t heads, int64_t length) const {
    const bool is_by_query = tensor && tensor->dim() == 3;
    const bool is_fp32 = tensor && tensor->scalar_type() == Dtype::Float;
    return [=, each = data<char>(tensor)](int64_t b, int64_t h, int64_t t) {
      if (!each) return kNoSink;
      const int64_t at = is_by_query ? (b * heads + h) * length + t : h;
      return is_fp32 ? reinterpret_cast<const float*>(each)[at]
                     : float(load(reinterpret_cast<const T*>(each) + at, 1)[0]);
    };
  }
};

inline bool is_packed(const Tensor& heads) { return heads.scalar_type() == Dtype::Byte; }
inline int64_t head_size(const Tensor& heads) {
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

inline void check_packing(const Tensor& heads) {
  const int64_t width = heads.size(3);
  OPDECK_CHECK(!is_packed(heads) || row_bytes(codes_in(width)) == width, "no head packs into ",
               width, " bytes");
}

inline void check_sinks(const Tensor& query, const OptionalTensor& sinks) {
  if (!sinks) return;
  const bool is_fp32 = sinks->scalar_type() == Dtype::Float;
  check_dtype(*sinks, is_fp32 ? Dtype::Float : query.scalar_type(), "sinks");
  const std::vector<int64_t> by_head{query.size(1)};
  check_shape(*sinks, sinks->dim() == 3 ? leading(query.sizes()) : Shape(by_head), "sinks");
}

}  // namespace opdeck::attention
