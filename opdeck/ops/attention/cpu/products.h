// Attention's matrix products. Each sum is one chain of fused multiply-adds, whatever the shapes.
#pragma once

#include <opdeck/transpose.h>

#include <algorithm>

#include "tokens.h"

namespace opdeck::attention {

// The largest product that fits the registers, and its width.
constexpr int kRows = 6, kVectors = kLanes == 16 ? 4 : 2, kTile = kVectors * kLanes;

constexpr int64_t padded(int64_t count) { return divide_up(count, kTile) * kTile; }

struct Matrix {
  float* at;
  int64_t pitch;

  float* operator[](int64_t row) const { return at + row * pitch; }
  Matrix from(int64_t row, int64_t column) const { return {at + row * pitch + column, pitch}; }
};

// c = a b, or c += a b.
template <class Stored>
struct Product {
  Matrix a;
  Tokens<Stored> b;
  Matrix c;
  int64_t depth;
  bool adds;
};

// For `blocks` times kCount rows from `row` on, and kWide vectors from `column` on.
template <bool kFetches, int kCount, int kWide, class Stored, class Lanes>
__attribute__((noinline)) void multiply_blocks(const Product<Stored>& product, int64_t row,
                                               int64_t blocks, int64_t column, Lanes lanes) {
  const int64_t depth = product.depth;
  Matrix a = product.a.from(row, 0), c = product.c.from(row, column);
  for (; blocks > 0; --blocks, a = a.from(kCount, 0), c = c.from(kCount, 0)) {
    Floats sums[kCount][kWide];
    if (product.adds) {
      OPDECK_EACH(r, kCount)
        OPDECK_EACH(v, kWide) sums[r][v] = load(c[r] + v * kLanes);
    } else {
      OPDECK_EACH(r, kCount)
        OPDECK_EACH(v, kWide) sums[r][v] = Floats{};
    }
    Tokens<Stored> b = product.b;
    for (int64_t k = 0; k < depth; ++k, b = b.from(1)) {
      Floats line[kWide];
      OPDECK_EACH(v, kWide) {
        if (kFetches && v * kLanes * sizeof(Stored) % 64 == 0) b.fetch_ahead(column + v * kLanes);
        line[v] = b.get(column, v * kLanes, lanes);
      }
      OPDECK_EACH(r, kCount) {
        const Floats factor = splat(a[r][k]);
        OPDECK_EACH(v, kWide) sums[r][v] = fma(factor, line[v], sums[r][v]);
      }
    }
    OPDECK_EACH(r, kCount)
      OPDECK_EACH(v, kWide) store(c[r] + v * kLanes, sums[r][v]);
  }
}

template <bool kFetches, int kWide, class Stored, class Lanes = Whole>
void multiply_columns(const Product<Stored>& product, int64_t rows, int64_t column,
                      Lanes lanes = {}) {
  int64_t row = 0;
  const auto take = [&]<int kCount>() {
    if (const int64_t blocks = (rows - row) / kCount) {
      multiply_blocks<kFetches, kCount, kWide>(product, row, blocks, column, lanes);
      row += blocks * kCount;
    }
  };
  take.template operator()<kRows>();
  if (rows - row == 4) take.template operator()<4>();
  take.template operator()<3>();
  take.template operator()<2>();
  take.template operator()<1>();
}

// kFetches prefetches `b`, for when it is not in the cache. Rows of `c` are padded to whole
// vectors.
template <bool kFetches, class Stored>
void multiply(const Product<Stored>& product, int64_t rows) {
  const int64_t width = product.b.size;
  int64_t i = 0;
  for (; i + kTile <= width; i += kTile) multiply_columns<kFetches, kVectors>(product, rows, i);
  for (; i + 2 * kLanes <= width; i += 2 * kLanes) multiply_columns<kFetches, 2>(product, rows, i);
  for (; i < width; i += kLanes) {
    multiply_columns<kFetches, 1>(product, rows, i, int(std::min<int64_t>(kLanes, width - i)));
  }
}

// tile[t][i] = value `column + i` of token t, for `width` columns at most kTile.
template <class Stored>
__attribute__((noinline)) void copy_to_tile(Tokens<Stored> tokens, int64_t count, int64_t column,
                                            int64_t width, float* tile) {
  for (; count > 0; --count, tokens = tokens.from(1), tile += kTile) {
    for_each_vector(width, [&](int64_t i, auto lanes) OPDECK_LAMBDA {
      tokens.fetch_ahead(column + i);
      store(tile + i, tokens.get(column + i, 0, lanes));
    });
  }
}

// Interleaves a and b within each four lanes: their first two into a, and their last two into b.
template <int... kLane>
OPDECK_INLINE void zip(Floats& a, Floats& b, std::integer_sequence<int, kLane...>) {
  const Floats first = pick<(kLane / 4 * 4 + kLane / 2 % 2 + kLane % 2 * kLanes)...>(a, b);
  b = pick<(kLane / 4 * 4 + kLane / 2 % 2 + kLane % 2 * kLanes + 2)...>(a, b);
  a = first;
}

// Transposes what `get` reads of kLanes tokens. The last of `count` fills the rest. Unlike
// transpose.h's, each of its shuffles is one instruction of AVX2.
template <class Stored, class Count, class Get>
OPDECK_INLINE void read_square(Tokens<Stored> token, Count count, Floats (&square)[kLanes],
                               Get get) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  OPDECK_EACH(t, kLanes) square[t] = get(token), token = token.from(t + 1 < count);
  OPDECK_EACH(t, kLanes)
    if (!(t & 2)) zip(square[t], square[t | 2], lanes);
  OPDECK_EACH(t, kLanes)
    if (!(t & 1)) zip(square[t], square[t | 1], lanes);
  if constexpr (kLanes > 4) {
    OPDECK_EACH(t, kLanes)
      if (!(t & 4)) exchange<4>(square[t], square[t | 4], lanes);
  }
  if constexpr (kLanes > 8) {
    OPDECK_EACH(t, kLanes)
      if (!(t & 8)) exchange<8>(square[t], square[t | 8], lanes);
  }
}

// Codes are transposed four to a lane, before they are widened. Returns how many it has done.
template <class Count>
OPDECK_INLINE int64_t transpose_codes(Tokens<uint8_t> tokens, Count count, float* tile) {
  constexpr int kRun = 4 * kLanes, kGroups = divide_up(kRun, kGroup);
  int64_t i = 0;
  for (; i + kRun <= tokens.size; i += kRun) {
    Floats square[kLanes];
    uint32_t grids[kGroups][kLanes];
    int t = 0;
    read_square(tokens, count, square, [&](Tokens<uint8_t> token) OPDECK_LAMBDA {
      token.fetch_ahead(i);
      OPDECK_EACH(g, kGroups) grids[g][t] = token.grid(i / kGroup + g);
      return ++t, read<Floats>(token.at + i);
    });
    OPDECK_EACH(word, kLanes) {
      const Uints grid = read<Uints>(grids[4 * word / kGroup]);
      OPDECK_EACH(byte, 4) {
        const Uints codes = (Uints)square[word] >> 8 * byte & 255u;
        store(tile + (i + 4 * word + byte) * kTile, decode(codes, grid));
      }
    }
  }
  return i;
}

// tile[i][t] = value i of token `start + t`, for `count` tokens at most kTile.
template <class Stored>
__attribute__((noinline)) void transpose_to_tile(const Segment<Stored>& segment, int64_t start,
                                                 int64_t count, float* tile) {
  for_each_vector(count, [&](int64_t first, auto taken) OPDECK_LAMBDA {
    const Tokens<Stored> tokens = segment.from(start + first);
    int64_t done = 0;
    if constexpr (std::is_same_v<Stored, uint8_t>) {
      done = transpose_codes(tokens, taken, tile + first);
    }
    for_each_vector(tokens.size - done, [&](int64_t rest, auto lanes) OPDECK_LAMBDA {
      const int64_t i = done + rest;
      Floats square[kLanes];
      read_square(tokens, taken, square, [&](Tokens<Stored> token) OPDECK_LAMBDA {
        return token.fetch_ahead(i), token.get(i, 0, lanes);
      });
      OPDECK_EACH(t, kLanes) store(tile + (i + t) * kTile + first, square[t]);
    });
  });
}

}  // namespace opdeck::attention
