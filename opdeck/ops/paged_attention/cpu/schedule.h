// How threads share one call. Each replay decides it anew, since the lengths change.
#pragma once

#include "../../attention/cpu/tensors.h"
#include "pages.h"

namespace opdeck::attention {

struct Sequence {
  int64_t number, scores;  // of one head
};

// Some heads of the keys, of one sequence.
struct Piece {
  int64_t sequence, first, count;
};

// Threads take the panels of one piece after another. Long sequences come first, and the last
// pieces are single heads, so that the threads end together.
struct Schedule {
  int64_t widest = 0, scores = 0, panel, most_heads, pieces = 0;
  alignas(64) std::atomic<int64_t> taken{0};

  // Each of `heads` has `rows` queries. `order` has room for each sequence, `list` for each head.
  Schedule(const Sight& sight, int64_t heads, int64_t rows, int64_t threads, Sequence* order,
           Piece* list) {
    for (int64_t b = 0; b < sight.batch; ++b) order[b] = measure(sight, b);
    std::sort(order, order + sight.batch, [](auto a, auto b) { return a.scores > b.scores; });
    panel = panel_for(sight.batch * heads, rows, widest, threads);
    // More queries are bound by their arithmetic, and their scores would crowd the cache.
    most_heads = rows <= 2 * kRows ? std::min(heads, kMostHeads) : 1;
    int64_t left = scores * heads;
    for (const Sequence* each = order; each < order + sight.batch; ++each) {
      for (int64_t first = 0, count; first < heads; first += count) {
        const int64_t share = left / (threads * std::max<int64_t>(each->scores, 1));
        count = std::clamp<int64_t>(share, 1, std::min(most_heads, heads - first));
        list[pieces++] = {each->number, first, count};
        left -= count * each->scores;
      }
    }
  }

  int64_t take() { return taken.fetch_add(1, std::memory_order_relaxed); }

 private:
  Sequence measure(const Sight& sight, int64_t b) {
    int64_t own = 0, first = std::numeric_limits<int64_t>::max(), end = 0;
    for (int64_t t = 0; t < sight.length; ++t) {
      const Range seen = sight.of(b, t);
      if (seen.end == 0) continue;
      own += seen.end - seen.begin;
      first = std::min(first, seen.begin), end = std::max(end, seen.end);
    }
    widest = std::max(widest, end - first), scores += own;
    return {b, own};
  }
};
static_assert(2 * kRows * kMostHeads <= kMostQueries);

}  // namespace opdeck::attention
