// Attention for a panel of queries that share their keys, on raw pointers.
//
// Every sum runs in an order that depends on nothing but the query and the keys that it sees. So a
// token gets the same bits in a prompt, after a cache, in a batch and behind any padding.
#pragma once

#include "products.h"
#include "softmax.h"

namespace opdeck::attention {

constexpr int64_t kMostQueries = 24 * kRows;
// Values that are multiplied at a time. Few queries take fewer, to read them in memory's order.
constexpr int64_t kLongRun = 64, kShortRun = 16;

// `Head::stretch(first, end)` gives the tokens from `first` on, as far as they are evenly spaced.
template <class Head>
struct Memory {
  Head keys, values;
};

// Rows a power of two apart would all fall in a few of the cache's sets.
constexpr int64_t pitch_for(int64_t tokens) { return padded(tokens) + 16; }

struct Sizes {
  int64_t key, value, tokens;
  float scale, cap;  // a cap of zero is none

  int64_t scratch(int64_t queries) const {
    const int64_t tile = std::max(padded(key), kLongRun) * kTile;
    return queries * (padded(key) + pitch_for(tokens) + padded(value)) + tile;
  }
};

// The queries' keys, counted from the first that any of them sees.
struct Panel {
  Range seen[kMostQueries];
  int64_t count, tokens;

  // The blocks of rows that see any of these keys. A causal panel's first rows see fewer.
  Range rows_for(int64_t first, int64_t end) const {
    const auto is_blind = [&](int64_t r) { return seen[r].end <= first || seen[r].begin >= end; };
    int64_t low = 0, high = count;
    while (low < high && is_blind(low)) ++low;
    while (low < high && is_blind(high - 1)) --high;
    return {low / kRows * kRows, std::min(count, divide_up(high, kRows) * kRows)};
  }
};

// The stretch starts at the panel's token `start`. The scores past its end are left undefined.
template <class Stored>
void score(const Panel& panel, Matrix inputs, const Stretch<Stored>& keys, int64_t start,
           float* tile, Matrix scores) {
  for (int64_t done = 0; done < keys.count; done += kTile) {
    const int64_t t = start + done, taken = std::min<int64_t>(kTile, keys.count - done);
    const auto [first, end] = panel.rows_for(t, t + taken);
    transpose_to_tile(keys, done, taken, tile);
    const Tokens<float> columns{tile, kTile, divide_up(taken, kLanes) * kLanes};
    const Matrix asking = inputs.from(first, 0), into = scores.from(first, t);
    multiply<false, float>({asking, columns, into, keys.tokens.size, false}, end - first);
  }
}

template <class Stored>
void mix(const Panel& panel, Matrix weights, const Stretch<Stored>& stretch, int64_t start,
         float* tile, Matrix sums) {
  // Many queries repay a copy of values that need converting, or that share the cache's sets.
  const bool is_dense = std::is_same_v<Stored, float> && stretch.tokens.stride <= 128;
  const bool are_few = panel.count <= kRows;
  const int64_t run = are_few ? kShortRun : kLongRun;
  for (int64_t done = 0; done < stretch.count; done += run) {
    const int64_t t = start + done, depth = std::min(run, stretch.count - done);
    const auto [first, end] = t == 0 ? Range{0, panel.count} : panel.rows_for(t, t + depth);
    const Matrix part = weights.from(first, t), into = sums.from(first, 0);
    const Tokens<Stored> values = stretch.from(done);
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

// It reads all tokens from the first that a query sees to the last, which are at most sizes.tokens.
// `scratch` has room for sizes.scratch(count) values.
template <class T, class Head>
void attend(const Query<T>* queries, int64_t count, const Memory<Head>& memory,
            const Sizes& sizes, float* scratch) {
  for (; count > 0 && queries[count - 1].keys.begin >= queries[count - 1].keys.end; --count) {
    std::fill_n(queries[count - 1].output, sizes.value, T{});  // padding
  }
  if (count == 0) return;
  int64_t begin = std::numeric_limits<int64_t>::max(), end = 0;
  for (int64_t r = 0; r < count; ++r) {
    if (const Range keys = queries[r].keys; keys.begin < keys.end) {
      begin = std::min(begin, keys.begin), end = std::max(end, keys.end);
    }
  }
  Panel panel;
  panel.count = count, panel.tokens = end - begin;
  const Matrix inputs{scratch, padded(sizes.key)}, sums{inputs[count], padded(sizes.value)};
  const Matrix scores{sums[count], pitch_for(panel.tokens)};
  float* tile = scores[count];
  const float scale = sizes.scale;
  for (int64_t r = 0; r < count; ++r) {
    const int64_t first = std::clamp(queries[r].keys.begin, begin, end);
    panel.seen[r] = {first - begin, std::clamp(queries[r].keys.end, first, end) - begin};
    const T* query = queries[r].values;
    for_each_vector(sizes.key, [&](int64_t i, auto lanes) OPDECK_LAMBDA {
      store(inputs[r] + i, load(query + i, lanes) * scale);
    });
  }

  for (int64_t t = begin; t < end;) {
    const auto keys = memory.keys.stretch(t, end);
    score(panel, inputs, keys, t - begin, tile, scores);
    t += keys.count;
  }
  float totals[kMostQueries];
  for (int64_t r = 0; r < count; ++r) {
    const auto [first, last] = panel.seen[r];
    for (size_t at = 0; at < sizes.value * sizeof(T); at += 64) prefetch(queries[r].output, at);
    totals[r] = exponentiate(queries[r], sizes.cap, scores[r] + first);
    std::fill(scores[r], scores[r] + first, 0.0f);
    std::fill(scores[r] + last, scores[r] + panel.tokens, 0.0f);
  }
  for (int64_t t = begin; t < end;) {
    const auto values = memory.values.stretch(t, end);
    mix(panel, scores, values, t - begin, tile, sums);
    t += values.count;
  }

  for (int64_t r = 0; r < count; ++r) {
    const bool sees_nothing = totals[r] == 0;
    const float share = sees_nothing ? 0 : 1 / totals[r];
    T* output = queries[r].output;
    for_each_vector(sizes.value, [&](int64_t i, auto lanes) OPDECK_LAMBDA {
      store(output + i, sees_nothing ? Floats{} : load(sums[r] + i) * share, lanes);
    });
  }
}

}  // namespace opdeck::attention
