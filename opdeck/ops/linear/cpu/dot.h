// Four-column integer dot products, one for each 32-bit lane, with the host's best instruction.
#pragma once

#include <opdeck/simd.h>

namespace opdeck::linear {

typedef int16_t Pairs __attribute__((vector_size(4 * kLanes)));
typedef uint16_t UnsignedPairs __attribute__((vector_size(4 * kLanes)));

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

// VNNI wants unsigned weights. Adding this to each is undone through the inputs' sum.
constexpr int kInt8Bias = 128;
OPDECK_INLINE Ints prepare_int8(Ints weights) { return (Ints)((Uints)weights ^ 0x80808080u); }
OPDECK_INLINE Ints dot_int8(Ints sums, Ints weights, Ints inputs) {
  // As an intrinsic, g++ 12 copies the sums to another register and back at every step.
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
#endif
  return sums;
}
OPDECK_INLINE Ints dot_int4(Ints sums, Ints w, Ints x) { return dot_int8(sums, w, x); }
OPDECK_INLINE Ints finish_int4(Ints sums) { return sums; }

#elif defined(__ARM_FEATURE_DOTPROD)

constexpr int kInt8Bias = 0;
OPDECK_INLINE Ints prepare_int8(Ints weights) { return weights; }
OPDECK_INLINE Ints dot_int8(Ints sums, Ints weights, Ints inputs) {
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
}
OPDECK_INLINE Ints dot_int4(Ints sums, Ints w, Ints x) { return dot_int8(sums, w, x); }
OPDECK_INLINE Ints finish_int4(Ints sums) { return sums; }

#else

// Without a dot-product instruction, products are summed in 16-bit pairs first. That cannot
// overflow: two int8 products reach 32258, and the sixteen int4 products of a block 30480.
#if defined(__AVX512F__)
OPDECK_INLINE Pairs pair_products(Ints small, Ints inputs) {
  return (Pairs)_mm512_maddubs_epi16((__m512i)small, (__m512i)inputs);
}
OPDECK_INLINE Pairs signed_pair_products(Ints weights, Ints inputs) {
  const __m512i w = (__m512i)weights, x = (__m512i)inputs;
  const __m512i flipped =
      _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
  return pair_products((Ints)_mm512_abs_epi8(w), (Ints)flipped);
}
OPDECK_INLINE Ints add_pairs(Pairs v) {
  return (Ints)_mm512_madd_epi16((__m512i)v, _mm512_set1_epi16(1));
}
#elif defined(__AVX2__)
OPDECK_INLINE Pairs pair_products(Ints small, Ints inputs) {
  return (Pairs)_mm256_maddubs_epi16((__m256i)small, (__m256i)inputs);
}
OPDECK_INLINE Pairs signed_pair_products(Ints weights, Ints inputs) {
  const __m256i w = (__m256i)weights;
  return pair_products((Ints)_mm256_abs_epi8(w), (Ints)_mm256_sign_epi8((__m256i)inputs, w));
}
OPDECK_INLINE Ints add_pairs(Pairs v) {
  return (Ints)_mm256_madd_epi16((__m256i)v, _mm256_set1_epi16(1));
}
#else
OPDECK_INLINE Pairs signed_pair_products(Ints weights, Ints inputs) {
  const auto even = [](Ints v) { return (Pairs)((UnsignedPairs)v << 8) >> 8; };
  return even(weights) * even(inputs) + ((Pairs)weights >> 8) * ((Pairs)inputs >> 8);
}
OPDECK_INLINE Pairs pair_products(Ints w, Ints x) { return signed_pair_products(w, x); }
OPDECK_INLINE Ints add_pairs(Pairs v) { return ((Ints)((Uints)v << 16) >> 16) + ((Ints)v >> 16); }
#endif

// Stops the optimiser from regrouping a chain of additions into more values than there are
// registers.
OPDECK_INLINE Ints in_order(Ints v) {
#if defined(__AVX2__)
  asm("" : "+v"(v));
#endif
  return v;
}

constexpr int kInt8Bias = 0;
OPDECK_INLINE Ints prepare_int8(Ints weights) { return weights; }
OPDECK_INLINE Ints dot_int8(Ints sums, Ints weights, Ints inputs) {
  return in_order(sums + add_pairs(signed_pair_products(weights, inputs)));
}
OPDECK_INLINE Ints dot_int4(Ints sums, Ints weights, Ints inputs) {
  return in_order((Ints)((Pairs)sums + pair_products(weights, inputs)));
}
OPDECK_INLINE Ints finish_int4(Ints sums) { return add_pairs((Pairs)sums); }

#endif

}  // namespace opdeck::linear
