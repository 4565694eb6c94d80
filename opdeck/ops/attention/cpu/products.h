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
      OPDECK_EACH(r, kCount) OPDECK_EACH(v, kWide) sums[r][v] = load(c[r] + v * kLanes);
    } else {
      OPDECK_EACH(r, kCount) OPDECK_EACH(v, kWide) sums[r][v] = Floats{};
    }
    Tokens<Stored> b = product.b;
    for (int64_t k = 0; k < depth; ++k, b = b.from(1)) {
      Floats line[kWide];
      OPDECK_EACH(v, kWide) {
        if (kFetches && v * kLanes * sizeof(Stored) % 64 == 0) b.fetch_ahead(column + v * kLanes);
        line[v] = b.get(column + v * kLanes, lanes);
      }
      OPDECK_EACH(r, kCount) {
        const Floats factor = splat(a[r][k]);
        OPDECK_EACH(v, kWide) sums[r][v] = fma(factor, line[v], sums[r][v]);
      }
    }
    OPDECK_EACH(r, kCount) OPDECK_EACH(v, kWide) store(c[r] + v * kLanes, sums[r][v]);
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

// kFetches suits a `b` that comes from memory. The rows of `c` have room for whole vectors.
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
      store(tile + i, tokens.get(column + i, lanes));
    });
  }
}

// tile[i][t] = value i of token t, for `count` tokens at most kTile. The last fills its vector.
template <class Stored>
__attribute__((noinline)) void transpose_to_tile(Tokens<Stored> tokens, int64_t count,
                                                 float* tile) {
  for_each_vector(count, [&](int64_t first, auto taken) OPDECK_LAMBDA {
    for_each_vector(tokens.size, [&](int64_t i, auto lanes) OPDECK_LAMBDA {
      Floats square[kLanes];
      Tokens<Stored> token = tokens.from(first);
      OPDECK_EACH(t, kLanes) {
        token.fetch_ahead(i);
        square[t] = token.get(i, lanes);
        token = token.from(t + 1 < taken);
      }
      transpose(square);
      OPDECK_EACH(t, kLanes) store(tile + (i + t) * kTile + first, square[t]);
    });
  });
}

}  // namespace opdeck::attention
