// Runs a plan (plan.py) with a row in each lane, so that an item is one vector to store.
#include <opdeck/binding.h>
#include <opdeck/transpose.h>

#include "../../linear/cpu/checks.h"

namespace {

using namespace opdeck;
using linear::kTile, linear::kVectorsInTile;

constexpr int kMaxBlockBytes = 1024;
// So many vectors, of one block or of several, share each reading of the plan.
constexpr int kBatch = 4, kBlocksInBatch = kBatch / kVectorsInTile;
constexpr int kVectorBytes = sizeof(Uints), kCacheLine = 64;

struct Item {
  uint32_t bytes, moves, inverted, flag_mask;
};
struct Move {
  uint32_t word, rotation, mask;
};

struct Plan {
  std::vector<Item> items;
  std::vector<Move> moves;
  int64_t block_bytes, repacked_bytes = 0;  // the latter for a whole tile's block

  Plan(int64_t block_bytes, const std::vector<int64_t>& item_numbers,
       const std::vector<int64_t>& move_numbers)
      : block_bytes(block_bytes) {
    OPDECK_CHECK(
        !item_numbers.empty() && item_numbers.size() % 4 == 0 && move_numbers.size() % 3 == 0,
        "items must have four numbers for each, and moves three");
    const auto word = [](int64_t number) {
      OPDECK_CHECK(0 <= number && number <= UINT32_MAX,
                   "the numbers of items and moves must have 32 bits and no sign");
      return static_cast<uint32_t>(number);
    };
    for (auto at = item_numbers.begin(); at != item_numbers.end(); at += 4) {
      items.push_back({word(at[0]), word(at[1]), word(at[2]), word(at[3])});
    }
    for (auto at = move_numbers.begin(); at != move_numbers.end(); at += 3) {
      moves.push_back({word(at[0]), word(at[1]), word(at[2])});
    }
    uint64_t used = 0;
    for (const Item& item : items) {
      OPDECK_CHECK(item.bytes == 1 || item.bytes == 2 || item.bytes == 4,
                   "an item must have 1, 2 or 4 bytes");
      used += item.moves, repacked_bytes += kTile * item.bytes;
    }
    OPDECK_CHECK(used == moves.size(), "the items must use up the moves");
    for (const Move& move : moves) {
      OPDECK_CHECK(4 * int64_t{move.word} < block_bytes && move.rotation < 32,
                   "a move must take a word of the block, and rotate it by less than 32");
    }
  }
};

// words[w][v] has word w of the batch's vector v.
using Words = Uints[kMaxBlockBytes / 4][kBatch];

// `limit` is the end of the source. Up to there, a load may take in the blocks that follow.
OPDECK_INLINE void load_words(Words& words, int vector, const uint8_t* const* rows, int64_t start,
                              int64_t block_bytes, const uint8_t* limit) {
  for (int64_t at = 0; at < block_bytes; at += kVectorBytes) {
    Floats square[kLanes];
    OPDECK_EACH(lane, kLanes) {
      const uint8_t* from = rows[lane] + start + at;
      if (limit - from >= kVectorBytes) {
        square[lane] = read<Floats>(from);
      } else {
        uint8_t last[kVectorBytes] = {};
        std::memcpy(last, from, limit - from);
        square[lane] = read<Floats>(last);
      }
    }
    transpose(square);
    OPDECK_EACH(word, kLanes) words[at / 4 + word][vector] = (Uints)square[word];
  }
  if (block_bytes % 4) words[block_bytes / 4][vector] &= (1u << 8 * (block_bytes % 4)) - 1;
}

// Returns a vector with a nonzero lane if any block was flagged.
OPDECK_INLINE Ints store_items(const Plan& plan, const Words& words, const Ints* is_row,
                               uint8_t* const* blocks) {
  const Move* move = plan.moves.data();
  int64_t place = 0;
  Ints flags{};
  for (const Item item : plan.items) {
    Uints values[kBatch] = {};
    for (const Move* end = move + item.moves; move != end; ++move) {
      const Uints left = Uints{} + move->rotation, right = -left & 31u;
      OPDECK_EACH(v, kBatch) {
        const Uints word = words[move->word][v];
        values[v] |= (word << left | word >> right) & move->mask;
      }
    }
    OPDECK_EACH(v, kBatch) {
      const int part = v % kVectorsInTile;
      const Uints value = (values[v] ^ item.inverted) & (Uints)is_row[part];
      if (item.flag_mask) flags |= (value & item.flag_mask) == item.flag_mask;
      uint8_t* to = blocks[v / kVectorsInTile] + place + part * kLanes * item.bytes;
      if (item.bytes == 4) {
        write(to, value);
      } else if (item.bytes == 2) {
        write(to, low_shorts(value));
      } else {
        write(to, low_bytes(value));
      }
    }
    place += kTile * item.bytes;
  }
  return flags;
}

struct Source {
  const uint8_t* bytes;
  const int64_t* order;
  int64_t count, width, size;

  // The padding rows of the last tile repeat the last row.
  const uint8_t* row(int64_t number) const {
    return bytes + order[std::min(number, count - 1)] * width;
  }
};

bool repack_tile(const Plan& plan, const Source& source, int64_t tile, uint8_t* out) {
  const int64_t first_row = tile * kTile, blocks = source.width / plan.block_bytes;
  const uint8_t *rows[kTile], *next_rows[kTile];
  OPDECK_EACH(row, kTile) {
    rows[row] = source.row(first_row + row), next_rows[row] = source.row(first_row + kTile + row);
  }
  const int row_count = std::min<int64_t>(kTile, source.count - first_row);
  Ints is_row[kVectorsInTile], flags{};
  OPDECK_EACH(part, kVectorsInTile) is_row[part] = lane_numbers() + part * kLanes < row_count;

  Words words;
  int64_t fetched_row = 0, fetched = 0;
  for (int64_t first = 0; first < blocks; first += kBlocksInBatch) {
    uint8_t* places[kBlocksInBatch];
    for (int v = 0; v < kBatch; ++v) {
      const int64_t block = std::min(first + v / kVectorsInTile, blocks - 1);
      places[v / kVectorsInTile] = out + block * plan.repacked_bytes;
      load_words(words, v, rows + v % kVectorsInTile * kLanes, block * plan.block_bytes,
                 plan.block_bytes, source.bytes + source.size);
      // The processor does not follow 16 short rows at once, so the next tile is fetched in order.
      for (int64_t due = kLanes * plan.block_bytes; due > 0 && fetched_row < kTile;
           due -= kCacheLine) {
        __builtin_prefetch(next_rows[fetched_row] + fetched, 0, 2);
        if ((fetched += kCacheLine) >= source.width) fetched = 0, ++fetched_row;
      }
    }
    flags |= store_items(plan, words, is_row, places);
  }
  return min_of_lanes(flags)[0] != 0;
}

Tensor repack_blocks(Tensor out, Tensor source, Tensor rows, int64_t block_bytes,
                     std::vector<int64_t> items, std::vector<int64_t> moves) {
  check_dtype(out, Dtype::Byte, "out");
  check_dtype(source, Dtype::Byte, "source");
  check_dtype(rows, Dtype::Long, "rows");
  OPDECK_CHECK(source.dim() == 2 && rows.dim() == 1, "source must be a matrix, and rows a vector");
  const int64_t height = source.size(0), width = source.size(1), count = rows.size(0);
  OPDECK_CHECK(1 <= block_bytes && block_bytes <= kMaxBlockBytes && width % block_bytes == 0,
               "block_bytes must be from 1 to 1024, and divide a row of source");
  const Plan plan(block_bytes, items, moves);
  int64_t tile_bytes;
  OPDECK_CHECK(!__builtin_mul_overflow(width / block_bytes, plan.repacked_bytes, &tile_bytes),
               "a row of source is too long");
  const int64_t shape[] = {divide_up(count, kTile), tile_bytes};
  check_shape(out, Shape(shape, 2), "out");
  OPDECK_CHECK(out.is_contiguous(), "out must be contiguous");
  source = contiguous(source), rows = contiguous(rows);
  const Source from{data<uint8_t>(source), data<int64_t>(rows), count, width, source.numel()};
  linear::check_range(from.order, count, height);

  std::atomic<bool> is_flagged{false};
  uint8_t* tiles = mutable_data<uint8_t>(out);
  parallel_for(width ? shape[0] : 0, grain_for(tile_bytes), [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      if (repack_tile(plan, from, tile, tiles + tile * tile_bytes)) is_flagged = true;
    }
  });
  Tensor result = empty({}, Dtype::Bool);
  *mutable_data<bool>(result) = is_flagged;
  return result;
}

}  // namespace

OPDECK_KERNELS(m) { m.impl("repack_blocks", TORCH_BOX(&repack_blocks)); }
