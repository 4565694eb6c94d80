// What both orders of a weight share: a thread's block of the product.
#pragma once

#include <opdeck/floats.h>

#include <algorithm>

namespace opdeck::float_linear {

// Some inputs by some of a matrix's outputs. Inputs are padded with zeros to whole vectors.
template <class T>
struct Block {
  const float* x;
  const T *weight, *bias;
  T* y;
  int64_t inputs, outputs, width;
  int64_t x_stride, weight_stride, y_stride;

  template <class Count>
  OPDECK_INLINE void finish(int64_t input, int64_t output, Floats sums, Count count) const {
    store(y + input * y_stride + output, bias ? sums + load(bias + output, count) : sums, count);
  }
};

// Or the compiler would read the vector again for each product that it is in.
OPDECK_INLINE Floats in_register(Floats v) {
#if defined(__AVX2__)
  asm("" : "+v"(v));
#endif
  return v;
}

// Calls body with `count`, which is from 1 to kMost, as a constant.
template <int kMost, class Body>
OPDECK_INLINE void with_constant(int64_t count, Body&& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>{});
}

}  // namespace opdeck::float_linear
