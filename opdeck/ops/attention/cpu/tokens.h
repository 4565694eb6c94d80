// One head's keys or values, as they lie in memory. They are read as fp32.
#pragma once

#include <opdeck/floats.h>

#include <algorithm>

namespace opdeck::attention {

// A row of uint8 has a head's codes, and then a step and an offset for each group. See narrow.py.
constexpr int64_t kGroup = 32, kGridBytes = 4;

constexpr int64_t row_bytes(int64_t size) { return size + kGridBytes * divide_up(size, kGroup); }
constexpr int64_t codes_in(int64_t bytes) {
  return std::max<int64_t>(bytes - kGridBytes * divide_up(bytes, kGroup + kGridBytes), 0);
}

OPDECK_INLINE Floats decode(Uints codes, Uints grids) {
  return fma(to_floats((Ints)codes), (Floats)(grids << 16), (Floats)(grids & 0xffff0000u));
}

template <class Stored>
struct Tokens {
  const Stored* at;
  int64_t stride, size;
  uintptr_t ahead = 0;  // the prefetch distance, in bytes

  Tokens from(int64_t token) const { return {at + token * stride, stride, size, ahead}; }

  uint32_t grid(size_t group) const { return read<uint32_t>(at + size + group * kGridBytes); }

  // A vector of the first token's, `within` a run of columns that starts at `column`. A run is a
  // power of two long and starts at a multiple of that, so the compiler sees which share a group.
  template <class Count>
  OPDECK_INLINE Floats get(size_t column, size_t within, Count count) const {
    if constexpr (std::is_same_v<Stored, uint8_t>) {
      const Uints codes = widen(read<Bytes>(at + column + within, count));
      return decode(codes, Uints{} + grid(column / kGroup + within / kGroup));
    } else {
      return load(at + column + within, count);
    }
  }

  OPDECK_INLINE void fetch_ahead(int64_t column) const {
    const uintptr_t here = reinterpret_cast<uintptr_t>(at + column);
    __builtin_prefetch(reinterpret_cast<const void*>(here + ahead));
  }
};

// The prefetch distance: enough tokens to hide memory's latency, and few enough to fit in L1.
template <class Stored>
constexpr int64_t kPrefetchTokens = sizeof(Stored) == 4 ? 24 : 48;

// Evenly spaced tokens: all of a head's, or those in one page. Those that follow start at `next`.
template <class Stored>
struct Segment {
  Tokens<Stored> tokens;
  int64_t count, lead;
  const Stored* next = nullptr;

  Tokens<Stored> from(int64_t token) const {
    Tokens<Stored> rest = tokens.from(token);
    const int64_t step = rest.stride * sizeof(Stored);
    rest.ahead = lead * step;
    if (next && token + lead >= count) {
      const uintptr_t here = reinterpret_cast<uintptr_t>(rest.at);
      rest.ahead = reinterpret_cast<uintptr_t>(next) + (token + lead - count) * step - here;
    }
    return rest;
  }
};

}  // namespace opdeck::attention
