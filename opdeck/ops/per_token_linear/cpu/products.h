// Products of bands of codes and int8 tiles, on raw pointers.
#pragma once

#include <opdeck/floats.h>

#include <algorithm>

#include "format.h"

namespace opdeck::per_token {

// A panel is a few tiles, which stay in the cache while each band is multiplied by them.
constexpr int kColumns = kVectors * kLanes, kTilesInPanel = divide_up(kColumns, kTile);
constexpr int kColumnsInPanel = kTilesInPanel * kTile;

// Adds to each lane the products of four weights and four codes. Without such an instruction it
// takes twice as many, which are two sets of drop_outliers and so cannot overflow 16 bits.
constexpr int kQuads = kHasDot ? 1 : 2;
OPDECK_INLINE Ints add_products(Ints sums, const Ints (&w)[kQuads], const Ints (&x)[kQuads]) {
  if constexpr (kHasDot) return linear::dot_wide(sums, w[0], x[0]);
  linear::Pairs pairs{};
  OPDECK_EACH(q, kQuads) pairs += linear::pair_products(w[q], x[q]);
  return linear::in_order(sums + linear::add_pairs(pairs));
}

using Totals = Floats[kMaxRows][kVectors];

// kVectors vectors of a weight's rows.
struct Columns {
  const uint8_t* first;
  int64_t next_tile[kVectors];  // from the first's tile to each vector's

  OPDECK_INLINE Ints line(int v, int64_t at) const {
    constexpr int kInTile = kTile / kLanes;
    return read<Ints>(first + at + (v < kInTile ? 0 : next_tile[v]) + v % kInTile * 4 * kLanes);
  }
};

// The weights that are wanted next, and how many of their lines each block asks for.
struct Lookahead {
  uintptr_t next;
  int lines;
};

OPDECK_INLINE void add_outlier(const Outlier each, const Columns weights, Totals& totals) {
  const uint32_t row = each.scale_and_row % kLine, scale = each.scale_and_row - row;
  const Uints to_top = Uints{} + (3 - each.weight % 4) * 8;
  OPDECK_EACH(v, kVectors) {
    const Ints column = (Ints)((Uints)weights.line(v, each.weight / 4 * 4) << to_top) >> 24;
    const Floats weight = to_floats(column) * (Floats)weights.line(v, scale);
    totals[row][v] = fma(weight, splat(each.code), totals[row][v]);
  }
}

// The band's products, in units of each row's step.
template <int kRows>
__attribute__((noinline)) void multiply_rows(const Band& band, const Columns& columns,
                                             const Format format, Lookahead& ahead,
                                             Totals& results) {
  Floats totals[kRows][kVectors] = {};
  OPDECK_EACH(r, kRows) OPDECK_EACH(v, kVectors) results[r][v] = Floats{};
  const Block* block = band.blocks;
  const Outlier *outlier = band.outliers, *last_outlier = band.outliers_end;
  const Columns whole = columns;
  Columns weights = whole;
  uintptr_t next = ahead.next;
  const int64_t bytes_ahead = ahead.lines * kLine;
  for (int64_t group = 0; group < format.groups; ++group) {
    const Columns scales = weights;
    weights.first += kLine;
    Ints sums[kRows][kVectors];
    OPDECK_EACH(r, kRows) OPDECK_EACH(v, kVectors) {
      sums[r][v] = Ints{} + (kWeightBias ? block->starts[r] : 0);
    }
    const Block* end = block + format.blocks;
    do {
      for (const uintptr_t last = next + bytes_ahead; next < last; next += kLine) {
        prefetch(reinterpret_cast<const void*>(next));
      }
      // An outlier's chain of small steps hides among a block's products.
      if (outlier < last_outlier) add_outlier(*outlier++, whole, results);
      OPDECK_EACH(quad, 8 / kQuads) {
        Ints w[kVectors][kQuads];
        OPDECK_EACH(v, kVectors) OPDECK_EACH(q, kQuads) {
          const Uints line = (Uints)weights.line(v, (quad + 4 * q) * kLine);
          w[v][q] = (Ints)(line ^ kWeightBias * 0x01010101u);
        }
        OPDECK_EACH(r, kRows) {
          Ints x[kQuads];
          OPDECK_EACH(q, kQuads) x[q] = Ints{} + block->quads[r][quad + 4 * q];
          OPDECK_EACH(v, kVectors) sums[r][v] = add_products(sums[r][v], w[v], x);
        }
      }
      weights.first += kBlock * kTile;
    } while (++block < end);
    OPDECK_EACH(v, kVectors) {
      const Floats scale = (Floats)scales.line(v, 0);
      OPDECK_EACH(r, kRows) totals[r][v] = fma(to_floats(sums[r][v]), scale, totals[r][v]);
    }
  }
  ahead.next = next;
  while (outlier < last_outlier) add_outlier(*outlier++, whole, results);
  OPDECK_EACH(r, kRows) OPDECK_EACH(v, kVectors) results[r][v] += totals[r][v];
}

template <int kRows = kMaxRows>
OPDECK_INLINE void multiply_band(const Band& band, const Columns& weights, const Format format,
                                 Lookahead& ahead, Totals& totals) {
  if constexpr (kRows > 1) {
    if (band.rows < kRows) return multiply_band<kRows - 1>(band, weights, format, ahead, totals);
  }
  multiply_rows<kRows>(band, weights, format, ahead, totals);
}

// y[r][c] for the bands' rows and `columns` (at most kColumnsInPanel) rows of a weight, which start
// at `tiles`. `bias` may be null. Meanwhile it fetches the panel that follows.
template <class T>
void multiply_panel(const Band* bands, int64_t count, const uint8_t* tiles, const float* bias,
                    int columns, const Format format, T* y, int64_t y_stride) {
  const int64_t tile_bytes = format.tile_bytes(), panel_bytes = kTilesInPanel * tile_bytes;
  const uintptr_t next_panel = reinterpret_cast<uintptr_t>(tiles) + panel_bytes;
  const int64_t calls = count * divide_up(columns, kColumns);
  Lookahead ahead{next_panel, int(divide_up(panel_bytes / kLine, calls * format.blocks_in_row()))};
  for (int first = 0; first < columns; first += kColumns) {
    const int own = std::min(kColumns, columns - first);
    Columns weights{tiles + 4 * first, {}};
    // Past the weight's last tile, that one is multiplied again and the results are dropped.
    OPDECK_EACH(v, kVectors) {
      weights.next_tile[v] = std::min(v * kLanes, own - 1) / kTile * tile_bytes;
    }
    T* to = y + first;
    for (const Band* band = bands; band < bands + count; ++band) {
      for (int r = 0; r < band->rows; ++r) {
        for (int c = 0; c < own; c += 64 / sizeof(T)) __builtin_prefetch(to + r * y_stride + c, 1);
      }
      if (ahead.next >= next_panel + panel_bytes) ahead.lines = 0;
      Totals totals;
      multiply_band(*band, weights, format, ahead, totals);
      for (int r = 0; r < band->rows; ++r, to += y_stride) {
        const Floats step = splat(band->steps[r]);
        const auto finish = [&](int c, auto lanes) OPDECK_LAMBDA {
          const Floats total = totals[r][c / kLanes];
          if (!bias) return store(to + c, total * step, lanes);
          store(to + c, fma(total, step, load(bias + first + c, lanes)), lanes);
        };
        if (own == kColumns) {
          OPDECK_EACH(v, kVectors) finish(v * kLanes, Whole{});
        } else {
          for_each_vector(own, finish);
        }
      }
    }
  }
}

}  // namespace opdeck::per_token
