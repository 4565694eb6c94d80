// The horizontal sums of many vectors at once, always added in the same order.
#pragma once

#include <opdeck/transpose.h>

namespace opdeck {

// For kLanes vectors: lane r of the result is the sum of the lanes of rows[r].
template <int kRun = kLanes / 2>
OPDECK_INLINE Floats sum_each(const Floats* rows) {
  Floats halved[kRun];
  OPDECK_EACH(r, kRun) {
    Floats first = rows[r], second = rows[r + kRun];
    exchange<kRun>(first, second, std::make_integer_sequence<int, kLanes>{});
    halved[r] = first + second;
  }
  if constexpr (kRun > 1) return sum_each<kRun / 2>(halved);
  return halved[0];
}

}  // namespace opdeck
