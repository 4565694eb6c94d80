// The gated delta rule on some columns of one head's state, in fp32 and on raw pointers.
//
// The columns are independent, and each sums its rows in order. So a token gets the same bits alone
// and in a prompt, whatever the threads. A tile of columns stays in the first cache for many
// tokens.
#pragma once

#include <opdeck/floats.h>

#include <algorithm>

namespace opdeck::delta_rule {

// Two vectors of columns have four sums, which just hide the latency of a multiply-add.
constexpr int kVectors = 2;
constexpr int64_t kColumns = kVectors * kLanes;

// A run of tokens. The tile's outputs take the place of its values.
struct Tokens {
  int64_t count, key_size, value_pitch;
  float *queries, *keys, *values, *decays, *betas;
};

// Calls body(row, offset in the state, vector's number, count) for each vector of a tile.
template <class Body>
OPDECK_INLINE void for_tile(int64_t rows, int64_t pitch, int64_t columns, Body&& body) {
  for (int64_t row = 0; row < rows; ++row) {
    if (columns == kColumns) {
      OPDECK_EACH(v, kVectors) body(row, row * pitch + v * kLanes, v, Whole{});
    } else {
      OPDECK_EACH(v, kVectors) {
        const int64_t first = std::min<int64_t>(v * kLanes, columns);
        body(row, row * pitch + first, v,
             static_cast<int>(std::min<int64_t>(columns - first, kLanes)));
      }
    }
  }
}

// Updates `columns` columns of a state, whose rows are `pitch` apart, for one or more tokens.
// Meanwhile it prefetches a tile's worth of memory at `prefetch_at`.
inline void advance(const Tokens& tokens, float* values, float* stored, int64_t pitch,
                    int64_t columns, Floats* __restrict tile, const void* prefetch_at) {
  const int64_t rows = tokens.key_size;
  Floats recalled[kVectors] = {};  // the coming token's key times the state
  for_tile(rows, pitch, columns, [&](int64_t row, int64_t at, int v, auto count) OPDECK_LAMBDA {
    if (v * kLanes % 16 == 0) prefetch(prefetch_at, (row * kVectors + v) * sizeof(Floats));
    const Floats state = load(stored + at, count);
    tile[row * kVectors + v] = state;
    recalled[v] = fma(splat(tokens.keys[row]), state, recalled[v]);
  });

  for (int64_t token = 0; token < tokens.count; ++token, values += tokens.value_pitch) {
    const float *query = tokens.queries + token * rows, *key = tokens.keys + token * rows;
    const float* next_key = token + 1 < tokens.count ? key + rows : key;
    const Floats decay = splat(tokens.decays[token]);
    Floats change[kVectors], output[kVectors];
    OPDECK_EACH(v, kVectors) {
      change[v] = fma(recalled[v], -decay, load(values + v * kLanes)) * tokens.betas[token];
      output[v] = recalled[v] = Floats{};
    }
    for (int64_t row = 0; row < rows; ++row) {
      const Floats k = splat(key[row]), q = splat(query[row]), next = splat(next_key[row]);
      OPDECK_EACH(v, kVectors) {
        const Floats state = fma(k, change[v], tile[row * kVectors + v] * decay);
        tile[row * kVectors + v] = state;
        output[v] = fma(q, state, output[v]);
        recalled[v] = fma(next, state, recalled[v]);
      }
    }
    OPDECK_EACH(v, kVectors) store(values + v * kLanes, output[v]);
  }

  for_tile(rows, pitch, columns, [&](int64_t row, int64_t at, int v, auto count) OPDECK_LAMBDA {
    store(stored + at, tile[row * kVectors + v], count);
  });
}

// Multiplies a query or a key by `scale`, and if `normalize` divides it by its length.
inline void rescale(float* x, int64_t n, float scale, bool normalize) {
  constexpr float kEpsilon = 1e-6f;
  if (normalize) {
    Floats squares{};
    for_each_vector(n, [&](int64_t i, auto count) OPDECK_LAMBDA {
      const Floats v = load(x + i, count);
      squares = fma(v, v, squares);
    });
    scale /= __builtin_sqrtf(sum(squares) + kEpsilon);
  }
  for_each_vector(n, [&](int64_t i, auto count)
                         OPDECK_LAMBDA { store(x + i, load(x + i, count) * scale, count); });
}

}  // namespace opdeck::delta_rule
