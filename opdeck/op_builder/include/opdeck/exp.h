// The exponential of a vector: zero below -87 and infinite above 88.
#pragma once

#include <opdeck/simd.h>

#include <limits>

namespace opdeck {

// exp(x) = 2^n * exp(r) with |r| <= ln(2) / 2, where six Taylor terms reach fp32's precision.
OPDECK_INLINE Floats exp(Floats x) {
  const Floats bounded = min(max(x, splat(-87)), splat(88));
  const Floats n = round_even(bounded * 1.44269504f);
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
  Floats series = splat(1.0f / 720);
  OPDECK_UNROLL
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(term));
  }
  const Floats power = (Floats)((round_to_ints(n) + 127) << 23);
  const Floats outside = x < 0 ? Floats{} : x * std::numeric_limits<float>::infinity();
  return x == bounded ? series * power : outside;
}

}  // namespace opdeck
