// A weight's exact values, a block at a time.
#pragma once

#include "dot.h"
#include "format.h"

namespace opdeck::linear {

// For each row of a tile, and each half of a block.
struct BlockGrid {
  float scales[2][kTile], offsets[2][kTile];
};

inline BlockGrid grid_of(const uint8_t* tile, const Place& place, const Format& format) {
  BlockGrid grid;
  with_grid_type(format, [&]<Scales kScales, Levels kLevels>() OPDECK_LAMBDA {
    for (int half = 0; half < 2; ++half) {
      for (int row = 0; row < kTile; row += kLanes) {
        const Grid own =
            read_grid<kScales, kLevels>(tile + place.units, tile + place.header,
                                        format.scale_bytes(), format.has_halves ? half : 0, row);
        store(grid.scales[half] + row, own.scale), store(grid.offsets[half] + row, own.offset);
      }
    }
  });
  return grid;
}

// The 32 values of one of a tile's rows. `codes` are the block's.
OPDECK_INLINE void dequantize_block(const uint8_t* codes, const BlockGrid& grid, int row,
                                    const Format& format, Floats* values) {
  typedef uint32_t Quads __attribute__((vector_size(16)));
  const auto word = [&](int line)
                        OPDECK_LAMBDA { return read<uint32_t>(codes + line * kLine + 4 * row); };
  const auto four = [&](int line) OPDECK_LAMBDA {
    return Quads{word(line), word(line + 1), word(line + 2), word(line + 3)};
  };
  const Quads first = four(0);
  Quads halves[2] = {first & 0x0f0f0f0fu, first >> 4 & 0x0f0f0f0fu};
  OPDECK_EACH(half, 2) {
    if (format.bits == 8) {
      halves[half] = (half ? four(4) : first) ^ 0x80808080u;
    } else if (format.bits == 6) {
      halves[half] |= ((Quads{} + word(4 + half)) >> Quads{0, 2, 4, 6} & 0x03030303u) << 4;
    } else if (format.bits == 5) {
      const Quads high = Quads{} + (word(4) >> 4 * half);
      halves[half] |= (high >> Quads{0, 1, 2, 3} & 0x01010101u) << 4;
    }
  }
  const int8_t* table = format.table();
  const int zero = format.has_offsets() ? 0 : 1 << (format.bits - 1);
  OPDECK_EACH(v, kVectorsInBlock) {
    Ints levels = (Ints)widen(read<Bytes>(reinterpret_cast<const uint8_t*>(halves) + v * kLanes));
    levels = table ? (Ints)((Uints)look_up(table, levels) << 24) >> 24 : levels - zero;
    const int half = v * kLanes / (kBlock / 2);
    values[v] = to_floats(levels) * grid.scales[half][row] + grid.offsets[half][row];
  }
}

// Writes the part of a block that lies inside its group and its row.
template <class T>
OPDECK_INLINE void store_block(const Floats* values, const Columns columns, T* row) {
  for_each_vector(columns.count, [&](int64_t i, auto count) OPDECK_LAMBDA {
    store(row + columns.first + i, values[i / kLanes], count);
  });
}

template <class T>
void dequantize_row(const uint8_t* weights, int64_t row, const Format format, T* y) {
  const uint8_t* tile = weights + row / kTile * format.tile_bytes();
  for (int64_t block = 0; block < format.blocks_in_row; ++block) {
    const Place place = format.place_of(block);
    Floats values[kVectorsInBlock];
    dequantize_block(tile + place.codes, grid_of(tile, place, format), row % kTile, format, values);
    store_block(values, format.columns_of(block), y);
  }
}

}  // namespace opdeck::linear
