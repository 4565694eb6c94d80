// One head's attention for one token, on raw pointers.
#pragma once

#include <opdeck/exp.h>
#include <opdeck/floats.h>

#include <algorithm>
#include <limits>

namespace opdeck::attention {

constexpr float kLowest = -std::numeric_limits<float>::infinity();

// Turns scores into weights in place, and returns what divides them. -infinity gives weight zero.
inline float exponentiate(float* scores, int64_t tokens) {
  Floats top = splat(std::numeric_limits<float>::lowest()), total{};
  for_each_vector(tokens, [&](int64_t t, auto count) OPDECK_LAMBDA {
    top = max(keep_first(load(scores + t, count), count, top), top);
  });
  top = max_of_lanes(top);
  for_each_vector(tokens, [&](int64_t t, auto count) OPDECK_LAMBDA {
    const Floats weights = keep_first(exp(load(scores + t, count) - top), count);
    store(scores + t, weights, count);
    total += weights;
  });
  const float divisor = sum(total);
  return divisor == 0 ? 1 : divisor;
}

// `mask` may be null. `scores` is working memory for `tokens` values.
template <class T>
void attend(const T* query, const T* keys, const T* values, const uint8_t* mask, int64_t tokens,
            int64_t size, float scale, float* scores, T* output) {
  for (int64_t t = 0; t < tokens; ++t) {
    Floats products{};
    for_each_vector(size, [&](int64_t i, auto count) OPDECK_LAMBDA {
      prefetch(values + t * size + i);
      products = fma(load(query + i, count), load(keys + t * size + i, count), products);
    });
    scores[t] = !mask || mask[t] ? sum(products) * scale : kLowest;
  }
  const float share = 1 / exponentiate(scores, tokens);

  const auto mix = [&]<int kVectors>(int64_t i, auto count) OPDECK_LAMBDA {
    Floats sums[kVectors] = {};
    for (int64_t t = 0; t < tokens; ++t) {
      OPDECK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = fma(splat(scores[t]), load(values + t * size + i + v * kLanes, count), sums[v]);
      }
    }
    OPDECK_UNROLL
    for (int v = 0; v < kVectors; ++v) store(output + i + v * kLanes, sums[v] * share, count);
  };
  int64_t done = 0;
  for (; done + 4 * kLanes <= size; done += 4 * kLanes) mix.template operator()<4>(done, Whole{});
  for_each_vector(size - done, [&](int64_t i, auto count) OPDECK_LAMBDA {
    mix.template operator()<1>(done + i, count);
  });
}

}  // namespace opdeck::attention
