// The product with a weight that has a row for each output. A row is cut into spans by its width
// alone. Within a span each lane has one running sum, and the lanes are then added in a fixed tree.
#pragma once

#include <opdeck/transpose.h>

#include "block.h"

namespace opdeck::float_linear {

struct ByRows {
  static constexpr int kRows = std::max(kLanes / 2, 4),
                       kInputs = 3;  // their sums fill the registers
  static constexpr int64_t kMaxInputs = 132, kMinOutputs = kRows, kMaxOutputs = 8 * kRows;
  static constexpr int64_t kMaxSpan = 704;  // kRows of them stay in the first cache
  static constexpr int64_t kMaxInputsWithoutCopy = 4 * kInputs;

  static int64_t max_outputs(int64_t) { return kMaxOutputs; }

  // The sum of sums[r] is in lane r, together with lane kRows + r if there is one.
  template <int kRun = kRows / 2>
  static OPDECK_INLINE Floats fold(Floats (&sums)[kRows]) {
    OPDECK_EACH(r, kRun) {
      exchange<kRun>(sums[r], sums[r + kRun], std::make_integer_sequence<int, kLanes>{});
      sums[r] += sums[r + kRun];
    }
    if constexpr (kRun > 1) return fold<kRun / 2>(sums);
    return sums[0];
  }

  static OPDECK_INLINE Floats join_halves(Floats low) {
    if constexpr (kRows == kLanes) return low;
    Floats high = low;
    exchange<kLanes / 2>(low, high, std::make_integer_sequence<int, kLanes>{});
    return low + high;
  }

  // Adds a span of kCount inputs by weights(r, column, count) to `totals`.
  template <class Unit, int kCount, class Weights, class Ahead>
  static OPDECK_INLINE void add_span(const float* x, int64_t stride, int64_t length,
                                     Weights weights, Ahead ahead, Floats* totals) {
    Floats sums[kCount][kRows] = {};
    for_each_vector(length, [&](int64_t at, auto count) OPDECK_LAMBDA {
      ahead(at);
      Floats inputs[kCount];
      OPDECK_EACH(i, kCount) inputs[i] = load(x + i * stride + at);
      OPDECK_EACH(r, kRows) {
        const Floats values = in_register(weights(r, at, count));
        OPDECK_EACH(i, kCount) sums[i][r] = multiply_add<Unit>(inputs[i], values, sums[i][r]);
      }
    });
    OPDECK_EACH(i, kCount) totals[i] += fold(sums[i]);
  }

  // Adds a span for all the inputs. Each group of inputs prefetches a share of the next rows.
  template <class T, class Unit, class Weights>
  static OPDECK_INLINE void add_spans(const Block<T, Unit>& block, int64_t column, int64_t length,
                                      Weights weights, const Unit* next, Floats* totals) {
    const int64_t stride = block.weight_stride * sizeof(Unit);
    // One input is memory-bound, and on rows of a page or more the hardware prefetcher does better.
    const bool is_stream = block.inputs == 1 && block.width * sizeof(Unit) >= 4096;
    const int64_t share = is_stream ? 0 : divide_up(kRows, divide_up(block.inputs, kInputs));
    for (int64_t input = 0, first = 0; input < block.inputs; input += kInputs, first += share) {
      const int64_t end = std::min<int64_t>(first + share, kRows);
      const auto ahead = [&](int64_t at) OPDECK_LAMBDA {
        if (at * sizeof(Unit) % 64) return;
        for (int64_t r = first; r < end; ++r) prefetch(next + at, (kRows + r) * stride);
      };
      const float* x = block.x + input * block.x_stride + column;
      with_constant<kInputs>(block.inputs - input, [&](auto count) OPDECK_LAMBDA {
        add_span<Unit, count()>(x, block.x_stride, length, weights, ahead, totals + input);
      });
    }
  }

  template <class T, class Unit>
  static void multiply(const Block<T, Unit> block) {
    Floats totals[kMaxOutputs / kRows][kMaxInputs], copy[kMaxSpan / kLanes][kRows];
    const int64_t tiles = divide_up(block.outputs, kRows);
    const int64_t spans = std::max<int64_t>(divide_up(block.width, kMaxSpan), 1);
    const int64_t span = divide_up(block.width, spans * 32) * 32;
    const auto add = [&](int64_t tile, int64_t column) OPDECK_LAMBDA {
      const int64_t length = std::min(span, block.width - column);
      const Unit* rows[kRows];
      OPDECK_EACH(r, kRows) {  // past the end, the last row is taken again
        rows[r] = block.weight +
                  std::min(tile * kRows + r, block.outputs - 1) * block.weight_stride + column;
      }
      const auto stored = [&](int r, int64_t at, auto count)
                              OPDECK_LAMBDA { return load(rows[r] + at, count); };
      if (block.inputs <= kMaxInputsWithoutCopy) {
        return add_spans(block, column, length, stored, rows[0], totals[tile]);
      }
      for_each_vector(length, [&](int64_t at, auto count) OPDECK_LAMBDA {
        OPDECK_EACH(r, kRows) copy[uint64_t(at) / kLanes][r] = stored(r, at, count);
      });
      const auto copied = [&](int r, int64_t at, auto) OPDECK_LAMBDA {
        return load(reinterpret_cast<const float*>(copy) + at * kRows + r * kLanes);
      };
      add_spans(block, column, length, copied, rows[0], totals[tile]);
    };
    for (int64_t tile = 0; tile < tiles; ++tile) std::fill_n(totals[tile], block.inputs, Floats{});
    // Few inputs read the weight in its order. Many keep a span of their own in the second cache.
    const int64_t together = block.inputs <= kMaxInputsWithoutCopy ? 1 : tiles;
    for (int64_t first = 0; first < tiles; first += together) {
      for (int64_t column = 0; column < block.width; column += span) {
        for (int64_t tile = first; tile < first + together; ++tile) add(tile, column);
      }
    }
    for (int64_t input = 0; input < block.inputs; ++input) {
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const Floats sums = join_halves(totals[tile][input]);
        const int64_t left = block.outputs - tile * kRows;
        if (left >= kRows)
          block.finish(input, tile * kRows, sums, kRows);
        else
          block.finish(input, tile * kRows, sums, int(left));
      }
    }
  }
};

}  // namespace opdeck::float_linear
