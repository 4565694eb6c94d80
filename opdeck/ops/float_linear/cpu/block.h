// A thread's block of the product, for a row-major and for a column-major weight.
#pragma once

#include <opdeck/floats.h>

#include <algorithm>

namespace opdeck::float_linear {

// Two bf16 values in one lane, where an instruction multiplies and adds both.
struct Pair {
  BFloat16 values[2];
};
#if defined(__AVX512BF16__)
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

using opdeck::load;
template <class Count = Whole>
OPDECK_INLINE Floats load(const Pair* from, Count count = {}) {
  return read<Floats>(from, count);
}

// For vectors that were loaded from `Unit`.
template <class Unit>
OPDECK_INLINE Floats multiply_add(Floats a, Floats b, Floats sums) {
#if defined(__AVX512BF16__)
  if constexpr (std::is_same_v<Unit, Pair>) return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
#endif
  return fma(a, b, sums);
}

// Some inputs by some of a matrix's outputs. Inputs are padded with zeros to whole vectors.
// The width and the weight's strides count units, each of which fills a lane.
template <class T, class Unit>
struct Block {
  const float* x;
  const Unit* weight;
  const T* bias;
  T* y;
  int64_t inputs, outputs, width;
  int64_t x_stride, weight_stride, y_stride;

  template <class Count>
  OPDECK_INLINE void finish(int64_t input, int64_t output, Floats sums, Count count) const {
    store(y + input * y_stride + output, bias ? sums + load(bias + output, count) : sums, count);
  }
};

// Keeps the compiler from loading the vector again for each product that uses it.
OPDECK_INLINE Floats in_register(Floats v) {
#if defined(__AVX2__)
  asm("" : "+v"(v));
#endif
  return v;
}

// Calls body with `count`, which is from 1 to kMax, as a constant.
template <int kMax, class Body>
OPDECK_INLINE void with_constant(int64_t count, Body&& body) {
  if constexpr (kMax > 1) {
    if (count < kMax) return with_constant<kMax - 1>(count, body);
  }
  body(std::integral_constant<int, kMax>{});
}

}  // namespace opdeck::float_linear
