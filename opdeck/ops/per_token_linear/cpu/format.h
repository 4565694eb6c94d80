// The operands of a product: int8 tiles (ops/linear/packings/layout.py), and the input's codes.
#pragma once

#include "../../linear/cpu/dot.h"
#include "../../linear/cpu/format.h"

namespace opdeck::per_token {

using linear::kBlock, linear::kLine, linear::kTile;

// The largest product that fits the registers: so many input rows by so many vectors of outputs.
#if defined(__AVX512F__) || defined(__AVXVNNI__)
constexpr int kMaxRows = 6, kVectors = 2;
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr int kMaxRows = 4, kVectors = 4;
#else
constexpr int kMaxRows = 4, kVectors = 2;
#endif

constexpr bool kHasDot = !linear::kHasNarrow;

// x86 multiplies unsigned bytes by signed ones. Adding this to each weight is undone through the
// sum of the input's codes.
#if defined(__AVX2__)
constexpr int kWeightBias = 128;
#else
constexpr int kWeightBias = 0;
#endif

// All that varies among the formats taken here, small enough to pass in registers.
struct Format {
  int64_t groups, blocks;  // blocks in each group

  int64_t blocks_in_row() const { return groups * blocks; }
  int64_t width() const { return blocks_in_row() * kBlock; }
  int64_t group_bytes() const { return kLine + blocks * kBlock * kTile; }
  int64_t tile_bytes() const { return groups * group_bytes(); }
};

// 32 columns of some rows. A code that is an outlier is zero here.
struct Block {
  int32_t quads[kMaxRows][kBlock / 4];
  int32_t starts[kMaxRows];  // in a group's first block: what cancels kWeightBias
};

// A code that the integer products cannot take.
struct Outlier {
  uint32_t weight;         // where its column is in a tile's first row
  uint32_t scale_and_row;  // where its group starts in a tile, which is on a line, plus its row
  float code;
};

// Up to kMaxRows rows of the input, as codes. Any number of them may be outliers.
struct Band {
  Block* blocks;
  Outlier *outliers, *outliers_end;
  int rows;
  float steps[kMaxRows];
};

}  // namespace opdeck::per_token
