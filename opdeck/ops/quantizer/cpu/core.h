// The quantizer's arithmetic, on raw pointers. It mirrors reference.py step for step.
#pragma once

#include <opdeck/pairs.h>

#include <algorithm>
#include <limits>

namespace opdeck::quantizer {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kLargestSpan = 0x1.fffffcp127f;
constexpr int64_t kAhead = 1024;  // how far prefetching runs ahead, in values

// Values that are packed or unpacked at a time, through a buffer of one byte each.
constexpr int64_t kBlock = 2048;
struct alignas(64) CodeBuffer {
  uint8_t codes[kBlock + 64];
};

// A group's numbers, the same in every lane.
struct Range {
  Floats least, greatest;
};
struct Grid {
  Floats step, offset;
};

struct Rounding {
  float low, high;
  bool stochastic;
  uint32_t seed[2];
};

// Compared as integers, magnitudes keep their order, and infinity and NaN come out on top.
// This pass leaves the memory idle, so it prefetches the output `y`, if given one.
template <class T>
OPDECK_INLINE Floats largest_magnitude(const T* x, int64_t n, const T* y) {
  Ints largest{}, other{};
  int64_t done = 0;
  for (Floats a, b; done + 2 * kLanes <= n; done += 2 * kLanes) {
    if (y) prefetch_vectors<2>(ahead_of(y + done, kAhead));
    load_two(x + done, a, b);
    largest = max(largest, (Ints)abs(a)), other = max(other, (Ints)abs(b));
  }
  for_each_vector(n - done, [&](int64_t i, auto count) OPDECK_LAMBDA {
    largest = max(largest, (Ints)abs(load(x + done + i, count)));
  });
  return (Floats)max_of_lanes(max(largest, other));
}

template <class T>
OPDECK_INLINE Range range_of(const T* x, int64_t n) {
  Floats least = splat(kInfinity), greatest = -least;
  Ints largest{};
  for_each_vector(n, [&](int64_t i, auto count) OPDECK_LAMBDA {
    const Floats v = load(x + i, count);
    least = min(least, keep_first(v, count, least));
    greatest = max(greatest, keep_first(v, count, greatest));
    largest = max(largest, (Ints)abs(v));
  });
  const auto finite = (Floats)max_of_lanes(largest) < kInfinity;
  return {finite ? min_of_lanes(least) : splat(kNaN),
          finite ? max_of_lanes(greatest) : splat(kNaN)};
}

template <class T>
OPDECK_INLINE Grid grid_of(const T* x, int64_t n, const Rounding& rounding, const T* y = nullptr) {
  Floats span, offset{};
  if (rounding.low < 0) {
    span = largest_magnitude(x, n, y);
  } else {
    const Range range = range_of(x, n);
    span = range.greatest - range.least, offset = range.least;
  }
  return {span < kInfinity ? min(span, splat(kLargestSpan)) / rounding.high : splat(kNaN), offset};
}

OPDECK_INLINE Uints mix(Uints state) {
  state = (state ^ state >> 16) * 0x7feb352du;
  state = (state ^ state >> 15) * 0x846ca68bu;
  return state ^ state >> 16;
}

// Calls emit(index, count, codes) for each vector of one group, or of a part of one. `position` is
// that of x[0] in the whole tensor. A NaN gives code zero if kZeroNaNs, and otherwise any code.
template <bool kZeroNaNs, class T, class Emit>
OPDECK_INLINE void round_group(const T* x, int64_t n, int64_t position, Grid grid,
                               const Rounding& rounding, Emit&& emit) {
  const Floats divisor = grid.step == 0 ? splat(kInfinity) : grid.step;
  const Floats low = splat(rounding.low), high = splat(rounding.high);
  const auto in_steps = [&](int64_t i, auto count) OPDECK_LAMBDA {
    prefetch(x + i, 2048);
    Floats v = (load(x + i, count) - grid.offset) / divisor;
    if constexpr (kZeroNaNs) v = v == v ? v : Floats{};
    return min(max(v, low), high);
  };
  if (!rounding.stochastic) {
    for_each_vector(n, [&](int64_t i, auto count) OPDECK_LAMBDA {
      emit(i, count, round_even(in_steps(i, count)));
    });
    return;
  }
  const Uints first = (Uints)lane_numbers() + (static_cast<uint32_t>(position) + rounding.seed[0]);
  const uint32_t key = rounding.seed[1];
  for_each_vector(n, [&](int64_t i, auto count) OPDECK_LAMBDA {
    const Floats v = in_steps(i, count), nearest = round_even(v);
    const Floats floor = nearest > v ? nearest - 1 : nearest;
    const Uints hash = mix(mix(first + static_cast<uint32_t>(i)) ^ key);
    emit(i, count, to_floats((Ints)(hash >> 8)) * 0x1p-24f < v - floor ? floor + 1 : floor);
  });
}

// Values [begin, end) of a row. `begin` starts both a group and a byte of codes.
struct Span {
  int64_t begin, end, group_size, first_group;

  // Calls body(group, start, count) for each group's share of [from, to).
  template <class Body>
  OPDECK_INLINE void for_each_group(int64_t from, int64_t to, Body&& body) const {
    int64_t group = from == begin ? first_group : from / group_size;
    for (int64_t start = from; start < to; ++group) {
      const int64_t stop = std::min(to, (group + 1) * group_size);
      body(group, start, stop - start);
      start = stop;
    }
  }
};

// x and y may be the same.
template <class T>
void fake_quantize_span(const T* x, T* y, const Span span, int64_t row_position,
                        const Rounding rounding) {
  // A batch's grids come first, so that their long dependency chains overlap one another.
  constexpr int64_t kBatch = 4;
  const int64_t size = span.group_size;
  const bool is_plain = rounding.low < 0 && !rounding.stochastic;
  for (int64_t from = span.begin; from < span.end; from += kBatch * size) {
    const int64_t to = std::min(span.end, from + kBatch * size);
    Grid grids[kBatch], *grid = grids;
    for (int64_t start = from; start < to; start += size) {
      const T* output = sizeof(T) == 4 ? y + start : nullptr;  // arithmetic bounds half types
      *grid++ = grid_of(x + start, std::min(size, to - start), rounding, output);
    }
    grid = grids;
    for (int64_t start = from; start < to; start += size) {
      // For AVX2, g++ copies a whole Grid in halves, and the load that follows then stalls.
      const Grid& own = *grid++;
      const Floats step = own.step;
      const int64_t n = std::min(size, to - start);
      // Around zero and with a step at full precision, no code can pass either end.
      if (is_plain && step[0] >= std::numeric_limits<float>::min()) {
        const auto round = [=](Floats v) { return round_even(v / step) * step; };
        transform(y + start, n, ahead_of(x + start, std::max(to - from, kAhead)), round, x + start);
        continue;
      }
      round_group<false>(x + start, n, row_position + start, own, rounding,
                         [&](int64_t i, auto count, Floats codes) OPDECK_LAMBDA {
                           store(y + start + i, codes * step + own.offset, count);
                         });
    }
  }
}

// Both work on words of four one-byte codes, and may touch one vector past the end of a buffer.
inline void pack_in_place(uint8_t* codes, int64_t n, int64_t bits) {
  for (int64_t i = 0; i < n; i += 4 * kLanes) {
    Uints words = read<Uints>(codes + i);
    if (bits == 4) {
      words &= 0x0f0f0f0fu;
      words = (words | words >> 4) & 0x00ff00ffu;
      write(codes + i / 2, low_shorts(words | words >> 8));
    } else {
      words &= 0x03030303u;
      words |= words >> 6;
      write(codes + i / 4, low_bytes(words | words >> 12));
    }
  }
}
inline void unpack(const uint8_t* packed, uint8_t* codes, int64_t n, int64_t bits) {
  for (int64_t i = 0; i < n; i += 4 * kLanes) {
    if (bits == 4) {
      Uints words = widen(read<Shorts>(packed + i / 2));
      words = (words | words << 8) & 0x00ff00ffu;
      write(codes + i, (words | words << 4) & 0x0f0f0f0fu);
    } else {
      Uints words = widen(read<Bytes>(packed + i / 4));
      words |= words << 12;
      write(codes + i, (words | words << 6) & 0x03030303u);
    }
  }
}

// The pointers are to the start of a row; `offset` may be null.
template <class T>
void encode_span(const T* x, const float* step, const float* offset, uint8_t* packed,
                 const Span span, int64_t row_position, int64_t bits, const Rounding rounding) {
  CodeBuffer buffer;
  for (int64_t from = span.begin; from < span.end; from += kBlock) {
    const int64_t n = std::min(kBlock, span.end - from);
    uint8_t* codes = bits == 8 ? packed + from : buffer.codes;
    span.for_each_group(from, from + n, [&](int64_t group, int64_t start, int64_t size) {
      const Grid grid{splat(step[group]), splat(offset ? offset[group] : 0)};
      uint8_t* to = codes + (start - from);
      round_group<true>(x + start, size, row_position + start, grid, rounding,
                        [&](int64_t i, auto count, Floats rounded) OPDECK_LAMBDA {
                          write(to + i, low_bytes((Uints)(rounded + kRounder)), count);
                        });
    });
    if (bits == 8) continue;
    std::memset(codes + n, 0, 64);
    pack_in_place(codes, n, bits);
    std::memcpy(packed + from * bits / 8, codes, divide_up(n * bits, 8));
  }
}

template <class T>
void dequantize_span(const uint8_t* packed, const float* step, const float* offset, T* y,
                     const Span span, int64_t bits, bool is_signed) {
  CodeBuffer padded, buffer;
  const int32_t sign = is_signed ? 1 << (bits - 1) : 0;
  for (int64_t from = span.begin; from < span.end; from += kBlock) {
    const int64_t n = std::min(kBlock, span.end - from);
    const uint8_t* codes = packed + from * bits / 8;
    if (bits < 8) {
      const int64_t bytes = divide_up(n * bits, 8);
      std::memcpy(padded.codes, codes, bytes);
      std::memset(padded.codes + bytes, 0, 64);
      unpack(padded.codes, buffer.codes, n, bits);
      codes = buffer.codes;
    }
    span.for_each_group(from, from + n, [&](int64_t group, int64_t start, int64_t size) {
      const Grid grid{splat(step[group]), splat(offset ? offset[group] : 0)};
      for_each_vector(size, [&](int64_t i, auto count) OPDECK_LAMBDA {
        const Ints fields = (Ints)widen(read<Bytes>(codes + (start - from) + i, count));
        store(y + start + i, to_floats((fields ^ sign) - sign) * grid.step + grid.offset, count);
      });
    });
  }
}

}  // namespace opdeck::quantizer
