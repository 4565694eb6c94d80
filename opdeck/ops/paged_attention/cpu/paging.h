// A call's page table and each query's range of tokens, on raw pointers.
#pragma once

#include <opdeck/errors.h>

#include "../../attention/cpu/softmax.h"

namespace opdeck::attention {

// A matrix of int64, with any strides.
struct Indices {
  const int64_t* at;
  int64_t row_stride, column_stride;

  int64_t operator()(int64_t row, int64_t column) const {
    return at[row * row_stride + column * column_stride];
  }
};

// Which tokens each query attends to, and which pages hold them.
struct Paging {
  Indices table, starts, ends;
  int64_t batch, length, columns, pages, page_size;

  Range visible(int64_t b, int64_t t) const {
    const Range seen{std::max<int64_t>(starts(b, t), 0), ends(b, t)};
    return seen.begin < seen.end ? seen : Range{0, 0};
  }

  // Checks only the entries that some query needs. The others may hold anything.
  void check() const {
    for (int64_t b = 0; b < batch; ++b) {
      for (int64_t t = 0; t < length; ++t) {
        const int64_t last = visible(b, t).end - 1;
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
      const Range seen = visible(b, t);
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

}  // namespace opdeck::attention
