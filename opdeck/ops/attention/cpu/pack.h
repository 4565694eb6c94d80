// Rounds one head of one token to 8 bits, as narrow.py defines it.
#pragma once

#include <algorithm>
#include <limits>

#include "tokens.h"

namespace opdeck::attention {

constexpr float kMinStep = 0x1p-100f;

// The next bf16 that is no smaller in magnitude, without the sign.
inline float rounded_up(float value) {
  const uint32_t bits = ((read<uint32_t>(&value) & 0x7fffffffu) + 0xffffu) & 0xffff0000u;
  return read<float>(&bits);
}

template <class T>
void pack_head(const T* x, int64_t size, uint8_t* row) {
  uint8_t* grid = row + size;
  for (int64_t first = 0; first < size; first += kGroup, grid += kGridBytes) {
    const int64_t count = std::min(kGroup, size - first);
    Floats least{}, greatest{}, non_finite{};
    for_each_vector(count, [&](int64_t i, auto lanes) OPDECK_LAMBDA {
      const Floats values = load(x + first + i, lanes);
      least = min(values, least), greatest = max(values, greatest);
      non_finite += values - values;  // NaN for an infinity too
    });
    const float depth = rounded_up(min_of_lanes(least)[0]);
    const float span = max_of_lanes(greatest)[0] + depth;
    uint32_t both = 0x80007fc0u;  // the step is NaN
    if (sum(non_finite) == 0 && span <= std::numeric_limits<float>::max()) {
      const float step = rounded_up(std::max(span * float(1.0 / 255), kMinStep));
      both = 0x80000000u | read<uint32_t>(&depth) | read<uint32_t>(&step) >> 16;
      for_each_vector(count, [&](int64_t i, auto lanes) OPDECK_LAMBDA {
        const Floats codes = min((load(x + first + i, lanes) + depth) / step, splat(255));
        write(row + first + i, low_bytes((Uints)round_to_ints(codes)), lanes);
      });
    } else {
      std::fill_n(row + first, count, 0);
    }
    write(grid, both);
  }
}

}  // namespace opdeck::attention
