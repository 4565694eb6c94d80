// Attention for a panel: a block of queries that share one KV head. It works on raw pointers.
//
// The order of every sum depends only on the query and the keys that it attends to. So a token's
// result is bitwise the same in prefill, in decoding, in any batch and with any padding.
#pragma once

#include "products.h"
#include "softmax.h"

namespace opdeck::attention {

constexpr int64_t kMaxQueries = 24 * kRows;
// How many tokens' values are multiplied at a time. Few queries take fewer, to read them in order.
constexpr int64_t kLongRun = 64, kShortRun = 16;

template <class Stored>
struct KvHead {
  Tokens<Stored> keys, values;
};

// Rows a power of two apart would all fall in a few of the cache's sets.
constexpr int64_t pitch_for(int64_t tokens) { return padded(tokens) + 16; }

struct Sizes {
  int64_t key, value, tokens;
  float scale, cap;  // a cap of zero is none

  int64_t tile() const { return std::max(padded(key), kLongRun) * kTile; }
  int64_t rows(int64_t queries) const {
    return queries * (padded(key) + pitch_for(tokens) + padded(value));
  }
  int64_t scratch(int64_t queries) const { return tile() + rows(queries); }
};

// Each query's range of keys, counted from the first key that any of them attends to.
struct Panel {
  Range seen[kMaxQueries];
  int64_t count, tokens;

  // The blocks of rows that see any of these keys. A causal panel's first rows see fewer.
  Range rows_for(int64_t first, int64_t end) const {
    const auto sees_none = [&](int64_t r) { return seen[r].end <= first || seen[r].begin >= end; };
    int64_t low = 0, high = count;
    while (low < high && sees_none(low)) ++low;
    while (low < high && sees_none(high - 1)) --high;
    return {low / kRows * kRows, std::min(count, divide_up(high, kRows) * kRows)};
  }
};

// The segment starts at the panel's token `start`. The scores past its end are left undefined.
template <class Stored>
void score(const Panel& panel, Matrix inputs, const Segment<Stored>& keys, int64_t start,
           float* tile, Matrix scores) {
  for (int64_t done = 0; done < keys.count; done += kTile) {
    const int64_t t = start + done, taken = std::min<int64_t>(kTile, keys.count - done);
    const auto [first, end] = panel.rows_for(t, t + taken);
    transpose_to_tile(keys, done, taken, tile);
    const Tokens<float> columns{tile, kTile, divide_up(taken, kLanes) * kLanes};
    const Matrix queries = inputs.from(first, 0), into = scores.from(first, t);
    multiply<false, float>({queries, columns, into, keys.tokens.size, false}, end - first);
  }
}

template <class Stored>
void add_values(const Panel& panel, Matrix weights, const Segment<Stored>& segment, int64_t start,
                float* tile, Matrix sums) {
  // With many queries it pays to copy values that need converting, or that share cache sets.
  const bool is_dense = std::is_same_v<Stored, float> && segment.tokens.stride <= 128;
  const bool are_few = panel.count <= kRows;
  const int64_t run = are_few ? kShortRun : kLongRun;
  for (int64_t done = 0; done < segment.count; done += run) {
    const int64_t t = start + done, depth = std::min(run, segment.count - done);
    const auto [first, end] = t == 0 ? Range{0, panel.count} : panel.rows_for(t, t + depth);
    const Matrix part = weights.from(first, t), into = sums.from(first, 0);
    const Tokens<Stored> values = segment.from(done);
    if (are_few || is_dense) {
      multiply<true, Stored>({part, values, into, depth, t > 0}, end - first);
      continue;
    }
    for (int64_t i = 0; i < values.size; i += kTile) {
      const Tokens<float> copy{tile, kTile, std::min<int64_t>(kTile, values.size - i)};
      copy_to_tile(values, depth, i, copy.size, tile);
      multiply<false, float>({part, copy, into.from(0, i), depth, t > 0}, end - first);
    }
  }
}

// Attention for one panel. Call the methods in their order here. `score` and `add_values` are
// called once for each segment, until they have covered `tokens`.
template <class T>
class PanelAttention {
 public:
  Range tokens;  // from the first that a query sees to the last, and at most sizes.tokens

  // `rows` has room for sizes.rows(count) values, and `tile` for sizes.tile(). If every key is
  // masked for every query, it fills the outputs with zeros and returns false.
  bool start(const Query<T>* queries, int64_t count, const Sizes& sizes, float* tile, float* rows) {
    for (; count > 0 && queries[count - 1].keys.begin >= queries[count - 1].keys.end; --count) {
      std::fill_n(queries[count - 1].output, sizes.value, T{});  // padding
    }
    if (count == 0) return false;
    int64_t begin = std::numeric_limits<int64_t>::max(), end = 0;
    for (int64_t r = 0; r < count; ++r) {
      if (const Range keys = queries[r].keys; keys.begin < keys.end) {
        begin = std::min(begin, keys.begin), end = std::max(end, keys.end);
      }
    }
    tokens = {begin, end}, queries_ = queries, sizes_ = sizes, tile_ = tile;
    panel_.count = count, panel_.tokens = end - begin;
    inputs_ = {rows, padded(sizes.key)}, sums_ = {inputs_[count], padded(sizes.value)};
    scores_ = {sums_[count], pitch_for(panel_.tokens)};
    const float scale = sizes.scale;
    for (int64_t r = 0; r < count; ++r) {
      const int64_t first = std::clamp(queries[r].keys.begin, begin, end);
      panel_.seen[r] = {first - begin, std::clamp(queries[r].keys.end, first, end) - begin};
      const T* query = queries[r].values;
      float* input = inputs_[r];
      for_each_vector(sizes.key, [&](int64_t i, auto lanes) OPDECK_LAMBDA {
        store(input + i, load(query + i, lanes) * scale);
      });
    }
    return true;
  }

  template <class Stored>
  void score(const Segment<Stored>& keys, int64_t first) {
    attention::score(panel_, inputs_, keys, first - tokens.begin, tile_, scores_);
  }

  void softmax() {
    for (int64_t r = 0; r < panel_.count; ++r) {
      const auto [first, last] = panel_.seen[r];
      const Query<T>& query = queries_[r];
      for (size_t at = 0; at < sizes_.value * sizeof(T); at += 64) prefetch(query.output, at);
      totals_[r] = exponentiate(query, sizes_.cap, scores_[r] + first);
      std::fill(scores_[r], scores_[r] + first, 0.0f);
      std::fill(scores_[r] + last, scores_[r] + panel_.tokens, 0.0f);
    }
  }

  template <class Stored>
  void add_values(const Segment<Stored>& values, int64_t first) {
    attention::add_values(panel_, scores_, values, first - tokens.begin, tile_, sums_);
  }

  void finish() const {
    for (int64_t r = 0; r < panel_.count; ++r) {
      const bool sees_nothing = totals_[r] == 0;
      const float share = sees_nothing ? 0 : 1 / totals_[r];
      const float* sums = sums_[r];
      T* output = queries_[r].output;
      for_each_vector(sizes_.value, [&](int64_t i, auto lanes) OPDECK_LAMBDA {
        store(output + i, sees_nothing ? Floats{} : load(sums + i) * share, lanes);
      });
    }
  }

 private:
  const Query<T>* queries_;
  Sizes sizes_;
  Matrix inputs_, scores_, sums_;
  float* tile_;
  Panel panel_;
  float totals_[kMaxQueries];
};

// `scratch` has room for sizes.scratch(count) values.
template <class T, class Stored>
void attend(const Query<T>* queries, int64_t count, const KvHead<Stored>& memory,
            const Sizes& sizes, float* scratch) {
  PanelAttention<T> steps;
  if (!steps.start(queries, count, sizes, scratch, scratch + sizes.tile())) return;
  const auto [begin, end] = steps.tokens;
  steps.score(Segment<Stored>{memory.keys.from(begin), end - begin, kPrefetchTokens<Stored>},
              begin);
  steps.softmax();
  steps.add_values(Segment<Stored>{memory.values.from(begin), end - begin, kPrefetchTokens<Stored>},
                   begin);
  steps.finish();
}

}  // namespace opdeck::attention
