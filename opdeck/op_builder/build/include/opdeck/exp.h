// The exponential of vectors: zero below -87 and infinite above 88.
//
// One vector's polynomial is a long dependency chain, so these interleave several vectors.
#pragma once

#include <opdeck/simd.h>

#include <array>
#include <initializer_list>
#include <limits>

namespace opdeck {

template <size_t kCount>
using Several = std::array<Floats, kCount>;

// Calls body(index, room, count) over [0, n). `room` is a Several for the vectors from `index` on.
template <class Body>
OPDECK_INLINE void for_several_vectors(int64_t n, Body&& body) {
  int64_t i = 0;
  for (; i + 4 * kLanes <= n; i += 4 * kLanes) body(i, Several<4>{}, Whole{});
  for_each_vector(n - i, [&](int64_t j, auto count) OPDECK_LAMBDA {
    body(i + j, Several<1>{}, count);
  });
}

// The highest term comes first.
template <size_t kCount>
OPDECK_INLINE Several<kCount> polynomial(const Several<kCount>& x, float highest,
                                         std::initializer_list<float> terms) {
  Several<kCount> y;
  OPDECK_EACH(v, int{kCount}) y[v] = splat(highest);
  OPDECK_UNROLL
  for (float term : terms) {
    OPDECK_EACH(v, int{kCount}) y[v] = fma(y[v], x[v], splat(term));
  }
  return y;
}

// exp(x) = 2^n * exp(r) with |r| <= ln(2) / 2, where six Taylor terms reach fp32's precision.
template <size_t kCount>
OPDECK_INLINE Several<kCount> exp_in_range(const Several<kCount>& x) {
  Several<kCount> n, r;
  OPDECK_EACH(v, int{kCount}) n[v] = round_even(x[v] * 1.44269504f);
  OPDECK_EACH(v, int{kCount}) {
    r[v] = fma(n[v], splat(2.12194440e-4f), fma(n[v], splat(-0.693359375f), x[v]));
  }
  auto y = polynomial(r, 1.0f / 720, {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f});
  OPDECK_EACH(v, int{kCount}) y[v] *= (Floats)((round_to_ints(n[v]) + 127) << 23);
  return y;
}

template <size_t kCount>
OPDECK_INLINE Several<kCount> exp(const Several<kCount>& x) {
  Several<kCount> bounded;
  OPDECK_EACH(v, int{kCount}) bounded[v] = min(max(x[v], splat(-87)), splat(88));
  auto y = exp_in_range(bounded);
  OPDECK_EACH(v, int{kCount}) {
    const Floats outside = x[v] < 0 ? Floats{} : x[v] * std::numeric_limits<float>::infinity();
    y[v] = x[v] == bounded[v] ? y[v] : outside;
  }
  return y;
}

OPDECK_INLINE Floats exp(Floats x) { return exp(Several<1>{x})[0]; }

}  // namespace opdeck
