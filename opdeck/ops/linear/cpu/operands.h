// Turns a block's lines of codes into the operands of dot.h.
#pragma once

#include "dot.h"
#include "format.h"

namespace opdeck::linear {

enum class Source { kCodes, kTable, kUnpacked };

// What a product must know of a format when it is compiled. Everything else is data.
// A level takes kBits with its sign, and a block has kParts with a scale each. A level counts from
// the middle code, unless kFromZero: narrow sums hold a block of 4-bit codes as they are.
template <Source kSource, int kBits, int kParts_, bool kFromZero = false>
struct Operands {
  static constexpr int kParts = kParts_;
  static constexpr bool kIsNarrow = kHasNarrow && kBits < 8;
  static constexpr bool kHasBias = (kIsNarrow && !kFromZero) || kWideHasBias;
  static constexpr int kMiddle = kFromZero ? 0 : 1 << (kBits - 1);
  // An operand is its level shifted up by so many bits, so that all kinds have the same bias.
  static constexpr int kShift = kFromZero ? 0 : (kIsNarrow ? narrow_bits(kParts == 2) : 8) - kBits;
  // Whole blocks of int8 are most often in larger groups, whose scale is applied once.
  static constexpr bool kScalesLast = kSource == Source::kCodes && kBits == 8 && kParts == 1;
  static_assert(kShift >= 0);

  using Unpacked = Operands<Source::kUnpacked, kBits + kShift, kParts, kFromZero>;

  // The order in which a part's quads are taken. Two that share a line come together.
  static constexpr int quad_at(int part, int position) {
    if (kParts == 2) return 4 * part + position;
    const bool shares_lines = kSource == Source::kTable || (kSource == Source::kCodes && kBits < 8);
    return shares_lines ? position / 2 + position % 2 * 4 : position;
  }

  static constexpr uint8_t of_level(int level) {
    return level * (1 << kShift) + (kHasBias ? 1 << (kBits + kShift - 1) : 0);
  }

  // `lines` has been moved on to the vector's rows. `table` has each code's operand.
  static OPDECK_INLINE Ints read_quad(const uint8_t* lines, int quad, const uint8_t* table) {
    const auto field = [&](int line, int from, int bits, int to) OPDECK_LAMBDA {
      const Uints words = read<Uints>(lines + line * kLine);
      const Uints moved = from > to ? words >> (from - to) : words << (to - from);
      return (Ints)(moved & 0x01010101u * (((1u << bits) - 1) << to));
    };
    if constexpr (kSource == Source::kUnpacked) {
      return read<Ints>(lines + quad * kLine);
    } else if constexpr (kSource == Source::kTable) {
      return look_up(table, field(quad % 4, quad / 4 * 4, 4, 0));
    } else if constexpr (kBits == 8) {
      const Ints levels = read<Ints>(lines + quad * kLine);
      return kHasBias ? flip_top_bits(levels) : levels;
    } else {
      Ints codes = field(quad % 4, quad / 4 * 4, 4, kShift);
      if constexpr (constexpr int kHighBits = kBits - 4; kHighBits > 0) {
        codes |= field(4 + quad * kHighBits / 8, quad * kHighBits % 8, kHighBits, kShift + 4);
      }
      return kHasBias || kFromZero ? codes : flip_top_bits(codes);
    }
  }

  static OPDECK_INLINE Ints dot(Ints sums, Ints weights, Ints inputs) {
    if constexpr (kIsNarrow) return dot_narrow(sums, weights, inputs);
    return dot_wide(sums, weights, inputs);
  }

  static OPDECK_INLINE Floats finish(Ints sums) {
    if constexpr (kIsNarrow) return to_floats(finish_narrow(sums));
    return to_floats(sums);
  }
};

}  // namespace opdeck::linear
