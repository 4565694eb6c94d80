// One vector type for every instruction set, on the compiler's vector extensions.
// Arithmetic, comparisons and `mask ? a : b` work on these types; a cast reinterprets bits.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define OPDECK_INLINE inline __attribute__((always_inline))
#define OPDECK_LAMBDA __attribute__((always_inline))
#define OPDECK_UNROLL _Pragma("GCC unroll 32")
#define OPDECK_EACH(index, count) OPDECK_UNROLL for (int index = 0; index < (count); ++index)

namespace opdeck {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Uints __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

struct BFloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};

// The count of a whole vector. Code that is generic over `Whole` and `int` gets a tail for free.
using Whole = std::integral_constant<int, kLanes>;

constexpr int64_t divide_up(int64_t a, int64_t b) { return a / b + (a % b != 0); }

// Calls body(index, count) for each vector of [0, n); only the last count can be short.
template <class Body>
OPDECK_INLINE void for_each_vector(int64_t n, Body&& body) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, Whole{});
  if (i < n) body(i, static_cast<int>(n - i));
}

OPDECK_INLINE Floats splat(float value) { return value - Floats{}; }  // x - 0 keeps the sign of 0

OPDECK_INLINE Ints lane_numbers() {
  Ints numbers{};
  OPDECK_UNROLL
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

OPDECK_INLINE Floats keep_first(Floats v, Whole, Floats = Floats{}) { return v; }
OPDECK_INLINE Floats keep_first(Floats v, int count, Floats rest = Floats{}) {
  return lane_numbers() < count ? v : rest;
}

// a * b + c, with one rounding where the processor has the instruction.
OPDECK_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

OPDECK_INLINE Floats sqrt(Floats v) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(v);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(v);
#elif defined(__aarch64__)
  return (Floats)vsqrtq_f32((float32x4_t)v);
#else
  OPDECK_UNROLL
  for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
#endif
}

// Both give b if either value is NaN.
OPDECK_INLINE Floats max(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}
OPDECK_INLINE Floats min(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_min_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}
OPDECK_INLINE Ints max(Ints a, Ints b) { return a > b ? a : b; }
OPDECK_INLINE Ints min(Ints a, Ints b) { return a < b ? a : b; }
OPDECK_INLINE Floats abs(Floats v) { return (Floats)((Uints)v & 0x7fffffffu); }
OPDECK_INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }

// Adding 1.5 * 2^23 leaves the nearest integer (ties to even) in the low bits. For |v| < 2^22.
constexpr float kRounder = 12582912.0f;
OPDECK_INLINE Floats round_even(Floats v) { return (v + kRounder) - kRounder; }
OPDECK_INLINE Ints round_to_ints(Floats v) {
  return (Ints)((Uints)(v + kRounder) - (Uints)splat(kRounder));
}

// Combines all lanes, and leaves the result in every lane.
template <class Vector, class Combine>
OPDECK_INLINE Vector reduce(Vector v, Combine combine) {
#if defined(__AVX512F__)
  v = combine(v, (Vector)_mm512_shuffle_f32x4((Floats)v, (Floats)v, 0x4e));
  v = combine(v, (Vector)_mm512_shuffle_f32x4((Floats)v, (Floats)v, 0xb1));
  v = combine(v, (Vector)_mm512_permute_ps((Floats)v, 0x4e));
  return combine(v, (Vector)_mm512_permute_ps((Floats)v, 0xb1));
#elif defined(__AVX2__)
  v = combine(v, (Vector)_mm256_permute2f128_ps((Floats)v, (Floats)v, 1));
  v = combine(v, (Vector)_mm256_permute_ps((Floats)v, 0x4e));
  return combine(v, (Vector)_mm256_permute_ps((Floats)v, 0xb1));
#else
  v = combine(v, Vector{v[2], v[3], v[0], v[1]});
  return combine(v, Vector{v[1], v[0], v[3], v[2]});
#endif
}
OPDECK_INLINE float sum(Floats v) {
  return reduce(v, [](Floats a, Floats b) { return a + b; })[0];
}
template <class Vector>
OPDECK_INLINE Vector max_of_lanes(Vector v) {
  return reduce(v, [](Vector a, Vector b) { return max(a, b); });
}
template <class Vector>
OPDECK_INLINE Vector min_of_lanes(Vector v) {
  return reduce(v, [](Vector a, Vector b) { return min(a, b); });
}

// Unaligned reads and writes of `count` lanes. A short read fills the rest with zeros.
template <class Vector>
OPDECK_INLINE Vector read(const void* from, Whole = {}) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
template <class Vector>
OPDECK_INLINE void write(void* to, Vector v, Whole = {}) {
  std::memcpy(to, &v, sizeof v);
}
template <class Vector>
OPDECK_INLINE Vector read(const void* from, int count) {
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(Vector) == 64) return (Vector)_mm512_maskz_loadu_epi32(mask, from);
  if constexpr (sizeof(Vector) == 32) return (Vector)_mm256_maskz_loadu_epi16(mask, from);
  if constexpr (sizeof(Vector) == 16) return (Vector)_mm_maskz_loadu_epi8(mask, from);
#else
#if defined(__AVX2__)
  if constexpr (sizeof(Vector) == 32) {
    const __m256i mask = (__m256i)(lane_numbers() < count);
    return (Vector)_mm256_maskload_epi32(static_cast<const int*>(from), mask);
  }
#endif
  Vector v{};
  std::memcpy(&v, from, count * (sizeof v / kLanes));
  return v;
#endif
}
template <class Vector>
OPDECK_INLINE void write(void* to, Vector v, int count) {
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof v == 64) _mm512_mask_storeu_epi32(to, mask, (__m512i)v);
  if constexpr (sizeof v == 32) _mm256_mask_storeu_epi16(to, mask, (__m256i)v);
  if constexpr (sizeof v == 16) _mm_mask_storeu_epi8(to, mask, (__m128i)v);
#else
  std::memcpy(to, &v, count * (sizeof v / kLanes));
#endif
}

// Zero-extends to 32 bits.
OPDECK_INLINE Uints widen(Shorts v) {
#if defined(__AVX512F__)
  return (Uints)_mm512_cvtepu16_epi32((__m256i)v);
#elif defined(__AVX2__)
  return (Uints)_mm256_cvtepu16_epi32((__m128i)v);
#else
  return __builtin_convertvector(v, Uints);
#endif
}
OPDECK_INLINE Uints widen(Bytes v) {
#if defined(__AVX512F__)
  return (Uints)_mm512_cvtepu8_epi32((__m128i)v);
#elif defined(__AVX2__)
  return (Uints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((int64_t)v));
#else
  return __builtin_convertvector(v, Uints);
#endif
}

// Keeps the low 16 or 8 bits of each lane.
OPDECK_INLINE Shorts low_shorts(Uints v) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_cvtepi32_epi16((__m512i)v);
#elif defined(__AVX2__)
  const __m256i low = (__m256i)(v & 0xffffu);
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
#else
  return __builtin_convertvector(v, Shorts);
#endif
}
OPDECK_INLINE Bytes low_bytes(Uints v) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_cvtepi32_epi8((__m512i)v);
#elif defined(__AVX2__)
  const __m128i low = (__m128i)low_shorts(v & 0xffu);
  return (Bytes)_mm_cvtsi128_si64(_mm_packus_epi16(low, low));
#else
  return __builtin_convertvector(v, Bytes);
#endif
}

}  // namespace opdeck
