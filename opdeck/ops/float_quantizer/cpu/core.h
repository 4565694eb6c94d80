// Small floats on raw pointers. reference.py states the format.
#pragma once

#include <opdeck/floats.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace opdeck::float_quantizer {

struct Format {
  int mantissa_bits, bits, lowest, highest, last_code;
  float largest;
  bool is_integer;

  Format(int exponent_bits, int mantissa_bits, float largest)
      : mantissa_bits(mantissa_bits),
        bits(1 + std::max(exponent_bits, 1) + mantissa_bits),
        lowest(exponent_bits ? 2 - (1 << (exponent_bits - 1)) : 0),
        highest(std::ilogb(largest)),
        last_code(((highest - lowest) << mantissa_bits) +
                  int(std::ldexp(largest, mantissa_bits - highest))),
        largest(largest),
        is_integer(!exponent_bits) {}
};

// Codes pass through a buffer, a byte or two each, on their way to or from their packed form.
constexpr int64_t kChunk = 2048;
template <int kBits>
using Field = std::conditional_t<(kBits > 8), uint16_t, uint8_t>;

inline float float_of(uint32_t bits) { return ((Floats)(Uints{} + bits))[0]; }

// Each lane's four bytes or two shorts, with the gaps between their codes closed or opened.
template <int kBits>
OPDECK_INLINE Uints close_gaps(Uints v) {
  if constexpr (kBits < 8) v = (v & 0x00ff00ffu) | (v & 0xff00ff00u) >> (8 - kBits);
  return (v & 0xffffu) | (v >> 16) << (kBits < 8 ? 2 * kBits : kBits);
}
template <int kBits>
OPDECK_INLINE Uints open_gaps(Uints v) {
  constexpr int kHalf = kBits < 8 ? 2 * kBits : kBits;
  constexpr uint32_t kHalfMask = (1u << kHalf) - 1, kMask = ((1u << kBits) - 1) * 0x10001u;
  v = (v & kHalfMask) | (v >> kHalf & kHalfMask) << 16;
  if constexpr (kBits < 8) v = (v & kMask) | (v >> kBits & kMask) << 8;
  return v;
}

// Packing and unpacking work inside `fields`, which needs one vector of padding at its end.
template <int kBits>
inline void pack(Field<kBits>* fields, int64_t n, uint8_t* to) {
  uint8_t* const buffer = reinterpret_cast<uint8_t*>(fields);
  const int64_t words = divide_up(n * sizeof *fields, 4);
  for (int64_t i = 0; i < words; i += kLanes) {
    const Uints v = close_gaps<kBits>(read<Uints>(buffer + 4 * i));
    if constexpr (kBits == 4) {
      write(buffer + 2 * i, low_shorts(v));
    } else {
      OPDECK_EACH(lane, kLanes) {
        const uint32_t word = v[lane];
        std::memcpy(buffer + 3 * (i + lane), &word, 4);
      }
    }
  }
  std::memcpy(to, buffer, n * kBits / 8);
}

template <int kBits>
inline void unpack(const uint8_t* from, int64_t n, Field<kBits>* fields) {
  alignas(64) uint8_t buffer[2 * kChunk + 128];
  std::memcpy(buffer, from, n * kBits / 8);
  std::memset(buffer + n * kBits / 8, 0, 64);
  for (int64_t i = 0; i < divide_up(n * sizeof *fields, 4); i += kLanes) {
    Uints v;
    if constexpr (kBits == 4) {
      v = widen(read<Shorts>(buffer + 2 * i));
    } else {
      OPDECK_EACH(lane, kLanes) {
        uint32_t word;
        std::memcpy(&word, buffer + 3 * (i + lane), 4);
        v[lane] = word;
      }
    }
    write(reinterpret_cast<uint8_t*>(fields) + 4 * i, open_gaps<kBits>(v));
  }
}

template <class T>
OPDECK_INLINE uint32_t largest_magnitude(const T* x, int64_t n) {
  Ints largest{};  // as integers, a NaN is larger than an infinity
  for_each_vector(n, [&](int64_t i, auto count) OPDECK_LAMBDA {
    prefetch(x + i, 4096);
    largest = max(largest, (Ints)abs(load(x + i, count)));
  });
  return max_of_lanes(largest)[0];
}

// Adding a power of two whose last place is the code's step rounds, and leaves the count of steps.
template <bool kStochastic>
OPDECK_INLINE Uints code_of(Floats value, Floats noise, const Format& f) {
  const Floats size = min(abs(value), splat(f.largest));
  const int least = (127 + f.lowest) << 23, shift = 23 - f.mantissa_bits;
  const Ints exponent = max((Ints)size & 0x7f800000, Ints{} + least);
  Ints steps;
  if constexpr (kStochastic) {
    const Floats exact = size * (Floats)(((254u + f.mantissa_bits) << 23) - (Uints)exponent);
    const Ints below = __builtin_convertvector(exact, Ints);
    steps = below - (noise < exact - to_floats(below));
  } else {
    const Ints rounder = exponent + (shift << 23);
    steps = (Ints)(size + (Floats)rounder) - rounder;
  }
  const Uints code = (Uints)min(((exponent - least) >> shift) + steps, Ints{} + f.last_code);
  if (f.is_integer) return (Ints)value < 0 ? -code : code;
  return code | (Uints)value >> 31 << (f.bits - 1);
}

// Values of one group. `factor` multiplies them if it is a power of two, and otherwise divides.
template <int kBits, bool kShared, bool kStochastic, class T>
OPDECK_INLINE void encode_run(const T* x, const float* noise, int64_t n, float factor,
                              bool is_non_finite, const Format& f, Field<kBits>* to) {
  if (is_non_finite) return void(std::memset(to, 0, n * sizeof *to));
  for_each_vector(n, [&](int64_t i, auto count) OPDECK_LAMBDA {
    const Floats value = kShared ? load(x + i, count) * factor : load(x + i, count) / factor;
    const Uints code =
        code_of<kStochastic>(value, kStochastic ? load(noise + i, count) : Floats{}, f);
    if constexpr (kBits > 8)
      write(to + i, low_shorts(code), count);
    else
      write(to + i, low_bytes(code), count);
  });
}

// Groups `begin` to `end`. With kShared the scales are bytes, and otherwise floats.
template <int kBits, bool kShared, bool kStochastic, class T>
void encode(const T* x, const float* noise, int64_t size, int64_t begin, int64_t end, Format f,
            uint8_t* codes, void* scales) {
  alignas(64) Field<kBits> fields[kChunk + 4 * kLanes] = {};
  int64_t first = begin * size, filled = 0;
  const auto flush = [&] {
    pack<kBits>(fields, filled, codes + first * kBits / 8);
    first += std::exchange(filled, 0);
  };
  for (int64_t group = begin; group < end; ++group) {
    const uint32_t largest = largest_magnitude(x + group * size, size);
    const bool is_non_finite = largest >= 0x7f800000u;
    float factor;
    if constexpr (kShared) {
      const int biased = std::max(int(largest >> 23) - f.highest, 0);
      static_cast<uint8_t*>(scales)[group] = is_non_finite ? 255 : biased;
      factor = biased < 254 ? float_of((254 - biased) << 23) : 0x1p-127f;
    } else {
      factor = std::max(float_of(largest) / f.largest, 0x1p-126f);
      static_cast<float*>(scales)[group] = is_non_finite ? NAN : factor;
    }
    for (int64_t at = group * size, stop = at + size, n; at < stop; at += n) {
      const float* const its_noise = kStochastic ? noise + at : nullptr;
      if constexpr (kBits == 8) {
        encode_run<8, kShared, kStochastic>(x + at, its_noise, n = size, factor, is_non_finite, f,
                                            codes + at);
      } else {
        n = std::min(stop - at, kChunk - filled);
        encode_run<kBits, kShared, kStochastic>(x + at, its_noise, n, factor, is_non_finite, f,
                                                fields + filled);
        if ((filled += n) == kChunk) flush();
      }
    }
  }
  if constexpr (kBits != 8) flush();
}

template <bool kHasSpecials>
OPDECK_INLINE Floats value_of(Uints code, const Format& f, float step) {
  if (f.is_integer) return to_floats((Ints)(code << 24) >> 24) * (1.0f / 64);
  const Ints size = (Ints)code & ((1 << (f.bits - 1)) - 1);
  const Ints normal = (size << (23 - f.mantissa_bits)) + ((126 + f.lowest) << 23);
  Ints bits = size < (1 << f.mantissa_bits) ? (Ints)(to_floats(size) * step) : normal;
  if constexpr (kHasSpecials) {
    const int infinity = (f.last_code + 1) & ((1 << f.mantissa_bits) - 1) ? -1 : f.last_code + 1;
    bits =
        size > f.last_code ? (size == infinity ? Ints{} + 0x7f800000 : Ints{} + 0x7fc00000) : bits;
  }
  return (Floats)((Uints)bits | code >> (f.bits - 1) << 31);
}

// Values `begin` to `end`, of which the first starts a group.
template <int kBits, bool kShared, bool kHasSpecials, class T>
void decode(const uint8_t* codes, const void* scales, int64_t size, int64_t begin, int64_t end,
            Format f, T* y) {
  alignas(64) Field<kBits> fields[kChunk + 4 * kLanes];
  const float step = std::ldexp(1.0f, f.lowest - f.mantissa_bits);
  int64_t group = begin / size, group_end = begin + size;
  for (int64_t start = begin; start < end; start += kChunk) {
    const int64_t stop = std::min(start + kChunk, end);
    const Field<kBits>* from = fields;
    if constexpr (kBits == 8)
      from = codes + start;
    else
      unpack<kBits>(codes + start * kBits / 8, stop - start, fields);
    for (int64_t at = start, n; at < stop; at += n) {
      if (at == group_end) ++group, group_end += size;
      n = std::min(stop, group_end) - at;
      float scale;
      if constexpr (kShared) {
        const uint32_t biased = static_cast<const uint8_t*>(scales)[group];
        scale = biased == 255 ? NAN : biased ? float_of(biased << 23) : 0x1p-127f;
      } else {
        scale = static_cast<const float*>(scales)[group];
      }
      for_each_vector(n, [&](int64_t i, auto count) OPDECK_LAMBDA {
        using Packed = std::conditional_t<(kBits > 8), Shorts, Bytes>;
        const Uints code = widen(read<Packed>(from + (at - start) + i, count));
        store(y + at + i, value_of<kHasSpecials>(code, f, step) * scale, count);
      });
    }
  }
}

}  // namespace opdeck::float_quantizer
