// One query's attention weights: which keys are unmasked, and the softmax of their scores.
#pragma once

#include <opdeck/exp.h>
#include <opdeck/floats.h>

#include <algorithm>
#include <limits>

namespace opdeck::attention {

struct Range {
  int64_t begin, end;
};

// `mask` and `bias` may be null. They have an entry for each key. `sink` is one more score, whose
// weight goes to no value.
template <class T>
struct Query {
  const T* values;
  const uint8_t* mask;
  const T* bias;
  T* output;
  Range keys;
  float sink;
};

constexpr float kNoSink = -std::numeric_limits<float>::infinity();

// An additive mask holds its type's lowest value, or -inf, for a key that is masked out.
template <class T>
constexpr float kMasked = std::is_same_v<T, Half> ? -65504.0f : -3.38e38f;

// Trims the masked keys from both ends of the range.
template <class T>
Range unmasked_keys(const uint8_t* mask, const T* bias, Range keys) {
  auto& [begin, end] = keys;
  if (mask) {
    while (end - begin >= 8 && !read<uint64_t>(mask + end - 8)) end -= 8;
    while (end - begin >= 8 && !read<uint64_t>(mask + begin)) begin += 8;
  }
  if (bias) {
    const auto are_masked = [&](int64_t t) {
      return max_of_lanes(load(bias + t) <= kMasked<T> ? Floats{} : splat(1))[0] == 0;
    };
    while (end - begin >= kLanes && are_masked(end - kLanes)) end -= kLanes;
    while (end - begin >= kLanes && are_masked(begin)) begin += kLanes;
  }
  const auto is_masked = [&](int64_t t) {
    return (mask && !mask[t]) || (bias && load(bias + t, 1)[0] <= kMasked<T>);
  };
  while (begin < end && is_masked(end - 1)) --end;
  while (begin < end && is_masked(begin)) ++begin;
  return keys;
}

// exp(x) for x <= 0, in half the operations of exp.h's. It is 2^n * 2^r with |r| <= 1/2, where the
// polynomial is within 1.1e-7. Rounding log2(e) costs less than rounding the scores did.
template <size_t kCount>
OPDECK_INLINE Several<kCount> softmax_exp(const Several<kCount>& x) {
  const Floats log2e = splat(1.44269504f), rounder = splat(kRounder + 127);
  Several<kCount> exponent, r;
  OPDECK_EACH(v, int{kCount}) exponent[v] = fma(x[v], log2e, rounder);
  OPDECK_EACH(v, int{kCount}) r[v] = fma(x[v], log2e, rounder - exponent[v]);
  auto y = polynomial(r, 0.00132647355f,
                      {0.00967151765f, 0.0555073395f, 0.240222424f, 0.693147004f, 1.0f});
  OPDECK_EACH(v, int{kCount}) {
    y[v] = x[v] < -87 ? Floats{} : y[v] * (Floats)((Uints)exponent[v] << 23);
  }
  return y;
}

// cap * tanh(score / cap). Near zero the exponential form cancels, and its error would grow with
// the cap. A series serves there, which also leaves a score as it is under an infinite cap.
OPDECK_INLINE Floats soft_capped(Floats score, float cap) {
  const Floats x = score * (1 / cap), square = x * x;
  const Floats series =
      polynomial(Several<1>{square}, -17.0f / 315, {2.0f / 15, -1.0f / 3, 1.0f})[0];
  return square < 1.0f / 36 ? score * series : cap - 2 * cap / (exp(x + x) + 1);
}

template <class T>
void cap_and_mask(const Query<T>& query, float cap, float* scores) {
  const int64_t first = query.keys.begin, tokens = query.keys.end - first;
  const uint8_t* mask = query.mask;
  const T* bias = query.bias;
  for_each_vector(tokens, [&](int64_t t, auto count) OPDECK_LAMBDA {
    const Floats lowest = splat(-std::numeric_limits<float>::infinity());
    Floats score = load(scores + t, count);
    if (cap != 0) score = soft_capped(score, cap);
    if (bias) score += load(bias + first + t, count);
    if (mask) score = widen(read<Bytes>(mask + first + t, count)) != 0 ? score : lowest;
    store(scores + t, score, count);
  });
}

// Turns the products with the query's keys into weights in place, and returns their sum.
template <class T>
float exponentiate(const Query<T>& query, float cap, float* scores) {
  const int64_t tokens = query.keys.end - query.keys.begin;
  if (cap != 0 || query.bias || query.mask) cap_and_mask(query, cap, scores);
  Floats top = splat(std::max(query.sink, std::numeric_limits<float>::lowest())), total{};
  for_several_vectors(tokens, [&](int64_t t, auto several, auto count) OPDECK_LAMBDA {
    Floats best = keep_first(load(scores + t, count), count, top);
    OPDECK_EACH(v, int(several.size()) - 1) best = max(load(scores + t + (v + 1) * kLanes), best);
    top = max(best, top);
  });
  top = max_of_lanes(top);
  for_several_vectors(tokens, [&](int64_t t, auto weights, auto count) OPDECK_LAMBDA {
    OPDECK_EACH(v, int(weights.size())) weights[v] = load(scores + t + v * kLanes, count) - top;
    weights = softmax_exp(weights);
    OPDECK_EACH(v, int(weights.size())) {
      store(scores + t + v * kLanes, weights[v], count);
      total += keep_first(weights[v], count);
    }
  });
  return query.sink == kNoSink ? sum(total) : sum(total) + exp(query.sink - top)[0];
}

}  // namespace opdeck::attention
