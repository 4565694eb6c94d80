// Loops in which the order of the values does not matter.
//
// Two neighbouring bf16 values fill one 32-bit lane, so a shift and a mask turn one read into two
// vectors of fp32, with none of the shuffles that keeping them in order takes.
#pragma once

#include <opdeck/floats.h>

namespace opdeck {

OPDECK_INLINE Floats even_values(const BFloat16* x) { return (Floats)(read<Uints>(x) << 16); }
OPDECK_INLINE Floats odd_values(const BFloat16* x) { return (Floats)(read<Uints>(x) & 0xffff0000u); }

// Rounds to nearest even. A NaN stays one if its low half is zero, as it is in every NaN that
// arithmetic makes from bf16 values.
OPDECK_INLINE void store_pairs(BFloat16* y, Floats even, Floats odd) {
  const auto rounded = [](Uints bits) { return bits + 0x7fffu + (bits >> 16 & 1u); };
  write(y, rounded((Uints)even) >> 16 | (rounded((Uints)odd) & 0xffff0000u));
}

// The two vectors that start at x, in some order.
template <class T>
OPDECK_INLINE void load_two(const T* x, Floats& a, Floats& b) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    a = even_values(x), b = odd_values(x);
  } else {
    a = load(x), b = load(x + kLanes);
  }
}

// An address to prefetch. Unlike `x + values`, it may lie past the end.
template <class T>
OPDECK_INLINE const T* ahead_of(const T* x, int64_t values) {
  return reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(x) + values * sizeof(T));
}

template <int kVectors, class T>
OPDECK_INLINE void prefetch_vectors(const T* x) {
  OPDECK_UNROLL
  for (size_t bytes = 0; bytes < kVectors * kLanes * sizeof(T); bytes += 64) prefetch(x, bytes);
}

// y[i] = function(inputs[i]...), a vector at a time, while next[i] is prefetched.
template <class T, class Function, class... Inputs>
OPDECK_INLINE void transform(T* y, int64_t n, const T* next, Function&& function,
                             const Inputs*... inputs) {
#if defined(__AVX512BF16__)
  constexpr bool kInPairs = false;  // one instruction rounds a whole vector
#else
  constexpr bool kInPairs = std::is_same_v<T, BFloat16> && (std::is_same_v<Inputs, T> && ...);
#endif
  int64_t done = 0;
  for (; done + 2 * kLanes <= n; done += 2 * kLanes) {
    prefetch_vectors<2>(ahead_of(next, done));
    if constexpr (kInPairs) {
      store_pairs(y + done, function(even_values(inputs + done)...),
                  function(odd_values(inputs + done)...));
    } else {
      const Floats first = function(load(inputs + done)...);
      const Floats second = function(load(inputs + done + kLanes)...);
      store(y + done, first), store(y + done + kLanes, second);
    }
  }
  for (; done < n; done += kLanes) {
    const int count = n - done < kLanes ? n - done : kLanes;
    store(y + done, function(load(inputs + done, count)...), count);
  }
}

}  // namespace opdeck
