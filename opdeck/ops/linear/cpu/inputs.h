// Rounds a product's input to int8, with a step for each block of 32 values.
#pragma once

#include <limits>

#include "dot.h"
#include "format.h"

namespace opdeck::linear {

// A product goes through the columns a run of so many blocks at a time.
constexpr int kRun = 16;

// One row's blocks in a run. A part is a whole block or half of one, as the weight's groups need.
struct alignas(64) InputRun {
  int32_t quads[kRun][kBlock / 4];
  float steps[kRun];
  int32_t block_starts[kRun], half_starts[2 * kRun];  // a part's sums begin with it (dot.h)
  float block_totals[kRun], half_totals[2 * kRun];    // its values' sum, which an offset multiplies
};

// Some rows. Each run has theirs one after the other, so that a product reads one stream.
struct Inputs {
  InputRun* first;
  int64_t rows_in_run;

  InputRun* run(int64_t number) const { return first + number * rows_in_run; }
  Inputs from_row(int64_t row) const { return {first + row, rows_in_run}; }
};

inline int64_t runs_of(const Format& format) { return divide_up(format.blocks_in_row, kRun); }

template <class T>
OPDECK_INLINE void load_block(const T* x, const Columns columns, Floats* values) {
  x += columns.first;
  if (columns.count == kBlock) {
    OPDECK_EACH(v, kVectorsInBlock) values[v] = load(x + v * kLanes);
    return;
  }
  OPDECK_EACH(v, kVectorsInBlock) {
    const int left = std::clamp<int>(columns.count - v * kLanes, 0, kLanes);
    values[v] = left ? load(x + v * kLanes, left) : Floats{};
  }
}

OPDECK_INLINE PairSums pair_sums_of(Ints codes) {
  // Both fit one number, so that one pass over the lanes adds them up.
  const Ints apart = (lane_numbers() & 2) != 0 ? (Ints)((Uints)codes << 16) : codes;
  const int32_t both = reduce(apart, [](Ints a, Ints b) { return a + b; })[0];
  const int32_t first = static_cast<int16_t>(both);
  return {first, (both - first) >> 16};
}

OPDECK_INLINE void round_block(const Floats* values, int b, InputRun& run) {
  const float step = run.steps[b];
  const Floats divisor = splat(step == 0 ? std::numeric_limits<float>::infinity() : step);
  Ints halves[2] = {};
  OPDECK_EACH(v, kVectorsInBlock) {
    const Ints codes = round_to_ints(min(max(values[v] / divisor, splat(-127)), splat(127)));
    write(run.quads[b] + v * kLanes / 4, low_bytes((Uints)codes));
    halves[v * kLanes / (kBlock / 2)] += codes;
  }
  PairSums whole{};
  OPDECK_EACH(half, 2) {
    const PairSums own = pair_sums_of(halves[half]);
    run.half_starts[2 * b + half] = start_of(own, true);
    run.half_totals[2 * b + half] = (own.first + own.second) * step;
    whole.first += own.first, whole.second += own.second;
  }
  run.block_starts[b] = start_of(whole, false);
  run.block_totals[b] = (whole.first + whole.second) * step;
}

// In two passes, whose shorter chains the processor can overlap.
template <class T>
void round_row(const T* x, const Format format, const Inputs row) {
  using Limits = std::numeric_limits<float>;
  for (int64_t first = 0; first < format.blocks_in_row; first += kRun) {
    InputRun& run = *row.run(first / kRun);
    const int blocks = std::min<int64_t>(kRun, format.blocks_in_row - first);
    Floats values[kRun][kVectorsInBlock];
    for (int b = 0; b < blocks; ++b) {
      load_block(x, format.columns_of(first + b), values[b]);
      Ints largest{};
      OPDECK_EACH(v, kVectorsInBlock) largest = max(largest, (Ints)abs(values[b][v]));
      const float span = ((Floats)max_of_lanes(largest))[0];
      run.steps[b] = span < Limits::infinity() ? span / 127 : Limits::quiet_NaN();
    }
    for (int b = 0; b < blocks; ++b) round_block(values[b], b, run);
  }
}

}  // namespace opdeck::linear
