// Products of int8 inputs and packed weights, on raw pointers. _layout.py describes the packing.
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

  int64_t group_bytes() const { return kLine + blocks * kLine * bits; }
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

template <class T>
OPDECK_INLINE void round_block(const T* x, int n, int64_t bits, InputBlock& block) {
  constexpr int kVectors = kBlock / kLanes;
  Floats values[kVectors];
  Ints largest{};
  OPDECK_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const int left = n - v * kLanes;
    values[v] = left >= kLanes ? load(x + v * kLanes)
                : left > 0     ? load(x + v * kLanes, left)
                               : Floats{};
    largest = max(largest, (Ints)abs(values[v]));
  }
  using Limits = std::numeric_limits<float>;
  const Floats span = (Floats)max_of_lanes(largest);
  const Floats step = span < Limits::infinity() ? span / 127 : splat(Limits::quiet_NaN());
  const Floats divisor = step == 0 ? splat(Limits::infinity()) : step;
  Floats total{};
  OPDECK_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Floats codes = round_even(min(max(values[v] / divisor, splat(-127)), splat(127)));
    write(block.quads + v * kLanes / 4, low_bytes((Uints)(codes + kRounder)));
    total += codes;
  }
  block.step = step[0];
  if (bits == 8) {
    block.start = kInt8Bias ? -kInt8Bias * static_cast<int32_t>(sum(total)) : 0;
  } else {
    block.total = sum(total) * step[0];
  }
}

template <class T>
void round_row(const T* x, const Format format, InputBlock* blocks) {
  for (int64_t start = 0; start < format.in_features; start += format.group_size) {
    const int64_t end = std::min(format.in_features, start + format.group_size);
    for (int64_t b = 0; b < format.blocks; ++b) {
      const int64_t from = std::min(end, start + b * kBlock);
      round_block(x + from, std::min<int64_t>(kBlock, end - from), format.bits, *blocks++);
    }
  }
}

// products[r][c] = input row r times weight row c, for kRows rows and kTiles tiles. A second tile
// starts `next_tile` bytes after the first.
template <int kBits, int kRows, int kTiles>
__attribute__((noinline)) void multiply(const InputBlock* inputs, const uint8_t* weights,
                                        int64_t next_tile, const Format& format,
                                        float (*products)[kMaxColumns]) {
  constexpr int kVectors = kTiles * kVectorsInTile;
  const int64_t pitch = format.blocks_in_row(), groups = format.groups, blocks = format.blocks;
  // One tile is one stream through memory; two tiles each run ahead into the next pair.
  const int64_t ahead = kTiles == 1 ? 4096 : 2 * format.tile_bytes();
  const auto line = [&](const uint8_t* at, int v) OPDECK_LAMBDA {
    at += v / kVectorsInTile * next_tile + v % kVectorsInTile * 4 * kLanes;
    if (v % kVectorsInTile == 0) prefetch(at, ahead);
    return read<Ints>(at);
  };

  Floats totals[kRows][kVectors] = {};
  if constexpr (kBits == 8) {
    OPDECK_EACH(r, kRows) OPDECK_EACH(v, kVectors) store(products[r] + v * kLanes, Floats{});
  }
  for (int64_t group = 0; group < groups; ++group) {
    const uint8_t* header = weights;
    weights += kLine;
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
          const Floats scale = (Floats)(words << 16), offset = (Floats)(words & 0xffff0000u);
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

// Multiplies as many of `rows` as one kernel takes by one or kMaxTiles tiles; returns how many.
template <int kBits>
int multiply_some(const InputBlock* inputs, int64_t rows, const uint8_t* weights, int tiles,
                  const Format& format, float (*products)[kMaxColumns]) {
  const int64_t next = tiles > 1 ? format.tile_bytes() : 0;
  const auto run = [&]<int kRows>() {
    multiply<kBits, kRows, kMaxTiles>(inputs, weights, next, format, products);
    return kRows;
  };
  if (rows >= kMaxRows) return run.template operator()<kMaxRows>();
  if (rows >= 3) return run.template operator()<3>();
  if (rows == 2) return run.template operator()<2>();
  for (int t = 0; t < tiles; ++t) {
    auto* columns = reinterpret_cast<float(*)[kMaxColumns]>(products[0] + t * kTile);
    multiply<kBits, 1, 1>(inputs, weights + t * next, 0, format, columns);
  }
  return 1;
}

// y[r][c] for `rows` input rows and `columns` (at most kMaxColumns) weight rows. `bias` may be
// null.
template <class T>
void multiply_panel(const InputBlock* inputs, int64_t rows, const uint8_t* weights,
                    const float* bias, int columns, const Format& format, T* y, int64_t y_stride) {
  alignas(64) float products[kMaxRows][kMaxColumns];
  const auto some = format.bits == 8 ? multiply_some<8> : multiply_some<4>;
  while (rows > 0) {
    const int done = some(inputs, rows, weights, divide_up(columns, kTile), format, products);
    for (int r = 0; r < done; ++r, y += y_stride) {
      for_each_vector(columns, [&](int64_t c, auto count) OPDECK_LAMBDA {
        const Floats v = load(products[r] + c);
        store(y + c, bias ? v + load(bias + c, count) : v, count);
      });
    }
    inputs += done * format.blocks_in_row(), rows -= done;
  }
}

template <class T>
void dequantize_row(const uint8_t* weights, int64_t row, const Format format, T* y) {
  const uint8_t* word = weights + row / kTile * format.tile_bytes() + row % kTile * 4;
  for (int64_t start = 0; start < format.in_features; start += format.group_size) {
    const int64_t end = std::min(format.in_features, start + format.group_size);
    const Uints header = Uints{} + read<uint32_t>(word);
    const bool int8 = format.bits == 8;
    const Floats scale = (Floats)(int8 ? header : header << 16);
    const Floats offset = int8 ? Floats{} : (Floats)(header & 0xffff0000u);
    word += kLine;
    for (int64_t b = 0; b < format.blocks; ++b, word += kLine * format.bits) {
      uint32_t quads[kBlock / 4];
      OPDECK_EACH(quad, 8) {
        quads[quad] = int8 ? read<uint32_t>(word + quad * kLine)
                           : read<uint32_t>(word + quad % 4 * kLine) >> quad / 4 * 4 & 0x0f0f0f0fu;
      }
      const int64_t from = std::min(end, start + b * kBlock);
      for_each_vector(std::min<int64_t>(kBlock, end - from),
                      [&](int64_t i, auto count) OPDECK_LAMBDA {
                        const Ints codes = ((Ints)widen(read<Bytes>(quads + i / 4)) ^ 128) - 128;
                        store(y + from + i, to_floats(codes) * scale + offset, count);
                      });
    }
  }
}

}  // namespace opdeck::linear
