// One head's keys or values, as they lie in memory. They are read as fp32.
#pragma once

#include <opdeck/floats.h>

namespace opdeck::attention {

// So many tokens ahead, memory has the time to answer and the first-level cache has the room.
constexpr int64_t kTokensAhead = 24;

template <class Stored>
struct Tokens {
  const Stored* at;
  int64_t stride, size;

  Tokens from(int64_t token) const { return {at + token * stride, stride, size}; }

  // The first token's values from `i` on, which is a multiple of kLanes.
  template <class Count>
  OPDECK_INLINE Floats get(int64_t i, Count count) const {
    return load(at + i, count);
  }

  // Asks for the same values of a later token.
  OPDECK_INLINE void fetch_ahead(int64_t i) const {
    const uintptr_t later = reinterpret_cast<uintptr_t>(at + i) + kTokensAhead * stride * sizeof *at;
    __builtin_prefetch(reinterpret_cast<const void*>(later));
  }
};

}  // namespace opdeck::attention
