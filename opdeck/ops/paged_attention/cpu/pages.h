// Attention for some KV heads of one sequence, page by page.
//
// The hardware prefetcher reads some way past the end of a head's part of a page. So neighbouring
// heads are processed together on each page, and most of what it fetches is used.
#pragma once

#include "../../attention/cpu/core.h"
#include "paging.h"

namespace opdeck::attention {

constexpr int64_t kMaxHeads = 8;

// The keys or the values of all pages.
template <class Stored>
struct Pages {
  Tokens<Stored> first;
  int64_t page_stride, head_stride;

  const Stored* at(int64_t page, int64_t head, int64_t place) const {
    return first.at + page * page_stride + head * head_stride + place * first.stride;
  }
};

template <class Stored>
struct PagedHeads {
  const Paging& paging;
  Pages<Stored> keys, values;
  int64_t sequence, first, count;

  const Stored* start_of(const Pages<Stored>& pages, int64_t token) const {
    const int64_t page = paging.table(sequence, token / paging.page_size);
    return pages.at(page, first, token % paging.page_size);
  }

  // Calls body(head, segment, its first token). `after` is what will be read after the last one.
  template <class Body>
  void for_each_segment(const Pages<Stored>& pages, Range tokens, int64_t lead, const Stored* after,
                        Body body) const {
    Tokens<Stored> page = pages.first;
    page.at = start_of(pages, tokens.begin);
    int64_t column = tokens.begin / paging.page_size;
    for (int64_t t = tokens.begin, end; t < tokens.end; t = end) {
      end = std::min(++column * paging.page_size, tokens.end);
      const Stored* next_page =
          end < tokens.end ? pages.at(paging.table(sequence, column), first, 0) : after;
      for (int64_t head = 0; head < count; ++head) {
        const Stored* next = head + 1 < count ? page.at + pages.head_stride : next_page;
        body(head, Segment<Stored>{page, end - t, std::min(lead, end - t), next}, t);
        page.at = next;
      }
    }
  }
};

// Each head has `count` queries, which start `pitch` after the previous head's. All the heads'
// queries attend to the same tokens.
template <class T, class Stored>
void attend_page_by_page(const Query<T>* queries, int64_t count, int64_t pitch,
                         const PagedHeads<Stored>& heads, const Sizes& sizes, float* scratch) {
  PanelAttention<T> steps[kMaxHeads];
  bool sees_any = false;
  for (int64_t h = 0; h < heads.count; ++h) {
    float* rows = scratch + sizes.scratch(h * count);
    sees_any = steps[h].start(queries + h * pitch, count, sizes, scratch, rows);
  }
  if (!sees_any) return;
  // A run of tokens prefetches from one address, so the prefetch distance is whole runs.
  const int64_t run = count <= kRows ? kShortRun : kLongRun;
  const int64_t lead = divide_up(kPrefetchTokens<Stored>, run) * run;
  const Range tokens = steps[0].tokens;
  const Stored* first_values = heads.start_of(heads.values, tokens.begin);
  heads.for_each_segment(heads.keys, tokens, lead, first_values,
                         [&](int64_t h, const auto& keys, int64_t t) { steps[h].score(keys, t); });
  for (int64_t h = 0; h < heads.count; ++h) steps[h].softmax();
  heads.for_each_segment(
      heads.values, tokens, lead, first_values,
      [&](int64_t h, const auto& values, int64_t t) { steps[h].add_values(values, t); });
  for (int64_t h = 0; h < heads.count; ++h) steps[h].finish();
}

// Queries whose ranges do not touch are handled separately, so the tokens between them, which may
// be uninitialized, are never read. `scratch` has room for sizes.scratch(heads.count * count)
// values.
template <class T, class Stored>
void attend(const Query<T>* queries, int64_t count, const PagedHeads<Stored>& heads,
            const Sizes& sizes, float* scratch) {
  int64_t first = 0;
  Range joined{0, 0};
  for (int64_t r = 0; r < count; ++r) {
    const Range seen = queries[r].keys;
    if (seen.end == 0) continue;
    if (seen.begin <= joined.end && joined.begin <= seen.end) {
      joined = {std::min(joined.begin, seen.begin), std::max(joined.end, seen.end)};
      continue;
    }
    attend_page_by_page(queries + first, r - first, count, heads, sizes, scratch);
    first = r, joined = seen;
  }
  attend_page_by_page(queries + first, count - first, count, heads, sizes, scratch);
}

}  // namespace opdeck::attention
