// Loads and stores of fp32, bf16 and fp16 as vectors of fp32. Stores round to nearest even.
#pragma once

#include <opdeck/simd.h>

namespace opdeck {

OPDECK_INLINE Floats from_bfloat16(Shorts bits) { return (Floats)(widen(bits) << 16); }

OPDECK_INLINE Shorts to_bfloat16(Floats v) {
#if defined(__AVX512BF16__)
  return (Shorts)_mm512_cvtneps_pbh(v);  // flushes values under 2^-126 to zero
#else
  const Uints bits = (Uints)v;
  const Uints rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  return low_shorts(v == v ? rounded : Uints{} + 0x7fc0u);
#endif
}

OPDECK_INLINE Floats from_half(Shorts bits) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)bits);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)bits);
#elif defined(__aarch64__)
  return (Floats)vcvt_f32_f16((float16x4_t)bits);
#else
  const Uints wide = widen(bits), magnitude = wide & 0x7fffu;
  const Uints normal = (magnitude << 13) + (112u << 23);  // moves the exponent's bias to 127
  const Uints subnormal = (Uints)(to_floats((Ints)magnitude) * 0x1p-24f);
  const Uints value = magnitude < 0x400u ? subnormal
                      : magnitude < 0x7c00u ? normal
                                            : normal | 0x7f800000u;
  return (Floats)(value | (wide & 0x8000u) << 16);
#endif
}

OPDECK_INLINE Shorts to_half(Floats v) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return (Shorts)vcvt_f16_f32((float32x4_t)v);
#else
  const Floats size = abs(v);
  const Uints bits = (Uints)size;
  const Uints normal = (bits - (112u << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
  const Uints subnormal = (Uints)round_to_ints(size * 0x1p24f);
  const Uints beyond = v == v ? Uints{} + 0x7c00u : Uints{} + 0x7e00u;
  const Uints value = size < 0x1p-14f ? subnormal : size < 65520.0f ? normal : beyond;
  return low_shorts(value | ((Uints)v >> 16 & 0x8000u));
#endif
}

template <class Count = Whole>
OPDECK_INLINE Floats load(const float* from, Count count = {}) {
  return read<Floats>(from, count);
}
template <class Count = Whole>
OPDECK_INLINE Floats load(const BFloat16* from, Count count = {}) {
  return from_bfloat16(read<Shorts>(from, count));
}
template <class Count = Whole>
OPDECK_INLINE Floats load(const Half* from, Count count = {}) {
  return from_half(read<Shorts>(from, count));
}

template <class Count = Whole>
OPDECK_INLINE void store(float* to, Floats v, Count count = {}) {
  write(to, v, count);
}
template <class Count = Whole>
OPDECK_INLINE void store(BFloat16* to, Floats v, Count count = {}) {
  write(to, to_bfloat16(v), count);
}
template <class Count = Whole>
OPDECK_INLINE void store(Half* to, Floats v, Count count = {}) {
  write(to, to_half(v), count);
}

// What a store to T and a load would give.
template <class T>
OPDECK_INLINE Floats round_to(Floats v) {
  if constexpr (std::is_same_v<T, BFloat16>) return from_bfloat16(to_bfloat16(v));
  if constexpr (std::is_same_v<T, Half>) return from_half(to_half(v));
  return v;
}

template <class From, class To>
inline void convert(const From* from, To* to, int64_t n) {
  for_each_vector(n, [&](int64_t i, auto count) OPDECK_LAMBDA {
    store(to + i, load(from + i, count), count);
  });
}

// kSecond prefetches into L2, which allows more outstanding misses than L1, and suits data from
// RAM. kOnce is non-temporal: the values evict nothing from the outer caches.
enum class Cache { kOnce = 0, kSecond = 2 };

// Asks for the cache line `bytes` past `base`. The address need not be valid.
template <Cache kInto = Cache::kSecond>
OPDECK_INLINE void prefetch(const void* base, int64_t bytes = 0) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + bytes;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, static_cast<int>(kInto));
}

}  // namespace opdeck
