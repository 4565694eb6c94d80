// Attention for a panel of queries that share their keys, on raw pointers.
//
// Every sum runs in an order that depends on nothing but the query and the keys that it sees. So a
// token gets the same bits in a prompt, after a cache, in a batch and behind any padding.
#pragma once

#include <opdeck/exp.h>
#include <opdeck/floats.h>
#include <opdeck/transpose.h>

#include <algorithm>
#include <limits>

namespace opdeck::attention {

// The largest product that fits the registers, and how many queries share a transposed tile.
constexpr int kRows = 6, kVectors = kLanes == 16 ? 4 : 2, kTile = kVectors * kLanes;
constexpr int64_t kMostQueries = 16 * kRows, kValueRun = 64;

constexpr int64_t padded(int64_t count) { return divide_up(count, kTile) * kTile; }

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

template <class T>
struct Memory {
  const T *keys, *values;
  int64_t key_stride, value_stride;
};

struct Sizes {
  int64_t key, value, tokens;
  float scale, cap;  // a cap of zero is none

  // Rows a power of two apart would all fall in a few of the cache's sets.
  int64_t pitch() const { return padded(tokens) + 16; }
  int64_t scratch(int64_t queries) const {
    return queries * (padded(key) + pitch() + padded(value)) + padded(key) * kTile;
  }
};

// Masks that are added hold the type's lowest value where a key does not count.
template <class T>
constexpr float kMasked = std::is_same_v<T, Half> ? -65504.0f : -3.38e38f;

template <class T>
Range counted_keys(const uint8_t* mask, const T* bias, Range keys) {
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

struct Matrix {
  float* at;
  int64_t pitch;

  float* operator[](int64_t row) const { return at + row * pitch; }
  Matrix from(int64_t row, int64_t column) const { return {at + row * pitch + column, pitch}; }
};

// c = a b, or c += a b, for kCount rows and kWide vectors of columns.
template <int kCount, int kWide, class T, class Lanes>
__attribute__((noinline)) void multiply(Matrix a, const T* b, int64_t stride, int64_t depth,
                                        Matrix c, bool add, Lanes lanes) {
  Floats sums[kCount][kWide];
  OPDECK_EACH(r, kCount)
  OPDECK_EACH(v, kWide) sums[r][v] = add ? load(c[r] + v * kLanes) : Floats{};
  for (int64_t k = 0; k < depth; ++k, b += stride) {
    Floats row[kWide];
    OPDECK_EACH(v, kWide) row[v] = load(b + v * kLanes, lanes);
    OPDECK_EACH(r, kCount) {
      const Floats factor = splat(a[r][k]);
      OPDECK_EACH(v, kWide) sums[r][v] = fma(factor, row[v], sums[r][v]);
    }
  }
  OPDECK_EACH(r, kCount) OPDECK_EACH(v, kWide) store(c[r] + v * kLanes, sums[r][v]);
}

template <int kWide, class T, class Lanes = Whole>
void multiply_rows(int64_t rows, Matrix a, const T* b, int64_t stride, int64_t depth, Matrix c,
                   bool add, Lanes lanes = {}) {
  int64_t r = 0;
  const auto take = [&]<int kCount>() {
    for (; rows - r >= kCount; r += kCount) {
      multiply<kCount, kWide>(a.from(r, 0), b, stride, depth, c.from(r, 0), add, lanes);
    }
  };
  take.template operator()<kRows>();
  if (rows - r == 4) take.template operator()<4>();
  take.template operator()<3>();
  take.template operator()<2>();
  take.template operator()<1>();
}

// tile[i][t] = value i of key `first + t`. The last key fills the columns past `end`.
template <class T>
void transpose_keys(const Memory<T>& memory, int64_t first, int64_t end, int64_t size,
                    float* tile) {
  for (int64_t column = 0; column < kTile && first + column < end; column += kLanes) {
    for_each_vector(size, [&](int64_t i, auto count) OPDECK_LAMBDA {
      Floats square[kLanes];
      OPDECK_EACH(t, kLanes) {
        const int64_t token = std::min(first + column + t, end - 1);
        const T* key = memory.keys + token * memory.key_stride + i;
        prefetch(key, kLanes * memory.key_stride * sizeof(T));
        prefetch(memory.values, (token * memory.value_stride + i) * sizeof(T));
        square[t] = load(key, count);
      }
      transpose(square);
      OPDECK_EACH(t, kLanes) store(tile + (i + t) * kTile + column, square[t]);
    });
  }
}

// Turns the products with the query's keys into weights in place, and returns their sum.
template <class T>
float exponentiate(const Query<T>& query, const Sizes& sizes, float* scores) {
  const int64_t first = query.keys.begin, tokens = query.keys.end - first;
  const Floats lowest = splat(-std::numeric_limits<float>::infinity());
  const float scale = sizes.scale, cap = sizes.cap;
  const uint8_t* mask = query.mask;
  const T* bias = query.bias;
  Floats top = splat(std::numeric_limits<float>::lowest()), total{};
  for_each_vector(tokens, [&](int64_t t, auto count) OPDECK_LAMBDA {
    Floats score = load(scores + t, count) * scale;
    if (cap != 0) score = cap - 2 * cap / (exp(score * (2 / cap)) + 1);
    if (bias) score += load(bias + first + t, count);
    if (mask) score = widen(read<Bytes>(mask + first + t, count)) != 0 ? score : lowest;
    store(scores + t, score, count);
    top = max(keep_first(score, count, top), top);
  });
  top = max(splat(query.sink), max_of_lanes(top));
  for_several_vectors(tokens, [&](int64_t t, auto weights, auto count) OPDECK_LAMBDA {
    OPDECK_EACH(v, int(weights.size())) weights[v] = load(scores + t + v * kLanes, count) - top;
    weights = exp(weights);
    OPDECK_EACH(v, int(weights.size())) {
      store(scores + t + v * kLanes, weights[v], count);
      total += keep_first(weights[v], count);
    }
  });
  return query.sink == kNoSink ? sum(total) : sum(total) + exp(query.sink - top)[0];
}

// `scratch` has room for sizes.scratch(count) values.
template <class T>
void attend(const Query<T>* queries, int64_t count, const Memory<T>& memory, const Sizes& sizes,
            float* scratch) {
  for (; count > 0 && queries[count - 1].keys.begin >= queries[count - 1].keys.end; --count) {
    std::fill_n(queries[count - 1].output, sizes.value, T{});  // padding
  }
  const Matrix inputs{scratch, padded(sizes.key)}, scores{inputs[count], sizes.pitch()};
  const Matrix sums{scores[count], padded(sizes.value)};
  float* tile = sums[count];
  int64_t begin = sizes.tokens, end = 0;
  for (int64_t r = 0; r < count; ++r) {
    convert(queries[r].values, inputs[r], sizes.key);
    if (const Range keys = queries[r].keys; keys.begin < keys.end) {
      begin = std::min(begin, keys.begin), end = std::max(end, keys.end);
    }
  }

  for (int64_t t = begin; t < end; t += kTile) {
    transpose_keys(memory, t, end, sizes.key, tile);
    if (end - t > kTile / 2) {
      multiply_rows<kVectors>(count, inputs, tile, kTile, sizes.key, scores.from(0, t - begin), 0);
      continue;
    }
    for (int64_t i = 0; t + i < end; i += kLanes) {
      multiply_rows<1>(count, inputs, tile + i, kTile, sizes.key, scores.from(0, t + i - begin), 0);
    }
  }

  float totals[kMostQueries];
  for (int64_t r = 0; r < count && begin < end; ++r) {
    const int64_t first = std::clamp(queries[r].keys.begin, begin, end) - begin;
    const int64_t last = std::clamp(queries[r].keys.end, begin + first, end) - begin;
    totals[r] = exponentiate(queries[r], sizes, scores[r] + first);
    std::fill(scores[r], scores[r] + first, 0.0f);
    std::fill(scores[r] + last, scores[r] + end - begin, 0.0f);
  }

  for (int64_t t = begin; t < end; t += kValueRun) {
    const int64_t depth = std::min(kValueRun, end - t), stride = memory.value_stride;
    const Matrix weights = scores.from(0, t - begin);
    const T* values = memory.values + t * stride;
    int64_t i = 0;
    for (; i + kTile <= sizes.value; i += kTile) {
      multiply_rows<kVectors>(count, weights, values + i, stride, depth, sums.from(0, i),
                              t > begin);
    }
    for (; i + 2 * kLanes <= sizes.value; i += 2 * kLanes) {
      multiply_rows<2>(count, weights, values + i, stride, depth, sums.from(0, i), t > begin);
    }
    for (; i < sizes.value; i += kLanes) {
      const int lanes = std::min<int64_t>(kLanes, sizes.value - i);
      multiply_rows<1>(count, weights, values + i, stride, depth, sums.from(0, i), t > begin,
                       lanes);
    }
  }

  for (int64_t r = 0; r < count; ++r) {
    const bool sees_nothing = begin >= end || totals[r] == 0;
    const float share = sees_nothing ? 0 : 1 / totals[r];
    for_each_vector(sizes.value, [&](int64_t i, auto lanes) OPDECK_LAMBDA {
      store(queries[r].output + i, sees_nothing ? Floats{} : load(sums[r] + i) * share, lanes);
    });
  }
}

}  // namespace opdeck::attention
