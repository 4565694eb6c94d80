// Groups a table's lookups by row, with no sort, and steps each row once.
#pragma once

#include <bit>

#include "../../adagrad/cpu/rule.h"
#include "../../adam/cpu/rule.h"
#include "request.h"

namespace opdeck::training {

enum Rule { kSgd, kAdagrad, kRowwise, kAdam };

struct Step {
  int64_t rule, number;
  float lr, eps, decay;
  Adagrad adagrad;
  Adam adam;
};

// A row's uses are chained in the order of the indices, which fixes the order of its sum.
class alignas(128) Groups {
 public:
  struct Use {
    const float* grad;
    float factor;
    int32_t next;
  };
  struct Row {
    int64_t index;
    int32_t first, last;
  };

  explicit Groups(int64_t most)
      : uses(most), rows(most), slots_(std::bit_ceil<uint64_t>(4 * most + 2)) {}

  void start(int64_t most) {
    const uint64_t size = std::bit_ceil<uint64_t>(4 * most + 2);
    std::fill_n(slots_.get(), size, -1);
    mask_ = size - 1, shift_ = std::countl_zero(mask_), used_ = count = 0;
  }

  OPDECK_INLINE void add(int64_t index, const float* grad, float factor) {
    int32_t* const slots = slots_.get();
    uint64_t slot = index * 0x9e3779b97f4a7c15ull >> shift_;
    while (slots[slot] >= 0 && rows.get()[slots[slot]].index != index) slot = (slot + 1) & mask_;
    uses.get()[used_] = {grad, factor, -1};
    if (slots[slot] < 0) {
      rows.get()[slots[slot] = count++] = {index, used_, used_};
    } else {
      Row& row = rows.get()[slots[slot]];
      uses.get()[row.last].next = used_, row.last = used_;
    }
    ++used_;
  }

  Scratch<Use> uses;
  Scratch<Row> rows;
  int32_t count = 0;

 private:
  Scratch<int32_t> slots_;
  uint64_t mask_ = 0;
  int32_t shift_ = 0, used_ = 0;
};

template <class V>
OPDECK_INLINE V mixed(V bits) {
  bits = (bits ^ bits >> 16) * 0x7feb352du;
  bits = (bits ^ bits >> 15) * 0x846ca68bu;
  return bits ^ bits >> 16;
}

// Random bits are added below the last that is kept, and then cut off.
template <class T>
OPDECK_INLINE Floats rounded_at_random(Floats v, Uints& random) {
  if constexpr (std::is_same_v<T, float>) return v;
  random = random * 1664525u + 1013904223u;
  constexpr int kCut = std::is_same_v<T, Half> ? 13 : 16;
  Floats lift{};  // gives fp16's subnormals an exponent that has their spacing
  if constexpr (kCut == 13) {
    lift = (Floats)((Uints)(abs(v) < 0x1p-14f) & (((Uints)v & 0x80000000u) | 0x38800000u));
  }
  const Floats cut = (Floats)(((Uints)(v + lift) + (random >> (32 - kCut))) & ~0u << kCut) - lift;
  return v == v ? cut : v;
}

template <class T, Rule kRule>
void step_rows(const Table& table, uint32_t seed, const Groups& groups, const Step& given) {
  constexpr int kAhead = 8, kMoments = kRule == kAdam ? 2 : kRule == kAdagrad;
  const Step step = given;
  const int64_t width = table.width;
  const Groups::Use* const uses = groups.uses.get();
  const Groups::Row* const rows = groups.rows.get();
  T* const values = static_cast<T*>(table.values);
  alignas(64) float total[kMaxWidth];
  for (int32_t r = 0; r < groups.count; ++r) {
    const int64_t index = rows[r].index, soon = rows[std::min(r + kAhead, groups.count - 1)].index;
    prefetch_row(values + soon * width, width);
    if (kRule == kRowwise) prefetch(table.moments[0] + soon);
    for (int n = 0; n < kMoments; ++n) prefetch_row(table.moments[n] + soon * width, width);

    T* const row = values + index * width;
    const Groups::Use& first = uses[rows[r].first];
    const float* grad = first.grad;
    const bool decays = (kRule == kSgd || kRule == kRowwise) && step.decay != 0;
    if (first.next >= 0 || first.factor != 1 || decays) {
      in_stretches(width, [&](int64_t at, auto vectors, auto count) OPDECK_LAMBDA {
        Floats sums[vectors] = {};
        for (int32_t u = rows[r].first; u >= 0; u = uses[u].next) {
          const Floats factor = splat(uses[u].factor);
          OPDECK_EACH(n, vectors) sums[n] = fma(load(uses[u].grad + at + n * kLanes, count), factor, sums[n]);
        }
        OPDECK_EACH(n, vectors) {
          if (decays) sums[n] = fma(load(row + at + n * kLanes, count), splat(step.decay), sums[n]);
          store(total + at + n * kLanes, sums[n], count);
        }
      });
      grad = total;
    }
    float descent = -step.lr;
    if constexpr (kRule == kRowwise) {
      Floats squares{};
      in_stretches(width, [&](int64_t at, auto vectors, auto count) OPDECK_LAMBDA {
        Floats part{};
        OPDECK_EACH(n, vectors) {
          const Floats g = keep_first(load(grad + at + n * kLanes, count), count);
          part = fma(g, g, part);
        }
        squares += part;
      });
      descent /= std::sqrt(table.moments[0][index] += sum(squares) / width) + step.eps;
    }
    Uints random = mixed((Uints)lane_numbers() * 0x9e3779b9u + mixed(static_cast<uint32_t>(index) ^ seed));
    for_each_vector(width, [&](int64_t i, auto count) OPDECK_LAMBDA {
      const Floats g = load(grad + i, count);
      Floats p = load(row + i, count), moments[3] = {};
      for (int n = 0; n < kMoments; ++n) moments[n] = load(table.moments[n] + index * width + i, count);
      p = kRule == kAdam      ? step.adam.advance<true>(p, g, moments, false)
          : kRule == kAdagrad ? step.adagrad.advance<true>(p, g, moments, false)
                              : fma(g, splat(descent), p);
      for (int n = 0; n < kMoments; ++n) store(table.moments[n] + index * width + i, moments[n], count);
      store(row + i, rounded_at_random<T>(p, random), count);
    });
  }
}

}  // namespace opdeck::training
