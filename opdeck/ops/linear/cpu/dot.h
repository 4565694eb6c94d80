// Four-column integer dot products, one for each 32-bit lane, with the host's best instruction.
//
// A weight enters as a byte. A "wide" operand holds any int8 level. A "narrow" one is for hosts
// with no dot-product instruction: a level of a few bits, biased to be unsigned, which takes half
// the instructions. The sums start from `start_of` the inputs, which cancels that bias.
#pragma once

#include <opdeck/simd.h>

namespace opdeck::linear {

typedef int16_t Pairs __attribute__((vector_size(4 * kLanes)));
typedef uint16_t UnsignedPairs __attribute__((vector_size(4 * kLanes)));

// The sums of some inputs: of each quad's first two, and of its last two.
struct PairSums {
  int32_t first, second;
};

// The most bits for which the products of half a block, or of a whole one, fit two 16-bit sums.
constexpr int narrow_bits(bool is_half) { return is_half ? 6 : 5; }

// Each byte, which must be under 16, becomes that entry of the table.
OPDECK_INLINE Ints look_up(const void* table, Ints bytes) {
#if defined(__AVX512F__)
  return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), (__m512i)bytes);
#elif defined(__AVX2__)
  const __m256i entries = _mm256_broadcastsi128_si256(read<__m128i>(table));
  return (Ints)_mm256_shuffle_epi8(entries, (__m256i)bytes);
#elif defined(__aarch64__)
  return (Ints)vqtbl1q_u8(read<uint8x16_t>(table), (uint8x16_t)bytes);
#else
  uint8_t each[sizeof bytes];
  write(each, bytes);
  for (uint8_t& byte : each) byte = static_cast<const uint8_t*>(table)[byte];
  return read<Ints>(each);
#endif
}

OPDECK_INLINE Ints flip_top_bits(Ints bytes) { return (Ints)((Uints)bytes ^ 0x80808080u); }

// With no dot product, products are summed in 16-bit pairs first. Two of int8 reach 32,512.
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

// The 16-bit sums may wrap around on the way. Where they end, the bias is gone and they fit.
OPDECK_INLINE Ints dot_narrow(Ints sums, Ints weights, Ints inputs) {
  return in_order((Ints)((UnsignedPairs)sums + (UnsignedPairs)pair_products(weights, inputs)));
}
OPDECK_INLINE Ints finish_narrow(Ints sums) { return add_pairs((Pairs)sums); }

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)

// VNNI wants unsigned weights, so a wide operand has a bias too.
constexpr bool kHasNarrow = false, kWideHasBias = true;
constexpr int32_t start_of(PairSums sums, bool) { return -128 * (sums.first + sums.second); }
OPDECK_INLINE Ints dot_wide(Ints sums, Ints weights, Ints inputs) {
  // As an intrinsic, g++ 12 copies the sums to another register and back at every step.
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
#endif
  return sums;
}

#elif defined(__ARM_FEATURE_DOTPROD)

constexpr bool kHasNarrow = false, kWideHasBias = false;
constexpr int32_t start_of(PairSums, bool) { return 0; }
OPDECK_INLINE Ints dot_wide(Ints sums, Ints weights, Ints inputs) {
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
}

#else

constexpr bool kHasNarrow = true, kWideHasBias = false;
constexpr int32_t start_of(PairSums sums, bool is_half) {
  const int32_t bias = 1 << (narrow_bits(is_half) - 1);
  return static_cast<uint16_t>(-bias * sums.first) | static_cast<uint32_t>(-bias * sums.second)
                                                         << 16;
}
OPDECK_INLINE Ints dot_wide(Ints sums, Ints weights, Ints inputs) {
  return in_order(sums + add_pairs(signed_pair_products(weights, inputs)));
}

#endif

}  // namespace opdeck::linear
