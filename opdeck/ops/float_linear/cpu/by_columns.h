// The product with a weight that has a column for each output. Each output is one running sum.
#pragma once

#include "block.h"

namespace opdeck::float_linear {

struct ByColumns {
  static constexpr int kVectors = kLanes == 16 ? 4 : 2,
                       kInputs = 6;  // their sums fill the registers
  static constexpr int64_t kStrip = kVectors * kLanes, kMinOutputs = kStrip;
  static constexpr int64_t kMaxInputs = 132, kMaxSums = kMaxInputs * 128;
  // Few inputs go along a few rows, in the weight's order. Many share a copy of a strip.
  static constexpr int64_t kMaxInputsWithoutCopy = kInputs, kFewRows = 8, kCopiedRows = 96;

  static int64_t max_outputs(int64_t inputs) { return inputs <= 32 ? 512 : 128; }

  template <int kCount, class Weights>
  static OPDECK_INLINE void add_rows(const float* x, int64_t stride, int64_t rows, Weights weights,
                                     Floats* totals) {
    Floats sums[kCount][kVectors];
    OPDECK_EACH(i, kCount)
      OPDECK_EACH(v, kVectors) sums[i][v] = totals[i * kVectors + v];
    for (int64_t row = 0; row < rows; ++row) {
      Floats values[kVectors];
      OPDECK_EACH(v, kVectors) values[v] = in_register(weights(row, v));
      OPDECK_EACH(i, kCount) {
        const Floats input = splat(x[i * stride + row]);
        OPDECK_EACH(v, kVectors) sums[i][v] = fma(input, values[v], sums[i][v]);
      }
    }
    OPDECK_EACH(i, kCount)
      OPDECK_EACH(v, kVectors) totals[i * kVectors + v] = sums[i][v];
  }

  template <class T>
  static void multiply(const Block<T, T> block) {
    Floats totals[kMaxSums / kLanes], copy[kCopiedRows][kVectors];
    const int64_t strips = divide_up(block.outputs, kStrip), stride = block.weight_stride;
    const bool is_few = block.inputs <= kMaxInputsWithoutCopy;
    const int64_t step = is_few ? kFewRows : kCopiedRows;
    std::fill_n(totals, strips * block.inputs * kVectors, Floats{});
    for (int64_t first = 0; first < block.width; first += step) {
      const int64_t rows = std::min(step, block.width - first);
      for (int64_t strip = 0; strip < strips; ++strip) {
        const T* corner = block.weight + first * stride + strip * kStrip;
        const int64_t left = block.outputs - strip * kStrip;
        const auto add = [&](auto weights) OPDECK_LAMBDA {
          for (int64_t input = 0; input < block.inputs; input += kInputs) {
            with_constant<kInputs>(block.inputs - input, [&](auto count) OPDECK_LAMBDA {
              Floats* own = totals + (strip * block.inputs + input) * kVectors;
              add_rows<count()>(block.x + input * block.x_stride + first, block.x_stride, rows,
                                weights, own);
            });
          }
        };
        const auto whole = [&](int64_t row, int v) OPDECK_LAMBDA {
          const T* at = corner + row * stride + v * kLanes;
          if (v * kLanes * sizeof(T) % 64 == 0) prefetch(at, step * stride * sizeof(T));
          return load(at);
        };
        if (is_few && left >= kStrip) {
          add(whole);
          continue;
        }
        for (int64_t row = 0; row < rows; ++row) {
          OPDECK_EACH(v, kVectors) {
            const int count = std::clamp<int64_t>(left - v * kLanes, 0, kLanes);
            if (count == kLanes)
              copy[row][v] = whole(row, v);
            else
              copy[row][v] = count ? load(corner + row * stride + v * kLanes, count) : Floats{};
          }
        }
        add([&](int64_t row, int v) OPDECK_LAMBDA { return copy[row][v]; });
      }
    }
    for (int64_t input = 0; input < block.inputs; ++input) {
      for_each_vector(block.outputs, [&](int64_t at, auto count) OPDECK_LAMBDA {
        const int64_t strip = at / kStrip, v = at % kStrip / kLanes;
        block.finish(input, at, totals[(strip * block.inputs + input) * kVectors + v], count);
      });
    }
  }
};

}  // namespace opdeck::float_linear
