// Divides a call among threads. A graph does so at each replay, since the lengths change.
#pragma once

#include "../../attention/cpu/tensors.h"
#include "pages.h"

namespace opdeck::attention {

struct Sequence {
  int64_t number, scores;  // of one head
};

// Consecutive KV heads of one sequence.
struct HeadRange {
  int64_t sequence, first, count;
};

// A work queue of pieces, each a HeadRange, whose panels the threads take one at a time. Long
// sequences come first, and the last pieces are single heads, so that the threads finish together.
struct Schedule {
  int64_t widest = 0, scores = 0, panel, max_heads, pieces = 0;
  alignas(64) std::atomic<int64_t> taken{0};

  // Each of `heads` has `rows` queries. `order` has room for each sequence, `list` for each head.
  Schedule(const Paging& paging, int64_t heads, int64_t rows, int64_t threads, Sequence* order,
           HeadRange* list) {
    for (int64_t b = 0; b < paging.batch; ++b) order[b] = measure(paging, b);
    std::sort(order, order + paging.batch, [](auto a, auto b) { return a.scores > b.scores; });
    panel = panel_for(paging.batch * heads, rows, widest, threads);
    // With more queries the call is compute-bound, and several heads' scores would crowd the cache.
    max_heads = rows <= 2 * kRows ? std::min(heads, kMaxHeads) : 1;
    int64_t left = scores * heads;
    for (const Sequence* each = order; each < order + paging.batch; ++each) {
      for (int64_t first = 0, count; first < heads; first += count) {
        const int64_t share = left / (threads * std::max<int64_t>(each->scores, 1));
        count = std::clamp<int64_t>(share, 1, std::min(max_heads, heads - first));
        list[pieces++] = {each->number, first, count};
        left -= count * each->scores;
      }
    }
  }

  int64_t take() { return taken.fetch_add(1, std::memory_order_relaxed); }

 private:
  Sequence measure(const Paging& paging, int64_t b) {
    int64_t own = 0, first = std::numeric_limits<int64_t>::max(), end = 0;
    for (int64_t t = 0; t < paging.length; ++t) {
      const Range seen = paging.visible(b, t);
      if (seen.end == 0) continue;
      own += seen.end - seen.begin;
      first = std::min(first, seen.begin), end = std::max(end, seen.end);
    }
    widest = std::max(widest, end - first), scores += own;
    return {b, own};
  }
};
static_assert(2 * kRows * kMaxHeads <= kMaxQueries);

}  // namespace opdeck::attention
