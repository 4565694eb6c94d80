// Where a tile has its codes and scales, for layout.py's tiles and compact.py's alike.
#pragma once

#include <opdeck/floats.h>

#include <algorithm>

namespace opdeck::linear {

constexpr int kTile = 16, kBlock = 32, kLine = 4 * kTile, kUnitBlocks = 8;
constexpr int kVectorsInTile = kTile / kLanes, kVectorsInBlock = kBlock / kLanes;

// As schemes.py numbers them. kPairs is layout.py's word with a bf16 scale and a bf16 offset.
enum class Levels { kSigned, kOffsets, kZeroPoints, kIq4, kFp4 };
enum class Scales { kFloat32, kFloat16, kPowers, kMultiples, kPairs };

constexpr int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                   1,    13,   25,  38,  53,  69,  89,  113};
constexpr int8_t kFp4Levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

constexpr int bytes_of(Scales scales) {
  if (scales == Scales::kFloat32 || scales == Scales::kPairs) return 4;
  return scales == Scales::kFloat16 ? 2 : 1;
}

// Where a block's parts are, in bytes from the start of its tile.
struct Place {
  int64_t units, header, codes;
};

// Some of a row's columns.
struct Columns {
  int64_t first, count;
};

struct Format {
  int64_t in_features, blocks_in_row, blocks_in_group;
  int64_t
      restart_columns;  // a new block starts after so many columns, even if the last is not full
  int bits;
  Levels levels;
  Scales scales;
  bool has_halves;  // each block is two groups

  static Format of_tiles(int64_t in_features, int bits, int64_t group_size, bool is_wide) {
    const int64_t blocks = divide_up(group_size, kBlock);
    return {in_features,
            divide_up(in_features, group_size) * blocks,
            blocks,
            group_size,
            bits,
            bits == 8 ? Levels::kSigned : Levels::kOffsets,
            bits == 8 || is_wide ? Scales::kFloat32 : Scales::kPairs,
            false};
  }

  static Format of_compact(int64_t in_features, int bits, int64_t group_size, Levels levels,
                           Scales scales) {
    return {in_features,
            divide_up(in_features, kBlock),
            divide_up(group_size, kBlock),
            kBlock,
            bits,
            levels,
            scales,
            group_size == kBlock / 2};
  }

  bool has_offsets() const { return levels == Levels::kOffsets || levels == Levels::kZeroPoints; }
  const int8_t* table() const {
    return levels == Levels::kIq4 ? kIq4Levels : levels == Levels::kFp4 ? kFp4Levels : nullptr;
  }

  int64_t unit_bytes() const {
    return scales != Scales::kMultiples ? 0 : levels == Levels::kOffsets ? 4 * kTile : 2 * kTile;
  }
  int64_t scale_bytes() const { return kTile * (1 + has_halves) * bytes_of(scales); }
  int64_t header_bytes() const {
    if (levels == Levels::kZeroPoints) return scale_bytes() + kTile * (1 + has_halves);
    return scale_bytes() * (levels == Levels::kOffsets && scales != Scales::kPairs ? 2 : 1);
  }
  int64_t block_bytes() const { return kLine * bits; }
  int64_t group_bytes() const { return header_bytes() + blocks_in_group * block_bytes(); }
  int64_t tile_bytes() const {
    return divide_up(blocks_in_row, kUnitBlocks) * unit_bytes() +
           divide_up(blocks_in_row, blocks_in_group) * header_bytes() +
           blocks_in_row * block_bytes();
  }

  Place place_of(int64_t block) const {
    const int64_t group = block / blocks_in_group, within = block % blocks_in_group;
    const int64_t span = block / kUnitBlocks, groups_in_span = kUnitBlocks / blocks_in_group;
    const int64_t header = (span + 1) * unit_bytes() + group * group_bytes();
    return {span * (unit_bytes() + groups_in_span * group_bytes()), header,
            header + header_bytes() + within * block_bytes()};
  }

  // A block that only pads a group has none.
  Columns columns_of(int64_t block) const {
    int64_t first = block * kBlock, end = in_features;
    if (restart_columns % kBlock) {
      const int64_t start = block / blocks_in_group * restart_columns;
      first = start + block % blocks_in_group * kBlock,
      end = std::min(end, start + restart_columns);
    }
    first = std::min(first, end);
    return {first, std::min<int64_t>(kBlock, end - first)};
  }
};

// The scales and offsets of one group, for a vector of a tile's rows.
struct Grid {
  Floats scale, offset;
};

OPDECK_INLINE Ints widen_signed(Bytes v) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi32((__m128i)v);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)v));
#else
  return ((Ints)widen(v) ^ 128) - 128;
#endif
}

template <Scales kScales>
OPDECK_INLINE Floats read_numbers(const uint8_t* at, const uint8_t* units) {
  if constexpr (kScales == Scales::kFloat32) return read<Floats>(at);
  if constexpr (kScales == Scales::kFloat16) return from_half(read<Shorts>(at));
  if constexpr (kScales == Scales::kMultiples) {
    return to_floats(widen_signed(read<Bytes>(at))) * from_half(read<Shorts>(units));
  }
  const Uints bytes = widen(read<Bytes>(at));  // the two smallest powers are subnormal
  return (Floats)(bytes < 2u ? (bytes + 1u) << 21 : (bytes - 1u) << 23);
}

// `row` is the vector's first. `half` is 0, unless the format has halves. Levels that have no
// offset are all given as kSigned.
template <Scales kScales, Levels kLevels>
OPDECK_INLINE Grid read_grid(const uint8_t* units, const uint8_t* header, int64_t scale_bytes,
                             int half, int row) {
  const int number = half * kTile + row;
  const uint8_t* at = header + number * bytes_of(kScales);
  if constexpr (kScales == Scales::kPairs) {
    const Uints words = read<Uints>(at);
    return {(Floats)(words << 16), (Floats)(words & 0xffff0000u)};
  }
  const Floats scale = read_numbers<kScales>(at, units + 2 * row);
  if constexpr (kLevels == Levels::kOffsets) {
    return {scale, read_numbers<kScales>(at + scale_bytes, units + 2 * (kTile + row))};
  }
  if constexpr (kLevels == Levels::kZeroPoints) {
    return {scale, -to_floats((Ints)widen(read<Bytes>(header + scale_bytes + number))) * scale};
  }
  return {scale, Floats{}};
}

// Calls body.operator()<kScales, kLevels>() with the arguments that `read_grid` takes for a format.
template <class Body>
OPDECK_INLINE void with_grid_type(const Format& format, Body&& body) {
  const auto with_levels = [&]<Scales kScales>() OPDECK_LAMBDA {
    if (format.levels == Levels::kOffsets) {
      body.template operator()<kScales, Levels::kOffsets>();
    } else if (format.levels == Levels::kZeroPoints) {
      body.template operator()<kScales, Levels::kZeroPoints>();
    } else {
      body.template operator()<kScales, Levels::kSigned>();
    }
  };
  switch (format.scales) {
    case Scales::kFloat32:
      return with_levels.template operator()<Scales::kFloat32>();
    case Scales::kFloat16:
      return with_levels.template operator()<Scales::kFloat16>();
    case Scales::kPowers:
      return with_levels.template operator()<Scales::kPowers>();
    case Scales::kMultiples:
      return with_levels.template operator()<Scales::kMultiples>();
    case Scales::kPairs:
      return body.template operator()<Scales::kPairs, Levels::kOffsets>();
  }
}

}  // namespace opdeck::linear
