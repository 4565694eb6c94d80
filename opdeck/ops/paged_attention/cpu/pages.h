// Follows a table through pages, on raw pointers.
#pragma once

#include <opdeck/errors.h>

#include "../../attention/cpu/core.h"

namespace opdeck::attention {

// A matrix of int64, with any strides.
struct Indices {
  const int64_t* at;
  int64_t row_stride, column_stride;

  int64_t operator()(int64_t row, int64_t column) const {
    return at[row * row_stride + column * column_stride];
  }
};

// Which tokens each query sees, and where they lie.
struct Sight {
  Indices table, starts, ends;
  int64_t batch, length, columns, pages, page_size;

  Range of(int64_t b, int64_t t) const {
    const Range seen{std::max<int64_t>(starts(b, t), 0), ends(b, t)};
    return seen.begin < seen.end ? seen : Range{0, 0};
  }

  // Nothing is asked of the entries that no query needs.
  void check() const {
    for (int64_t b = 0; b < batch; ++b) {
      for (int64_t t = 0; t < length; ++t) {
        const int64_t last = of(b, t).end - 1;
        OPDECK_CHECK(last < 0 || last / page_size < columns, "index ", last,
                     " is out of range for ", columns * page_size, " tokens in a row of table");
      }
    }
    for (int64_t b = 0; b < batch; ++b) {
      const int64_t column = first_bad_column(b);
      OPDECK_CHECK(column == columns, "index ", table(b, column), " is out of range for ", pages,
                   " pages");
    }
  }

 private:
  int64_t first_bad_column(int64_t b) const {
    int64_t bad = columns;
    Range known{0, 0};  // the columns of the query before, which are mostly this one's too
    for (int64_t t = 0; t < length; ++t) {
      const Range seen = of(b, t);
      if (seen.end == 0) continue;
      const Range needed{seen.begin / page_size, (seen.end - 1) / page_size + 1};
      const bool starts_in_known = known.begin <= needed.begin && needed.begin < known.end;
      for (int64_t c = starts_in_known ? known.end : needed.begin; c < needed.end; ++c) {
        if (const int64_t page = table(b, c); page < 0 || page >= pages) bad = std::min(bad, c);
      }
      known = needed;
    }
    return bad;
  }
};

// One head of one sequence, as core.h's Memory takes it.
template <class Stored>
struct Paged {
  Tokens<Stored> in_first_page;
  int64_t page_stride, lead;
  const Sight& sight;
  int64_t sequence;

  Stretch<Stored> stretch(int64_t first, int64_t end) const {
    const int64_t column = first / sight.page_size, place = first % sight.page_size;
    const int64_t count = std::min(sight.page_size - place, end - first);
    // After the last page it fetches what it has just read, which costs nothing.
    const Tokens<Stored> page = page_at(column);
    const Stored* next = first + count < end ? page_at(column + 1).at : page.at;
    return {page.from(place), count, lead, next};
  }

 private:
  Tokens<Stored> page_at(int64_t column) const {
    Tokens<Stored> page = in_first_page;
    page.at += sight.table(sequence, column) * page_stride;
    return page;
  }
};

// A run of tokens fetches from one place, so the lead is whole runs, and reaches one page on.
template <class Stored>
int64_t lead_for(int64_t queries, int64_t page_size) {
  const int64_t run = queries <= kRows ? kShortRun : kLongRun;
  return std::min(divide_up(kLead<Stored>, run) * run, page_size);
}

// As `attend`, but it reads no token that lies between two queries' and that neither sees.
template <class T, class Head>
void attend_around_gaps(const Query<T>* queries, int64_t count, const Memory<Head>& memory,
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
    attend(queries + first, r - first, memory, sizes, scratch);
    first = r, joined = seen;
  }
  attend(queries + first, count - first, memory, sizes, scratch);
}

}  // namespace opdeck::attention
