// Rounds input rows to the codes that reference.py defines, and sets their outliers apart.
#pragma once

#include <opdeck/floats.h>

#include <algorithm>
#include <limits>

#include "format.h"

namespace opdeck::per_token {

constexpr int kClasses = 16, kHalfBlock = kBlock / 2, kVectorsInHalf = kHalfBlock / kLanes;

// Exchanges each even lane with the next.
template <class Vector>
OPDECK_INLINE Vector neighbours(Vector v) {
#if defined(__AVX512F__)
  return (Vector)_mm512_permute_ps((Floats)v, 0xb1);
#elif defined(__AVX2__)
  return (Vector)_mm256_permute_ps((Floats)v, 0xb1);
#else
  return Vector{v[1], v[0], v[3], v[2]};
#endif
}

// A bit for each negative lane.
OPDECK_INLINE uint32_t signs(Ints v) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)v);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Floats)v);
#else
  return (v[0] < 0) | (v[1] < 0) << 1 | (v[2] < 0) << 2 | (v[3] < 0) << 3;
#endif
}

// `low` and `high` are the same columns of a block's halves. Both lanes of a set get its size.
OPDECK_INLINE Floats sizes_of_sets(Floats low, Floats high) {
  const Floats magnitudes = abs(low) + abs(high), values = low + high;
  return (magnitudes + neighbours(magnitudes)) + abs(values + neighbours(values));
}

// Sizes are compared by their bits, among which a NaN is the largest.
template <class T>
OPDECK_INLINE float step_of(const T* x, int64_t width) {
  Ints even[kVectorsInHalf] = {}, odd[kVectorsInHalf] = {};
  const auto add_block = [x](int64_t at, Ints* largest) OPDECK_LAMBDA {
    OPDECK_EACH(v, kVectorsInHalf) {
      const T* low = x + at + v * kLanes;
      largest[v] = max(largest[v], (Ints)abs(sizes_of_sets(load(low), load(low + kHalfBlock))));
    }
  };
  int64_t at = 0;
  for (; at + kBlock < width; at += 2 * kBlock) add_block(at, even), add_block(at + kBlock, odd);
  if (at < width) add_block(at, even);

  Ints classes[kVectorsInHalf], larger[kVectorsInHalf] = {};
  OPDECK_EACH(v, kVectorsInHalf) classes[v] = lane_numbers() & 1 ? odd[v] : even[v];
  int32_t each[kClasses];
  std::memcpy(each, classes, sizeof each);
  OPDECK_EACH(c, kClasses) OPDECK_EACH(v, kVectorsInHalf) larger[v] -= each[c] > classes[v];
  const auto ranked = [&](int rank) OPDECK_LAMBDA {
    const Ints none = Ints{} + std::numeric_limits<int32_t>::max();
    Ints least = none;
    OPDECK_EACH(v, kVectorsInHalf) least = min(least, larger[v] <= rank ? classes[v] : none);
    return ((Floats)min_of_lanes(least))[0];
  };
  using Limits = std::numeric_limits<float>;
  const float largest = ranked(0);
  if (!(largest < Limits::infinity())) return Limits::quiet_NaN();
  const float span = std::min(ranked(kClasses * width / (width + 1536)), 1.5f * ranked(12));
  return std::max({span * 0x1p-8f, largest * 0x1p-22f, Limits::min()});
}

// Zeroes the outliers among a block's codes, and gives a bit for each.
OPDECK_INLINE uint32_t drop_outliers(Floats* low, Floats* high) {
  uint32_t dropped = 0;
  const auto drop_over = [&](int v, Floats limit) OPDECK_LAMBDA {
    const Floats low_room = limit - abs(low[v]), high_room = limit - abs(high[v]);
    dropped |= (signs((Ints)low_room) | signs((Ints)high_room) << kHalfBlock) << v * kLanes;
    low[v] = low_room < 0 ? Floats{} : low[v], high[v] = high_room < 0 ? Floats{} : high[v];
  };
  OPDECK_EACH(v, kVectorsInHalf) {
    if constexpr (kHasDot) {
      drop_over(v, splat(127));
    } else {
      // A set's products share 16 bits. They fit if neither its positive codes nor its negative
      // ones add up to more than 127. Until they do, the set loses its largest.
      Floats sizes = sizes_of_sets(low[v], high[v]);
      do {
        const Floats largest = max(abs(low[v]), abs(high[v]));
        drop_over(v, sizes > 254 ? max(largest, neighbours(largest)) - 1 : splat(127));
        sizes = sizes_of_sets(low[v], high[v]);
      } while (signs(sizes > 254));
    }
  }
  return dropped;
}

// The blocks that have outliers. They are listed and read with no branch that could be mispredicted.
struct Pending {
  static constexpr int kCapacity = 128;
  struct Entry {
    uint32_t bits, column, block_at, group_at;
  } entries[kCapacity];
  int count = 0;

  OPDECK_INLINE void add(Entry entry) { entries[count] = entry, count += entry.bits != 0; }

  template <class T>
  OPDECK_INLINE Outlier* flush(const T* x, int row, Floats inverse, Outlier* to) {
    for (Entry *entry = entries, *end = entry + count; entry < end; entry += entry->bits == 0) {
      const uint32_t at = __builtin_ctz(entry->bits);
      const Floats code = round_even(load(x + entry->column + at, 1) * inverse);
      *to++ = {entry->block_at + at / 4 * kLine + at % 4, entry->group_at + row, code[0]};
      entry->bits &= entry->bits - 1;
    }
    count = 0;
    return to;
  }
};

// Adds a row to the band, whose step for it is known.
template <class T>
OPDECK_INLINE void round_row(const T* x, int row, const Format format, Band& band) {
  const Floats inverse = splat(1 / band.steps[row]);
  const bool is_finite = inverse[0] == inverse[0];
  Pending pending;
  Block* block = band.blocks;
  uint32_t column = 0;
  for (uint32_t group_at = 0; group_at < format.tile_bytes(); group_at += format.group_bytes()) {
    int32_t& start = block->starts[row];
    Ints total{};
    for (uint32_t b = 0; b < format.blocks; ++b, ++block, column += kBlock) {
      Floats codes[2 * kVectorsInHalf] = {};
      if (is_finite) {
        OPDECK_EACH(v, 2 * kVectorsInHalf) {
          codes[v] = round_even(load(x + column + v * kLanes) * inverse);
        }
      }
      const uint32_t bits = drop_outliers(codes, codes + kVectorsInHalf);
      pending.add({bits, column, group_at + kLine + b * kBlock * kTile, group_at});
      if (pending.count == Pending::kCapacity) {
        band.outliers_end = pending.flush(x, row, inverse, band.outliers_end);
      }
      OPDECK_EACH(v, 2 * kVectorsInHalf) {
        const Ints own = __builtin_convertvector(codes[v], Ints);
        write(block->quads[row] + v * kLanes / 4, low_bytes((Uints)own));
        total += own;
      }
    }
    start = -kWeightBias * reduce(total, [](Ints a, Ints b) { return a + b; })[0];
  }
  band.outliers_end = pending.flush(x, row, inverse, band.outliers_end);
}

// `blocks` and `outliers` have room for kMaxRows rows.
template <class T>
void round_band(const T* x, int64_t stride, int rows, const Format format, Block* blocks,
                Outlier* outliers, Band& band) {
  band = {blocks, outliers, outliers, rows, {}};
  for (int r = 0; r < rows; ++r) band.steps[r] = step_of(x + r * stride, format.width());
  for (int r = 0; r < rows; ++r) round_row(x + r * stride, r, format, band);
}

}  // namespace opdeck::per_token
