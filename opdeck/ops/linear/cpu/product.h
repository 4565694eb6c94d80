// Products of rounded inputs and tiles, on raw pointers.
//
// The product goes through 512 columns (a run) at a time. It first converts their scales to floats,
// which is all that depends on the scheme, so only the codes' width is a template parameter. Many
// input rows then share codes that were unpacked once, and few rows unpack them in registers. The
// integer sums are exact either way, so a row's result does not depend on the other rows.
//
// There is no AMX kernel: such processors run the VNNI one.
#pragma once

#include <array>
#include <utility>

#include "inputs.h"
#include "operands.h"
#include "prefetcher.h"

namespace opdeck::linear {

// The largest product that fits the registers: so many input rows by so many tiles.
constexpr int kMaxRows = kLanes == 16 ? 6 : 4, kMaxTiles = kLanes == 16 ? 2 : 1;
constexpr int kMaxColumns = kMaxTiles * kTile;
constexpr int kPanelRows = 192;  // the most that one call takes
constexpr int kMinUnpackingRows = kHasNarrow ? 2 * kMaxRows + 1 : 4 * kMaxRows + 1;
constexpr int kPrefetchBytes = 4096;  // beyond a run's codes, since its scales are read first
// One tile at a time is one stream through memory, which suits rows too few to share much.
constexpr int tiles_for(int rows) { return rows <= 2 ? 1 : kMaxTiles; }

using Totals = float[kMaxColumns];

// A run of blocks of up to kMaxTiles tiles.
struct alignas(64) WeightRun {
  Totals scales[2 * kRun], offsets[2 * kRun];  // for each part, in the units of its operands
  uint8_t unpacked[kRun][kMaxTiles][8 * kLine];
  uint8_t table[16];
  const uint8_t* lines[kRun];  // of the first tile
  int64_t next_tile;
  int blocks;
  uint32_t group_ends;  // a bit for each block
  bool has_offsets;
};

template <class Kind, int kRows>
void add_products(const InputRun* inputs, const WeightRun& run, Prefetcher& shared,
                  Totals* products) {
  constexpr int kVectors = tiles_for(kRows) * kVectorsInTile, kParts = Kind::kParts;
  const int64_t next_tile = run.next_tile;
  const int blocks = run.blocks;
  Prefetcher prefetcher = shared;
  Floats totals[kRows][kVectors] = {};
  const auto take_products = [&]() OPDECK_LAMBDA {
    OPDECK_EACH(r, kRows)
      OPDECK_EACH(v, kVectors) totals[r][v] = load(products[r] + v * kLanes);
  };
  if constexpr (!Kind::kScalesLast) take_products();

  for (int64_t b = 0; b < blocks; ++b) {
    prefetcher.advance();
    const uint8_t* lines = run.lines[b];
    OPDECK_EACH(part, kParts) {
      asm("" : "+r"(lines));  // or the compiler keeps a part's lines for the next, and spills
      const int64_t at = b * kParts + part;
      Ints sums[kRows][kVectors];
      OPDECK_EACH(r, kRows) {
        const int32_t start = kParts == 2 ? inputs[r].half_starts[at] : inputs[r].block_starts[at];
        OPDECK_EACH(v, kVectors) sums[r][v] = Ints{} + (Kind::kHasBias ? start : 0);
      }
      OPDECK_EACH(position, 8 / kParts) {
        const int quad = Kind::quad_at(part, position);
        Ints w[kVectors];
        OPDECK_EACH(v, kVectors) {
          const int64_t own = v / kVectorsInTile * next_tile + v % kVectorsInTile * 4 * kLanes;
          w[v] = Kind::read_quad(lines + own, quad, run.table);
        }
        OPDECK_EACH(r, kRows) {
          const Ints x = Ints{} + inputs[r].quads[b][quad];
          OPDECK_EACH(v, kVectors) sums[r][v] = Kind::dot(sums[r][v], w[v], x);
        }
      }
      OPDECK_EACH(r, kRows)
        OPDECK_EACH(v, kVectors) {
          Floats factor = splat(inputs[r].steps[b]);
          if constexpr (!Kind::kScalesLast) factor *= load(run.scales[at] + v * kLanes);
          totals[r][v] = fma(Kind::finish(sums[r][v]), factor, totals[r][v]);
        }
    }
    if (Kind::kScalesLast && (run.group_ends >> b & 1)) {
      asm("" : "+r"(products));  // or the compiler keeps them in registers, which it then spills
      OPDECK_EACH(r, kRows)
        OPDECK_EACH(v, kVectors) {
          float* to = products[r] + v * kLanes;
          store(to, fma(totals[r][v], load(run.scales[b] + v * kLanes), load(to)));
          totals[r][v] = Floats{};
        }
    }
  }
  shared = prefetcher;

  if constexpr (Kind::kScalesLast) {
    if (!run.has_offsets) return;
    take_products();
  }
  for (int64_t at = 0; run.has_offsets && at < blocks * kParts; ++at) {
    OPDECK_EACH(r, kRows)
      OPDECK_EACH(v, kVectors) {
        const float total = kParts == 2 ? inputs[r].half_totals[at] : inputs[r].block_totals[at];
        totals[r][v] = fma(load(run.offsets[at] + v * kLanes), splat(total), totals[r][v]);
      }
  }
  OPDECK_EACH(r, kRows)
    OPDECK_EACH(v, kVectors) store(products[r] + v * kLanes, totals[r][v]);
}

template <class Kind>
void unpack(WeightRun& run, int tiles) {
  for (int b = 0; b < run.blocks; ++b) {
    for (int v = 0; v < tiles * kVectorsInTile; ++v) {
      const int tile = v / kVectorsInTile, first = v % kVectorsInTile * 4 * kLanes;
      const uint8_t* lines = run.lines[b] + tile * run.next_tile + first;
      Ints quads[8];
      OPDECK_EACH(quad, 8) quads[quad] = Kind::read_quad(lines, quad, run.table);
      OPDECK_EACH(quad, 8) write(run.unpacked[b][tile] + quad * kLine + first, quads[quad]);
    }
    run.lines[b] = run.unpacked[b][0];
  }
  run.next_tile = sizeof run.unpacked[0][0];
}

// The code for one kind of operands. Each array is by the number of rows, from one.
struct Kernels {
  using ByRows =
      std::array<void (*)(const InputRun*, const WeightRun&, Prefetcher&, Totals*), kMaxRows>;
  ByRows in_place{}, on_unpacked{};
  void (*unpack)(WeightRun&, int) = nullptr;
  uint8_t (*of_level)(int);
  int parts, shift, middle;
};

template <class Kind>
constexpr Kernels::ByRows kByRows = []<int... kRows>(std::integer_sequence<int, kRows...>) {
  return Kernels::ByRows{add_products<Kind, kRows + 1>...};
}(std::make_integer_sequence<int, kMaxRows>{});

// A rare kind is always unpacked, which keeps the build short.
template <class Kind, bool kIsRare = false>
constexpr Kernels kKernels = [] {
  Kernels kernels{.of_level = Kind::of_level,
                  .parts = Kind::kParts,
                  .shift = Kind::kShift,
                  .middle = Kind::kMiddle};
  if constexpr (!kIsRare) kernels.in_place = kByRows<Kind>;
  if constexpr (!Kind::kScalesLast) {
    kernels.on_unpacked = kByRows<typename Kind::Unpacked>;
    kernels.unpack = unpack<Kind>;
  }
  return kernels;
}();

inline const Kernels& kernels_for(const Format& format) {
  constexpr Source kCodes = Source::kCodes, kTable = Source::kTable;
  if (format.bits == 6) return kKernels<Operands<kCodes, 6, 2>>;  // too wide for a block's sums
  if (format.has_halves) {
    if (format.table()) return kKernels<Operands<kTable, 8, 2>, true>;
    if (format.bits == 4) return kKernels<Operands<kCodes, 4, 2>, true>;
    if (format.bits == 5) return kKernels<Operands<kCodes, 5, 2>, true>;
    return kKernels<Operands<kCodes, 8, 2>, true>;
  }
  if (format.levels == Levels::kIq4) return kKernels<Operands<kTable, 8, 1>>;
  if (format.levels == Levels::kFp4) return kKernels<Operands<kTable, kHasNarrow ? 5 : 8, 1>>;
  if (format.bits == 8) return kKernels<Operands<kCodes, 8, 1>>;
  if (format.bits == 5) return kKernels<Operands<kCodes, 5, 1>>;
  if (format.has_offsets()) return kKernels<Operands<kCodes, 4, 1, kHasNarrow>>;
  return kKernels<Operands<kCodes, 4, 1>>;
}

// A format with what each panel needs of it, worked out once for a call.
struct Plan {
  Format format;
  const Kernels* kernels;
  int64_t tile_bytes;

  explicit Plan(const Format& given)
      : format(given), kernels(&kernels_for(given)), tile_bytes(given.tile_bytes()) {}
};

// Goes through a tile's blocks in order, with none of the divisions of `place_of`.
struct Cursor {
  Prefetcher prefetcher;
  const uint8_t *next, *units = next, *header = next;
  int64_t left_in_group = 0;
};

// Fills `run` for the next `run.blocks` blocks, except its table and its unpacked codes.
template <int kTiles>
void read_run(Cursor& shared, const Plan& plan, WeightRun& run) {
  const Format format = plan.format;
  const int64_t unit_bytes = format.unit_bytes(), header_bytes = format.header_bytes();
  const int64_t scale_bytes = format.scale_bytes(), next_tile = run.next_tile;
  const int parts = plan.kernels->parts, blocks = run.blocks;
  const float unit = 1.0f / (1 << plan.kernels->shift), middle = plan.kernels->middle;
  Cursor cursor = shared;
  uint32_t group_ends = 1u << (blocks - 1);
  with_grid_type(format, [&]<Scales kScales, Levels kLevels>() OPDECK_LAMBDA {
    for (int b = 0; b < blocks; ++b) {
      cursor.prefetcher.advance();
      if (kScales == Scales::kMultiples && b % kUnitBlocks == 0) {
        cursor.units = cursor.next, cursor.next += unit_bytes;
      }
      if (cursor.left_in_group == 0) {
        cursor.header = cursor.next, cursor.next += header_bytes;
        cursor.left_in_group = format.blocks_in_group;
      }
      group_ends |= uint32_t{--cursor.left_in_group == 0} << b;
      run.lines[b] = cursor.next, cursor.next += format.block_bytes();
      for (int part = 0; part < parts; ++part) {
        OPDECK_EACH(v, kTiles * kVectorsInTile) {
          const int64_t tile = v / kVectorsInTile * next_tile;
          const Grid grid =
              read_grid<kScales, kLevels>(cursor.units + tile, cursor.header + tile, scale_bytes,
                                          part & format.has_halves, v % kVectorsInTile * kLanes);
          store(run.scales[b * parts + part] + v * kLanes, grid.scale * unit);
          if constexpr (kLevels != Levels::kSigned) {
            store(run.offsets[b * parts + part] + v * kLanes,
                  fma(grid.scale, splat(middle), grid.offset));
          }
        }
      }
    }
  });
  run.group_ends = group_ends, shared = cursor;
}

// Where a panel's results go. `bias` may be null. `places`, unless null, maps input to output rows.
template <class T>
struct Results {
  T* first;
  int64_t stride;
  const int64_t* places;
  const float* bias;
  int columns;

  T* row(int r) const { return first + (places ? places[r] : r) * stride; }

  Results some_columns(int from, int most) const {
    return {first + from, stride, places, bias ? bias + from : nullptr,
            std::min(most, columns - from)};
  }

  OPDECK_INLINE void prefetch_row(int r) const {
    for (int c = 0; c < columns; c += 64 / sizeof(T)) __builtin_prefetch(row(r) + c, 1);
  }

  OPDECK_INLINE void write(int r, const Totals& products) const {
    T* to = row(r);
    for_each_vector(columns, [&](int64_t c, auto count) OPDECK_LAMBDA {
      const Floats v = load(products + c);
      store(to + c, bias ? v + load(bias + c, count) : v, count);
    });
  }
};

// For as many tiles as `tiles_for` gives.
template <class T>
void multiply_tiles(const Inputs inputs, int rows, const uint8_t* weights, const Plan& plan,
                    const Results<T> results) {
  const Format& format = plan.format;
  const Kernels& kernels = *plan.kernels;
  const bool has_many_rows = rows >= kMinUnpackingRows;
  const bool unpacks = kernels.unpack && (has_many_rows || !kernels.in_place[0]);
  const Kernels::ByRows& by_rows = unpacks ? kernels.on_unpacked : kernels.in_place;
  const int tiles = tiles_for(rows), passes = 1 + divide_up(rows, kMaxRows);  // with read_run's

  // Two tiles are read side by side, so the next two are fetched meanwhile.
  const int64_t lead =
      tiles == 1 ? kRun * format.block_bytes() + kPrefetchBytes : 2 * plan.tile_bytes;
  const int32_t step = divide_up(tiles * plan.tile_bytes, format.blocks_in_row * passes);
  const Prefetcher prefetcher{reinterpret_cast<uintptr_t>(weights) + lead, step,
                              tiles == 1 && !has_many_rows && prefetches_into_l1()};
  Cursor cursor{prefetcher, weights};
  WeightRun run;
  run.has_offsets = format.has_offsets();
  if (const int8_t* levels = format.table()) {
    std::transform(levels, levels + 16, run.table, kernels.of_level);
  }

  alignas(64) Totals products[kPanelRows];
  for (int r = 0; r < rows; ++r) {
    OPDECK_EACH(v, kMaxColumns / kLanes) store(products[r] + v * kLanes, Floats{});
  }
  for (int64_t first = 0; first < format.blocks_in_row; first += kRun) {
    const bool is_last = first + kRun >= format.blocks_in_row;
    run.blocks = is_last ? format.blocks_in_row - first : kRun;
    run.next_tile = results.columns > kTile ? plan.tile_bytes : 0;
    (tiles == 1 ? read_run<1> : read_run<kMaxTiles>)(cursor, plan, run);
    if (unpacks) kernels.unpack(run, tiles);
    for (int row = 0, some; row < rows; row += some) {
      // The last rows go in two equal parts, since very few cannot keep the processor busy.
      const int left = rows - row;
      some = left <= kMaxRows ? left : left < 2 * kMaxRows ? (left + 1) / 2 : kMaxRows;
      // Each result's line comes from memory while its last products are made.
      for (int r = row; is_last && r < row + some; ++r) results.prefetch_row(r);
      by_rows[some - 1](inputs.run(first / kRun) + row, run, cursor.prefetcher, products + row);
      for (int r = row; is_last && r < row + some; ++r) results.write(r, products[r]);
    }
  }
}

// Up to kPanelRows input rows times up to kMaxColumns weight rows.
template <class T>
void multiply_panel(const Inputs inputs, int rows, const uint8_t* weights, const Plan& plan,
                    const Results<T> results) {
  const int at_once = tiles_for(rows) * kTile;
  for (int first = 0; rows && first < results.columns; first += at_once) {
    multiply_tiles(inputs, rows, weights + first / kTile * plan.tile_bytes, plan,
                   results.some_columns(first, at_once));
  }
}

}  // namespace opdeck::linear
