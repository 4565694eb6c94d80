// Turns a stored row into vectors of fp32.
//
// `Row<Bits>(row).at(values, v)` is vector v counted from `values`, a place among the row's values.
// It may read up to kSlackBytes past the row. code * scale is exact in fp32, so every way of
// decoding gives the same bits.
#pragma once

#include <opdeck/floats.h>

namespace opdeck::embedding {

constexpr int64_t kSlackBytes = 64;

constexpr int64_t header_bytes(int64_t bits) { return bits <= 8 ? 4 : 0; }
constexpr int64_t row_bytes(int64_t width, int64_t bits) {
  return header_bytes(bits) + divide_up(width * bits, 8);
}

template <class Word>
OPDECK_INLINE Word word_at(const uint8_t* from) {
  Word word;
  std::memcpy(&word, from, sizeof word);
  return word;
}

template <int Bits>
class Row {
 public:
  static constexpr int kVectorBytes = kLanes * Bits / 8;

  OPDECK_INLINE explicit Row(const uint8_t* row) {
    if constexpr (Bits > 8) return;
#if defined(__AVX2__)
    // Alternate lanes get the scale and the bias.
    const Floats pairs = from_half((Shorts)(HalfWords{} + word_at<uint32_t>(row)));
#if defined(__AVX512F__)
    scale_ = _mm512_moveldup_ps(pairs), bias_ = _mm512_movehdup_ps(pairs);
#else
    scale_ = _mm256_moveldup_ps(pairs), bias_ = _mm256_movehdup_ps(pairs);
#endif
#else
    const Floats pair = from_half(read<Shorts>(row));
    scale_ = splat(pair[0]), bias_ = splat(pair[1]);
#endif
    if constexpr (kByTable) table_ = fma(to_floats(lane_numbers() & kTop), scale_, bias_);
  }

  OPDECK_INLINE Floats at(const uint8_t* values, int v) const {
    const uint8_t* from = values + v * kVectorBytes;
    if constexpr (Bits == 32) {
      return read<Floats>(from);
    } else if constexpr (Bits == 16) {
      return from_half(read<Shorts>(from));
    } else if constexpr (Bits == 8) {
      return fma(to_floats((Ints)widen(read<Bytes>(from))), scale_, bias_);
    } else if constexpr (kByTable) {
      return look_up(codes_in_low_bits(from));
    } else {
      return fma(to_floats((Ints)codes_in_low_bits(from) & kTop), scale_, bias_);
    }
  }

  // Undoes the lane order of at(). Sums are taken first, so a bag pays for this once.
  static OPDECK_INLINE Floats in_order(Floats v) {
#if defined(__AVX512F__)
    if constexpr (Bits == 4) {
      const Ints lanes = lane_numbers();
      return _mm512_permutexvar_ps((__m512i)((lanes & 7) * 2 + (lanes >> 3)), v);
    }
#endif
    return v;
  }

 private:
  typedef uint32_t HalfWords __attribute__((vector_size(2 * kLanes)));
  static constexpr int kTop = Bits < 8 ? (1 << Bits) - 1 : 0;
  // Whether one register holds the value of every code, and one shuffle picks from it.
  static constexpr bool kByTable = Bits < 8 && kLanes >= 8 && kTop < kLanes;

  // Each lane has one code in its low bits, under other codes.
  static OPDECK_INLINE Uints codes_in_low_bits(const uint8_t* from) {
    const Uints lanes = (Uints)lane_numbers();
#if defined(__AVX512F__)
    if constexpr (Bits == 4) {  // even lanes take the first eight codes, odd lanes the rest
      return (Uints)_mm512_set1_epi64(word_at<int64_t>(from)) >> (lanes >> 1) * 4;
    }
#endif
#if defined(__AVX2__) || defined(__aarch64__)
    return (Uints{} + word_at<uint32_t>(from)) >> lanes * Bits;
#else  // SSE2 has no shift by lane, but multiplies 16-bit lanes
    typedef uint16_t Halves __attribute__((vector_size(16)));
    const Uints lifts = (Uints{} + (1 << 3 * Bits)) >> lanes * Bits;
    return (Uints)((Halves)(Uints{} + word_at<uint32_t>(from)) * (Halves)lifts) >> 3 * Bits;
#endif
  }

  OPDECK_INLINE Floats look_up([[maybe_unused]] Uints codes) const {
#if defined(__AVX512F__)
    if constexpr (Bits == 2) return _mm512_permutevar_ps(table_, (__m512i)codes);
    return _mm512_permutexvar_ps((__m512i)codes, table_);
#elif defined(__AVX2__)
    return _mm256_permutevar_ps(table_, (__m256i)codes);
#else
    __builtin_unreachable();
#endif
  }

  Floats scale_, bias_, table_;
};

}  // namespace opdeck::embedding
