// grad @ weight in fp32, for the backward pass. A patch of the weight that fits the first-level
// cache is dequantized at a time, and serves many rows.
#pragma once

#include "dequantize.h"

namespace opdeck::linear {

// A strip is so many blocks of the weight's columns. A patch is kDepth rows of a strip.
constexpr int kStripBlocks = kLanes == 16 ? 2 : 1, kStripVectors = kStripBlocks * kVectorsInBlock;
constexpr int kDepth = 192 / kStripBlocks, kStripRows = 192;
// The sums that fit the registers.
constexpr int kSumRows = 6, kSumVectors = kLanes == 16 ? 4 : 2;

using StripRow = Floats[kStripVectors];

template <int kRows>
OPDECK_INLINE void add_patch(const float* grad, int64_t stride, const StripRow* patch, int depth,
                             StripRow* totals) {
  for (int first = 0; first < kStripVectors; first += kSumVectors) {
    Floats sums[kRows][kSumVectors] = {};
    for (int d = 0; d < depth; ++d) {
      OPDECK_EACH(r, kRows) {
        const Floats g = splat(grad[r * stride + d]);
        OPDECK_EACH(v, kSumVectors) sums[r][v] = fma(patch[d][first + v], g, sums[r][v]);
      }
    }
    OPDECK_EACH(r, kRows)
      OPDECK_EACH(v, kSumVectors) totals[r][first + v] += sums[r][v];
  }
}

// The sums of up to kStripRows rows, for the strip that starts at a row's block number `first`.
inline void sum_strip(const float* grad, int64_t stride, int rows, const uint8_t* weights,
                      int64_t out_features, int64_t first, const Format format, StripRow* totals) {
  static_assert(kDepth % kTile == 0);
  const int64_t tile_bytes = format.tile_bytes();
  StripRow patch[kDepth] = {};
  std::memset(totals, 0, rows * sizeof(StripRow));
  const int blocks = std::min<int64_t>(kStripBlocks, format.blocks_in_row - first);
  for (int64_t start = 0; start < out_features; start += kDepth) {
    const int depth = std::min<int64_t>(kDepth, out_features - start);
    for (int b = 0; b < blocks; ++b) {
      const Place place = format.place_of(first + b);
      for (int top = 0; top < depth; top += kTile) {
        const uint8_t* tile = weights + (start + top) / kTile * tile_bytes;
        const BlockGrid grid = grid_of(tile, place, format);
        for (int row = 0; row < std::min(kTile, depth - top); ++row) {
          Floats* values = patch[top + row] + b * kVectorsInBlock;
          dequantize_block(tile + place.codes, grid, row, format, values);
        }
      }
    }
    const float* g = grad + start;
    int r = 0;
    for (; r + kSumRows <= rows; r += kSumRows) {
      for (int next = r + kSumRows; next < std::min(rows, r + 2 * kSumRows); ++next) {
        for (int d = 0; d < depth; d += 16) __builtin_prefetch(g + next * stride + d);
      }
      add_patch<kSumRows>(g + r * stride, stride, patch, depth, totals + r);
    }
    for (; r + 2 <= rows; r += 2) add_patch<2>(g + r * stride, stride, patch, depth, totals + r);
    if (r < rows) add_patch<1>(g + r * stride, stride, patch, depth, totals + r);
  }
}

template <class T>
void multiply_strip(const float* grad, int64_t stride, int rows, const uint8_t* weights,
                    int64_t out_features, int64_t first, const Format& format, T* y) {
  StripRow totals[kStripRows];
  sum_strip(grad, stride, rows, weights, out_features, first, format, totals);
  for (int64_t b = first; b < std::min(first + kStripBlocks, format.blocks_in_row); ++b) {
    const Columns columns = format.columns_of(b);
    for (int r = 0; r < rows; ++r) {
      store_block(totals[r] + (b - first) * kVectorsInBlock, columns, y + r * format.in_features);
    }
  }
}

}  // namespace opdeck::linear
