// Products of int8 inputs and packed weights, on raw pointers. layout.py describes the packing.
#pragma once

#include <opdeck/floats.h>

#include <algorithm>
#include <limits>

#include "dot.h"

namespace opdeck::linear {

constexpr int kTile = 16, kBlock = 32, kLine = 4 * kTile;
constexpr int kVectorsInTile = kTile / kLanes;
// The largest product that fits the registers: so many input rows by so many tiles.
constexpr int kMaxRows = kLanes == 16 ? 6 : 4, kMaxTiles = kLanes == 16 ? 2 : 1;
constexpr int kMaxColumns = kMaxTiles * kTile;

struct Format {
  int64_t in_features, bits, group_size, groups, blocks;  // blocks in each group
  bool is_wide;

  int64_t header_bytes() const { return is_wide ? 2 * kLine : kLine; }
  int64_t group_bytes() const { return header_bytes() + blocks * kLine * bits; }
  int64_t tile_bytes() const { return groups * group_bytes(); }
  int64_t blocks_in_row() const { return groups * blocks; }
};

// 32 input values as int8.
struct InputBlock {
  int32_t quads[kBlock / 4];
  float step;
  union {
    int32_t start;  // for int8 weights: cancels kInt8Bias
    float total;    // for int4 weights: the values' sum, which their offset multiplies
  };
};

constexpr int kVectorsInBlock = kBlock / kLanes;

// Calls body(values, block) for each block of a row.
template <class T, class Body>
OPDECK_INLINE void for_each_block(const T* x, const Format format, InputBlock* block, Body body) {
  Floats values[kVectorsInBlock];
  if (format.group_size % kBlock == 0 && format.in_features % format.group_size == 0) {
    for (const T* end = x + format.in_features; x < end; x += kBlock) {
      OPDECK_EACH(v, kVectorsInBlock) values[v] = load(x + v * kLanes);
      body(values, *block++);
    }
    return;
  }
  for (int64_t start = 0; start < format.in_features; start += format.group_size) {
    const int64_t end = std::min(format.in_features, start + format.group_size);
    for (int64_t b = 0; b < format.blocks; ++b) {
      OPDECK_EACH(v, kVectorsInBlock) {
        const int64_t from = start + b * kBlock + v * kLanes, left = end - from;
        values[v] = left >= kLanes ? load(x + from)
                    : left > 0     ? load(x + from, int(left))
                                   : Floats{};
      }
      body(values, *block++);
    }
  }
}

// In two passes, whose shorter chains the processor can overlap.
template <class T>
void round_row(const T* x, const Format format, InputBlock* blocks) {
  using Limits = std::numeric_limits<float>;
  for_each_block(x, format, blocks, [](const Floats* values, InputBlock& block) OPDECK_LAMBDA {
    Ints largest{};
    OPDECK_EACH(v, kVectorsInBlock) largest = max(largest, (Ints)abs(values[v]));
    const float span = ((Floats)max_of_lanes(largest))[0];
    block.step = span < Limits::infinity() ? span / 127 : Limits::quiet_NaN();
  });
  for_each_block(x, format, blocks, [=](const Floats* values, InputBlock& block) OPDECK_LAMBDA {
    const Floats step = splat(block.step), divisor = step == 0 ? splat(Limits::infinity()) : step;
    Ints codes{};
    OPDECK_EACH(v, kVectorsInBlock) {
      const Ints own = round_to_ints(min(max(values[v] / divisor, splat(-127)), splat(127)));
      write(block.quads + v * kLanes / 4, low_bytes((Uints)own));
      codes += own;
    }
    if (format.bits == 8 && !kInt8Bias) return void(block.start = 0);
    const int32_t total = reduce(codes, [](Ints a, Ints b) { return a + b; })[0];
    if (format.bits == 8) return void(block.start = -kInt8Bias * total);
    block.total = total * block.step;
  });
}

// products[r][c] = input row r times weight row c, for kRows rows and kTiles tiles. A second tile
// starts `next_tile` bytes after the first.
template <int kBits, int kRows, int kTiles, bool kFirstPass>
__attribute__((noinline)) void multiply(const InputBlock* inputs, const uint8_t* weights,
                                        int64_t next_tile, const Format& format,
                                        float (*products)[kMaxColumns]) {
  constexpr int kVectors = kTiles * kVectorsInTile;
  const int64_t pitch = format.blocks_in_row(), groups = format.groups, blocks = format.blocks;
  // One tile is one stream through memory; two tiles each run ahead into the next pair.
  const int64_t ahead = kTiles == 1 ? 4096 : 2 * format.tile_bytes();
  const auto line = [&](const uint8_t* at, int v) OPDECK_LAMBDA {
    at += v / kVectorsInTile * next_tile + v % kVectorsInTile * 4 * kLanes;
    if (kFirstPass && v % kVectorsInTile == 0) prefetch(at, ahead);
    return read<Ints>(at);
  };

  const bool is_wide = kBits == 4 && format.is_wide;

  Floats totals[kRows][kVectors] = {};
  if constexpr (kBits == 8) {
    OPDECK_EACH(r, kRows) OPDECK_EACH(v, kVectors) store(products[r] + v * kLanes, Floats{});
  }
  for (int64_t group = 0; group < groups; ++group) {
    const uint8_t* header = weights;
    weights += is_wide ? 2 * kLine : kLine;
    for (int64_t b = 0; b < blocks; ++b, ++inputs, weights += kLine * kBits) {
      Ints sums[kRows][kVectors];
      OPDECK_EACH(r, kRows) OPDECK_EACH(v, kVectors) {
        sums[r][v] = Ints{} + (kBits == 8 && kInt8Bias ? inputs[r * pitch].start : 0);
      }
      OPDECK_EACH(quad, 8) {
        Ints w[kVectors];
        OPDECK_EACH(v, kVectors) {
          if constexpr (kBits == 8) {
            w[v] = prepare_int8(line(weights + quad * kLine, v));
          } else {
            w[v] = (line(weights + quad / 2 * kLine, v) >> quad % 2 * 4) & 0x0f0f0f0f;
          }
        }
        OPDECK_EACH(r, kRows) {
          const Ints x =
              Ints{} + inputs[r * pitch].quads[kBits == 8 ? quad : quad / 2 + quad % 2 * 4];
          OPDECK_EACH(v, kVectors) {
            sums[r][v] = kBits == 8 ? dot_int8(sums[r][v], w[v], x) : dot_int4(sums[r][v], w[v], x);
          }
        }
      }
      OPDECK_EACH(v, kVectors) {
        if constexpr (kBits == 8) {
          OPDECK_EACH(r, kRows) {
            totals[r][v] = fma(to_floats(sums[r][v]), splat(inputs[r * pitch].step), totals[r][v]);
          }
        } else {
          const Uints words = (Uints)line(header, v);
          const Floats scale = (Floats)(is_wide ? words : words << 16);
          const Floats offset =
              is_wide ? (Floats)line(header + kLine, v) : (Floats)(words & 0xffff0000u);
          OPDECK_EACH(r, kRows) {
            const InputBlock& block = inputs[r * pitch];
            const Floats product = to_floats(finish_int4(sums[r][v]));
            totals[r][v] =
                fma(product, scale * block.step, fma(offset, splat(block.total), totals[r][v]));
          }
        }
      }
    }
    if constexpr (kBits == 8) {
      asm("" : "+r"(products));  // or the compiler keeps them in registers, which it then spills
      OPDECK_EACH(v, kVectors) {
        const Floats scale = (Floats)line(header, v);
        OPDECK_EACH(r, kRows) {
          float* to = products[r] + v * kLanes;
          store(to, fma(totals[r][v], scale, load(to)));
          totals[r][v] = Floats{};
        }
      }
    }
  }
  if constexpr (kBits == 4) {
    OPDECK_EACH(r, kRows) OPDECK_EACH(v, kVectors) store(products[r] + v * kLanes, totals[r][v]);
  }
}

// Multiplies up to kMaxRows rows by one or kMaxTiles tiles. The first pass fetches the weights.
template <int kBits, int kRows = kMaxRows>
void multiply_some(const InputBlock* inputs, int rows, const uint8_t* weights, int tiles,
                   bool is_first, const Format& format, float (*products)[kMaxColumns]) {
  const int64_t next = tiles > 1 ? format.tile_bytes() : 0;
  if constexpr (kRows == 1) {
    for (int t = 0; t < tiles; ++t) {
      auto* columns = reinterpret_cast<float(*)[kMaxColumns]>(products[0] + t * kTile);
      multiply<kBits, 1, 1, true>(inputs, weights + t * next, 0, format, columns);
    }
  } else if (rows < kRows) {
    multiply_some<kBits, kRows - 1>(inputs, rows, weights, tiles, is_first, format, products);
  } else if (kRows == kMaxRows && !is_first) {
    multiply<kBits, kMaxRows, kMaxTiles, false>(inputs, weights, next, format, products);
  } else {
    multiply<kBits, kRows, kMaxTiles, true>(inputs, weights, next, format, products);
  }
}

// y[r][c] for `rows` input rows and `columns` (at most kMaxColumns) weight rows. `bias` may be
// null. `places`, unless null, has each input row's r.
template <class T>
void multiply_panel(const InputBlock* inputs, int64_t rows, const uint8_t* weights,
                    const float* bias, int columns, const Format& format, T* y, int64_t y_stride,
                    const int64_t* places = nullptr) {
  const auto row_of = [=](int64_t r) { return y + (places ? places[r] : r) * y_stride; };
  alignas(64) float products[kMaxRows][kMaxColumns];
  const auto some = format.bits == 8 ? multiply_some<8> : multiply_some<4>;
  const int tiles = divide_up(columns, kTile);
  for (int64_t first = 0; rows > 0;) {
    // The last rows go in two equal parts, since very few cannot keep the processor busy.
    const int done = rows <= kMaxRows ? rows : rows < 2 * kMaxRows ? divide_up(rows, 2) : kMaxRows;
    for (int r = 0; r < done; ++r) {
      for (int c = 0; c < columns; c += 64 / sizeof(T)) __builtin_prefetch(row_of(first + r) + c, 1);
    }
    some(inputs, done, weights, tiles, first == 0, format, products);
    for (int r = 0; r < done; ++r) {
      T* to = row_of(first + r);
      for_each_vector(columns, [&](int64_t c, auto count) OPDECK_LAMBDA {
        const Floats v = load(products[r] + c);
        store(to + c, bias ? v + load(bias + c, count) : v, count);
      });
    }
    inputs += done * format.blocks_in_row(), rows -= done, first += done;
  }
}

// The 32 values of one row's block. `header` is that row's first word of the block's group.
OPDECK_INLINE void dequantize_block(const uint8_t* header, int64_t block, const Format& format,
                                    Floats* values) {
  const bool int8 = format.bits == 8;
  const Uints words = Uints{} + read<uint32_t>(header);
  const Floats scale = (Floats)(int8 || format.is_wide ? words : words << 16);
  const Floats offset = int8             ? Floats{}
                        : format.is_wide ? splat(read<float>(header + kLine))
                                         : (Floats)(words & 0xffff0000u);
  const uint8_t* at = header + format.header_bytes() + block * kLine * format.bits;
  typedef uint32_t Quads __attribute__((vector_size(16)));
  const auto four = [](const uint8_t* from) OPDECK_LAMBDA {
    return Quads{read<uint32_t>(from), read<uint32_t>(from + kLine),
                 read<uint32_t>(from + 2 * kLine), read<uint32_t>(from + 3 * kLine)};
  };
  const Quads first = four(at);
  const Quads quads[2] = {int8 ? first : first & 0x0f0f0f0fu,
                          int8 ? four(at + 4 * kLine) : first >> 4 & 0x0f0f0f0fu};
  OPDECK_EACH(v, kVectorsInBlock) {
    const Bytes bytes = read<Bytes>(reinterpret_cast<const uint8_t*>(quads) + v * kLanes);
    values[v] = to_floats(((Ints)widen(bytes) ^ 128) - 128) * scale + offset;
  }
}

inline const uint8_t* header_of(const uint8_t* weights, int64_t row, int64_t group,
                                const Format& format) {
  return weights + row / kTile * format.tile_bytes() + group * format.group_bytes() +
         row % kTile * 4;
}

// Writes the part of a block that lies inside its group and its row.
template <class T>
OPDECK_INLINE void store_block(const Floats* values, int64_t group, int64_t block,
                               const Format& format, T* row) {
  const int64_t start = group * format.group_size;
  const int64_t end = std::min(format.in_features, start + format.group_size);
  const int64_t from = std::min(end, start + block * kBlock);
  for_each_vector(std::min<int64_t>(kBlock, end - from), [&](int64_t i, auto count) OPDECK_LAMBDA {
    store(row + from + i, values[i / kLanes], count);
  });
}

template <class T>
void dequantize_row(const uint8_t* weights, int64_t row, const Format format, T* y) {
  for (int64_t group = 0; group < format.groups; ++group) {
    for (int64_t block = 0; block < format.blocks; ++block) {
      Floats values[kVectorsInBlock];
      dequantize_block(header_of(weights, row, group, format), block, format, values);
      store_block(values, group, block, format, y);
    }
  }
}

}  // namespace opdeck::linear
