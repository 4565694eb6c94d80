// Rounds input rows to the codes that reference.py defines, and lists their outliers separately.
#pragma once

#include <opdeck/floats.h>

#include <algorithm>
#include <iterator>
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

OPDECK_INLINE Floats magnitude(Floats v) { return abs(v); }
OPDECK_INLINE Ints magnitude(Ints v) { return v < 0 ? -v : v; }

// `low` and `high` are the same columns of a block's halves. Both lanes of a set get its size.
template <class Vector>
OPDECK_INLINE Vector sizes_of_sets(Vector low, Vector high) {
  const Vector magnitudes = magnitude(low) + magnitude(high), values = low + high;
  return (magnitudes + neighbours(magnitudes)) + magnitude(values + neighbours(values));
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
  asm("" : "+m"(each));  // lanes are cheaper to load than to extract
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

// A bit for each lane that is over its limit, which then becomes zero.
OPDECK_INLINE uint32_t drop_over(Ints& codes, Ints limits) {
#if defined(__AVX512F__)
  const __mmask16 over = _mm512_cmpgt_epi32_mask((__m512i)magnitude(codes), (__m512i)limits);
  codes = (Ints)_mm512_mask_mov_epi32((__m512i)codes, over, _mm512_setzero_si512());
  return over;
#else
  const Ints over = magnitude(codes) > limits;
  codes &= ~over;
  return signs(over);
#endif
}

// Zeroes the outliers among a block's codes, and gives a bit for each.
OPDECK_INLINE uint32_t drop_outliers(Ints* low, Ints* high) {
  uint32_t dropped = 0;
  const Ints most = Ints{} + 127;
  OPDECK_EACH(v, kVectorsInHalf) {
    const auto drop = [&](Ints limits) OPDECK_LAMBDA {
      dropped |= drop_over(low[v], limits) << v * kLanes;
      dropped |= drop_over(high[v], limits) << (v * kLanes + kHalfBlock);
    };
    if constexpr (kHasDot) {
      drop(most);
    } else {
      // A set's products share 16 bits. They fit if neither its positive codes nor its negative
      // ones add up to more than 127. Until they do, the set loses its largest.
      Ints is_over = sizes_of_sets(low[v], high[v]) > 2 * most;
      do {
        const Ints largest = max(magnitude(low[v]), magnitude(high[v]));
        drop(is_over ? max(largest, neighbours(largest)) - 1 : most);
        is_over = sizes_of_sets(low[v], high[v]) > 2 * most;
      } while (signs(is_over));
    }
  }
  return dropped;
}

// Stores a block's codes, which fit a byte each.
OPDECK_INLINE void store_codes(int32_t* quads, const Ints* codes) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto pack = [&](int v) OPDECK_LAMBDA {
    return _mm256_packs_epi32((__m256i)codes[v], (__m256i)codes[v + 1]);
  };
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  write(quads, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(pack(0), pack(2)), order));
#else
  OPDECK_EACH(v, kBlock / kLanes) write(quads + v * kLanes / 4, low_bytes((Uints)codes[v]));
#endif
}

// A block that has outliers. These are listed and read with no branch that could be mispredicted.
struct Marked {
  uint32_t bits, column, block_at, group_at;
};

template <class T>
OPDECK_INLINE Outlier* list_outliers(Marked* block, const Marked* end, const T* x, int row,
                                     Floats inverse, Outlier* to) {
  for (; block < end; block += block->bits == 0) {
    const uint32_t at = __builtin_ctz(block->bits);
    const Floats code = round_even(load(x + block->column + at, 1) * inverse);
    *to++ = {block->block_at + at / 4 * kLine + at % 4, block->group_at + row, code[0]};
    block->bits &= block->bits - 1;
  }
  return to;
}

// Adds a row to the band, whose step for it is known.
template <class T>
OPDECK_INLINE void round_row(const T* x, int row, const Format format, Band& band) {
  const Floats inverse = splat(1 / band.steps[row]);
  const Ints kept = inverse == inverse;  // a row whose step is NaN gets codes of zero
  Marked marked[128], *next = marked;
  Block* block = band.blocks;
  uint32_t column = 0;
  for (uint32_t group_at = 0; group_at < format.tile_bytes(); group_at += format.group_bytes()) {
    int32_t& start = block->starts[row];
    Ints total{};
    for (uint32_t b = 0; b < format.blocks; ++b, ++block, column += kBlock) {
      Ints codes[kBlock / kLanes];
      OPDECK_EACH(v, kBlock / kLanes) {
        codes[v] = round_to_ints(load(x + column + v * kLanes) * inverse) & kept;
      }
      const uint32_t bits = drop_outliers(codes, codes + kVectorsInHalf);
      store_codes(block->quads[row], codes);
      OPDECK_EACH(v, kBlock / kLanes) total += codes[v];
      *next = {bits, column, group_at + kLine + b * kBlock * kTile, group_at};
      if ((next += bits != 0) == std::end(marked)) {
        band.outliers_end = list_outliers(marked, next, x, row, inverse, band.outliers_end);
        next = marked;
      }
    }
    start = -kWeightBias * reduce(total, [](Ints a, Ints b) { return a + b; })[0];
  }
  band.outliers_end = list_outliers(marked, next, x, row, inverse, band.outliers_end);
}

// `blocks` and `outliers` have space for kMaxRows rows.
template <class T>
void round_band(const T* x, int64_t stride, int rows, const Format format, Block* blocks,
                Outlier* outliers, Band& band) {
  band = {blocks, outliers, outliers, rows, {}};
  for (int r = 0; r < rows; ++r) band.steps[r] = step_of(x + r * stride, format.width());
  for (int r = 0; r < rows; ++r) round_row(x + r * stride, r, format, band);
}

}  // namespace opdeck::per_token
