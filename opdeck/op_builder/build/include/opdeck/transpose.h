// Transposes a square of kLanes vectors in registers.
#pragma once

#include <opdeck/simd.h>

#include <utility>

namespace opdeck {

// Lane i is lane kFrom[i] of a and b joined.
template <int... kFrom>
OPDECK_INLINE Floats pick(Floats a, Floats b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kFrom...);
#else
  return __builtin_shuffle(a, b, Ints{kFrom...});
#endif
}

// Exchanges a's odd runs of kRun lanes with b's even ones.
template <int kRun, int... kLane>
OPDECK_INLINE void exchange(Floats& a, Floats& b, std::integer_sequence<int, kLane...>) {
  const Floats first = pick<(kLane & kRun ? kLanes + kLane - kRun : kLane)...>(a, b);
  b = pick<(kLane & kRun ? kLanes + kLane : kLane + kRun)...>(a, b);
  a = first;
}

template <int kRun = kLanes / 2>
OPDECK_INLINE void transpose(Floats (&rows)[kLanes]) {
  OPDECK_EACH(r, kLanes) {
    if (!(r & kRun)) {
      exchange<kRun>(rows[r], rows[r | kRun], std::make_integer_sequence<int, kLanes>{});
    }
  }
  if constexpr (kRun > 1) transpose<kRun / 2>(rows);
}

}  // namespace opdeck
