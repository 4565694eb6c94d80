// An input's dot products with rows of a matrix. How one is summed depends on its length alone.
#pragma once

#include <opdeck/floats.h>

#include <algorithm>

#include "../../_common/lane_sums.h"

namespace opdeck::low_rank {

// Up to this length, adding up a vector's lanes would cost more than the products in it.
constexpr int64_t kMaxShortRow = 64;
constexpr int kLongRowsAtOnce = 4;
constexpr int64_t kBytesAhead = 4096;

template <class T>
struct Matrix {
  const T* values;
  int64_t height, width, stride;

  // Past the end, it gives the last row again.
  const T* row(int64_t index) const { return values + std::min(index, height - 1) * stride; }
};

// For the kLanes rows that row(r) gives.
template <class T, class Row>
OPDECK_INLINE Floats short_dots(const T* x, int64_t width, Row row) {
  Floats sums[kLanes] = {};
  for_each_vector(width, [&](int64_t i, auto count) OPDECK_LAMBDA {
    const Floats inputs = load(x + i, count);
    OPDECK_EACH(r, kLanes) sums[r] = fma(inputs, load(row(r) + i, count), sums[r]);
  });
  return sum_each(sums);
}

// For the kLongRowsAtOnce rows from `first` on. Two sums a row keep enough products in flight.
template <class T>
OPDECK_INLINE Floats long_dots(const T* x, const Matrix<T>& matrix, int64_t first) {
  const T* rows[kLongRowsAtOnce];
  OPDECK_EACH(r, kLongRowsAtOnce) rows[r] = matrix.row(first + r);
  Floats even[kLongRowsAtOnce] = {}, odd[kLongRowsAtOnce] = {};
  const auto add = [&](Floats(&sums)[kLongRowsAtOnce], int64_t i, auto count) OPDECK_LAMBDA {
    const Floats inputs = load(x + i, count);
    OPDECK_EACH(r, kLongRowsAtOnce) sums[r] = fma(inputs, load(rows[r] + i, count), sums[r]);
  };
  int64_t i = 0;
  for (; i + 2 * kLanes <= matrix.width; i += 2 * kLanes) {
    OPDECK_EACH(r, kLongRowsAtOnce) prefetch(rows[r] + i, kLongRowsAtOnce * matrix.stride * sizeof(T));
    add(even, i, Whole{}), add(odd, i + kLanes, Whole{});
  }
  for_each_vector(matrix.width - i,
                  [&](int64_t at, auto count) OPDECK_LAMBDA { add(even, i + at, count); });
  Floats dots{};
  OPDECK_EACH(r, kLongRowsAtOnce) dots[r] = sum(even[r] + odd[r]);
  return dots;
}

// Calls finish(row, dots, count) for each few rows of [first, end).
template <class T, class Finish>
OPDECK_INLINE void for_dots(const T* x, const Matrix<T>& matrix, int64_t first, int64_t end,
                            Finish finish) {
  const int64_t width = matrix.width, stride = matrix.stride;
  if (width > kMaxShortRow) {
    for (; first < end; first += kLongRowsAtOnce) {
      finish(first, long_dots(x, matrix, first),
             int(std::min<int64_t>(kLongRowsAtOnce, end - first)));
    }
    return;
  }
  for (; first + kLanes <= end; first += kLanes) {
    const T* rows = matrix.values + first * stride;
    for (int64_t at = 0; at < kLanes * width; at += 64 / sizeof(T))
      prefetch(rows + at, kBytesAhead);
    finish(first, short_dots(x, width, [&](int r) OPDECK_LAMBDA { return rows + r * stride; }),
           Whole{});
  }
  if (first < end) {
    const auto row = [&](int r) OPDECK_LAMBDA { return matrix.row(first + r); };
    finish(first, short_dots(x, width, row), int(end - first));
  }
}

}  // namespace opdeck::low_rank
