// The inner loop: sums of rows that are already found and checked.
#pragma once

#include <algorithm>

#include "decode.h"

namespace opdeck::embedding {

// How many rows past a run's last may be read from `rows`, to be prefetched.
constexpr int64_t kMaxLookahead = 64;
constexpr int kMaxVectors = 8;  // of sums held in registers

// Consecutive bags of one table. Bag b holds rows[bounds[b]] up to rows[bounds[b + 1]].
struct Run {
  const uint8_t* const* rows;
  const float* weights;
  const int64_t* bounds;
  int64_t bags, width, lookahead;
  bool mean;
  char* output;
  int64_t output_pitch;  // bytes from one bag's result to the next
  // Unless this is null, a result goes to `staging` (whole vectors), and this copies it out.
  void (*copy_out)(const float* from, char* to, int64_t width);
  float* staging;
};

template <int Bytes>
OPDECK_INLINE void prefetch_span(const uint8_t* row, int64_t start) {
  OPDECK_UNROLL
  for (int i = 0; i < Bytes - 1; i += 64) prefetch(row, start + i);
  prefetch(row, start + Bytes - 1);
}

// Sums each bag, Vectors columns of vectors at a time. Rows are added in their order, so the
// result does not depend on the threads or on the vectors' length.
template <int Bits, int Vectors>
void pool(const Run& given) {
  constexpr int kHeader = header_bytes(Bits), kVectorBytes = Row<Bits>::kVectorBytes;
  const Run run = given;  // stores cannot alias a local
  const int64_t last_pass = divide_up(run.width, kLanes) - Vectors;
  for (int64_t bag = 0; bag < run.bags; ++bag) {
    const int64_t begin = run.bounds[bag], end = run.bounds[bag + 1];
    char* output = run.output + bag * run.output_pitch;
    float* to = run.copy_out ? run.staging : reinterpret_cast<float*>(output);
    const Floats factor = splat(run.mean && end > begin ? 1.0f / (end - begin) : 1.0f);
    // The last pass steps back to end with the row, and may repeat a few columns.
    for (int64_t first = 0;; first = std::min(first + Vectors, last_pass)) {
      const int64_t skip = first * kVectorBytes;
      Floats sums[Vectors];
      OPDECK_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[v] = Floats{};
      for (int64_t i = begin; i < end; ++i) {
        prefetch_span<kHeader + Vectors * kVectorBytes>(run.rows[i + run.lookahead], skip);
        const Row<Bits> row(run.rows[i]);
        const uint8_t* values = run.rows[i] + kHeader + skip;
        const Floats weight = splat(run.weights[i]);
        OPDECK_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[v] = fma(row.at(values, v), weight, sums[v]);
      }
      OPDECK_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        store(to + (first + v) * kLanes, Row<Bits>::in_order(sums[v]) * factor);
      }
      if (first == last_pass) break;
    }
    if (run.copy_out) run.copy_out(to, output, run.width);
  }
}

using Pool = void (*)(const Run&);

template <int Bits, int Vectors = kMaxVectors>
Pool pool_of(int64_t vectors) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return pool_of<Bits, Vectors - 1>(vectors);
  }
  return pool<Bits, Vectors>;
}

inline Pool pool_for(int64_t width, int64_t bits) {
  const int64_t all = divide_up(width, kLanes);
  const int64_t vectors = divide_up(all, divide_up(all, kMaxVectors));  // in even passes
  switch (bits) {
    case 2: return pool_of<2>(vectors);
    case 4: return pool_of<4>(vectors);
    case 8: return pool_of<8>(vectors);
    case 16: return pool_of<16>(vectors);
    default: return pool_of<32>(vectors);
  }
}

template <class T>
void copy_out(const float* from, char* to, int64_t width) {
  convert(from, reinterpret_cast<T*>(to), width);
}

}  // namespace opdeck::embedding
