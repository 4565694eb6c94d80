// The 8-bit format of blocks.py.
#pragma once

#include <opdeck/floats.h>

#include <algorithm>

namespace opdeck::optimizers {

struct Code {
  uint8_t bits;
};

constexpr int kBlock = 256, kBaseBits = 11, kBaseShift = 20, kSpareCodes = 7;
constexpr int kFewestDropped = 18, kMostDropped = 23, kDroppedForNegligible = 21;
constexpr int32_t kNegligible[] = {63 << 23, 95 << 23}, kInfinityBits = 0x7f800000, kNanBits = 0x7fc00000;
constexpr int32_t kIdle = (127 - 16) << 22, kDroppedForIdle = 20;
constexpr uint32_t kByStep = 2654435769u, kByPlace = 3242174889u, kRun = 8;
constexpr float kLastStep = 1 << 24, kStepAfterLast = kLastStep - 65520;

template <bool kSigned>
constexpr int32_t kHighestCode = kSigned ? 127 : 255;

inline uint32_t first_dither(uint32_t step) {
  uint32_t start = step / kRun;
  for (const uint32_t mixer : {0x21f0aaadu, 0x735a2d97u}) start = (start ^ start >> 15) * mixer;
  return start + step % kRun * kByStep;
}

// What a block's codes stand for.
struct Window {
  int32_t base = 0, dropped = kBaseShift;
  uint32_t zero = 0;  // the code for zero, in a moment without a sign

  static OPDECK_INLINE Window of(uint16_t offset) {
    const int field = offset >> kBaseBits & 7;
    const int32_t base = (offset & ((1 << kBaseBits) - 1)) << kBaseShift;
    return field ? Window{base, field + kFewestDropped - 1, 0} : Window{base, kBaseShift, 256};
  }

  int16_t offset() const { return (dropped - kFewestDropped + 1) << kBaseBits | base >> kBaseShift; }
};

// The largest magnitude in each lane, and the least but zero.
struct Extent {
  static constexpr uint32_t kTurn = 0x7fffffff;  // adding it makes zero the largest int
  Ints largest{}, turned_least = Ints{} + int32_t{kTurn};

  OPDECK_INLINE void add(Floats v) {
    const Ints bits = (Ints)abs(v);
    largest = max(largest, bits);
    turned_least = min(turned_least, (Ints)((Uints)bits + kTurn));
  }
};

template <bool kSigned, class Count>
OPDECK_INLINE Floats decode(const Code* from, const Window& window, Count count) {
  const Uints code = widen(read<Bytes>(from, count)), size = kSigned ? code & 127u : code;
  const Uints bits = (size << window.dropped) + static_cast<uint32_t>(window.base);
  if constexpr (kSigned) return (Floats)(size == 0 ? Uints{} : bits | (code << 24 & 0x80000000u));
  return (Floats)(code == window.zero ? Uints{} : bits);
}

// The span of a block with a NaN or a wide range. It gives every NaN the usual bits.
template <bool kSigned>
__attribute__((noinline)) int32_t unusual_span(float* values, const float* divisor, int n, int32_t top) {
  constexpr int32_t kReach = kHighestCode<kSigned> - kSpareCodes;
  const auto magnitude = [](Floats v) OPDECK_LAMBDA { return min((Ints)abs(v), Ints{} + kNanBits); };
  Ints widest{};
  for_each_vector(n, [&](int64_t i, auto count) OPDECK_LAMBDA {
    const Floats v = load(values + i, count);
    const Ints bits = magnitude(v);
    Ints span = bits == 0 ? Ints{} : top - bits;
    if (divisor) {
      const Ints is_idle = bits - kIdle < magnitude(load(divisor + i, count)) >> 1;
      span = is_idle ? min(span, Ints{} + (kReach << kDroppedForIdle)) : span;
    }
    span = bits < kNegligible[kSigned] ? min(span, Ints{} + (kReach << kDroppedForNegligible)) : span;
    widest = max(widest, span);
    if (top == kNanBits) store(values + i, v == v ? v : (Floats)bits, count);
  });
  const int32_t span = max_of_lanes(widest)[0];
  return top == kNanBits ? std::min(span, kReach << (kMostDropped - 1)) : span;
}

// `divisor` may be null.
template <bool kSigned>
OPDECK_INLINE Window window_for(float* values, const float* divisor, int n, const Extent& extent) {
  constexpr int32_t kHighest = kHighestCode<kSigned>, kReach = kHighest - kSpareCodes;
  int32_t top = max_of_lanes(extent.largest)[0];
  int32_t span = top - static_cast<int32_t>(min_of_lanes(extent.turned_least)[0] - Extent::kTurn);
  if (top > kInfinityBits || span > kReach << (divisor ? kDroppedForIdle : kDroppedForNegligible)) {
    top = top > kInfinityBits ? kNanBits : top;
    span = unusual_span<kSigned>(values, divisor, n, top);
  }
  int32_t dropped = kFewestDropped;
  OPDECK_EACH(more, kMostDropped - kFewestDropped) dropped += span > kReach << (kFewestDropped + more);
  const int32_t unit = 1 << std::max(dropped, kBaseShift);
  return {(std::max(top - (kHighest << dropped), 0) + unit - 1) & -unit, dropped};
}

// Writes the n codes of a block.
template <bool kSigned>
OPDECK_INLINE void encode(const float* values, const Window& window, Code* to, int n, uint32_t first) {
  const int32_t dropped = window.dropped, lowest = window.base >> dropped;
  Uints dither = (Uints)lane_numbers() * kByPlace + first;
  const auto next = [&](int64_t i) OPDECK_LAMBDA {
    const Floats v = load(values + i);
    const Ints bits = (Ints)abs(v);
    const Ints code = (Ints)(((Uints)bits + (dither >> (32 - dropped))) >> dropped) - lowest;
    dither += kLanes * kByPlace;
    return (Uints)(kSigned ? max(code, Ints{}) | ((v < 0) & 128) : max(code, min(bits, Ints{} + 1)));
  };
  int64_t i = 0;
#if defined(__AVX2__) && !defined(__AVX512F__)
  for (; i + 32 <= n; i += 32) {  // to narrow four vectors costs as much as to narrow one
    const __m256i a = (__m256i)next(i), b = (__m256i)next(i + 8);
    const __m256i c = (__m256i)next(i + 16), d = (__m256i)next(i + 24);
    const __m256i bytes = _mm256_packus_epi16(_mm256_packus_epi32(a, b), _mm256_packus_epi32(c, d));
    write(to + i, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
#endif
  for_each_vector(n - i, [&](int64_t j, auto count) OPDECK_LAMBDA {
    write(to + i + j, low_bytes(next(i + j)), count);
  });
}

}  // namespace opdeck::optimizers
