// One thread's share of a lookup: it checks bags and indices, finds the rows and pools them.
//
// Work goes a window at a time. A window's indices become row addresses first, so the inner loop
// knows nothing of index types, remapping or bounds, and prefetches across bags and tables.
#pragma once

#include <memory>
#include <vector>

#include "pool.h"

namespace opdeck::embedding {

enum Pooling : int64_t { kSum, kMean, kNone };
constexpr int64_t kNoRemapping = -1, kPruned = -1, kBad = -2;

// A row of `layout`; layout.py describes the fields.
struct Feature {
  int64_t table, start, rows, width, bits, column, remap_start, limit;
};

// int32 or int64 values.
struct Integers {
  const void* data;
  bool wide;

  int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

struct Faults {
  int64_t indices = 0, bags = 0;
};

// A whole call, with its shapes and its layout already checked.
struct Lookup {
  const uint8_t* weights;
  const Feature* features;
  const int32_t* remapping;
  Integers indices, offsets;
  const float* per_sample_weights;
  int64_t feature_count, batch, index_count, width, max_width;
  Pooling pooling;
  char* output;
  int64_t output_size;  // of one value, in bytes
  void (*copy_out)(const float*, char*, int64_t);

  int64_t bag_count() const { return feature_count * batch; }

  bool is_bag(int64_t bag, int64_t start, int64_t end) const {
    return 0 <= start && start <= end && end <= index_count && (bag > 0 || start == 0) &&
           (bag + 1 < bag_count() || end == index_count);
  }
  bool is_bag(int64_t bag) const { return is_bag(bag, offsets[bag], offsets[bag + 1]); }

  // The row, kPruned or kBad.
  int64_t find_row(const Feature& feature, int64_t index) const {
    if (static_cast<uint64_t>(index) >= static_cast<uint64_t>(feature.limit)) return kBad;
    if (feature.remap_start == kNoRemapping) return index;
    const int64_t row = remapping[feature.remap_start + index];
    return row >= kPruned && row < feature.rows ? row : kBad;
  }
};

class Worker {
 public:
  Faults faults;

  explicit Worker(const Lookup& call)
      : call_(call), zeros_(call.max_width + kSlackBytes), staging_(call.max_width + kLanes) {}

  void pool_bags(int64_t first, int64_t last) {
    while (first < last) {
      const int64_t start = call_.offsets[first];
      const int64_t bags = take_bags(first, last, start);
      if (bags == 0) {
        ++faults.bags;
        const Feature& feature = call_.features[first / call_.batch];
        std::memset(pooled_output(feature, first++), 0, feature.width * call_.output_size);
        continue;
      }
      open_window(bounds_[bags]);
      for_each_feature(first, bags, [&](const Feature& feature, int64_t from, int64_t to) {
        find_rows(feature, start, bounds_[from], bounds_[to]);
      });
      prefetch_first_rows(call_.features[first / call_.batch]);
      for_each_feature(first, bags, [&](const Feature& feature, int64_t from, int64_t to) {
        pool_run(feature, from, to, pooled_output(feature, first + from));
      });
      first += bags;
    }
  }

  // Unpooled: every index at the positions [first, last), all of one feature, is a bag of one.
  void copy_rows(const Feature& feature, int64_t first, int64_t last) {
    for (; first < last; first += kWindowBags) {
      const int64_t count = std::min(last - first, kWindowBags);
      for (int64_t i = 0; i <= count; ++i) bounds_[i] = i;
      open_window(count);
      find_rows(feature, first, 0, count);
      prefetch_first_rows(feature);
      pool_run(feature, 0, count, call_.output + first * call_.width * call_.output_size);
    }
  }

 private:
  static constexpr int64_t kWindowRows = 2048, kWindowBags = 512, kLookaheadBytes = 6144;

  // Fills bounds_ with good bags from `first` on, and counts them. Each offset is read once.
  int64_t take_bags(int64_t first, int64_t last, int64_t start) {
    const Lookup call = call_;
    const int64_t most = std::min(last - first, kWindowBags);
    int64_t bags = 0, previous = start;
    bounds_[0] = 0;
    for (; bags < most; ++bags) {
      const int64_t end = call.offsets[first + bags + 1];
      if (!call.is_bag(first + bags, previous, end)) break;
      if (bags > 0 && end - start > kWindowRows) break;
      bounds_[bags + 1] = end - start;
      previous = end;
    }
    return bags;
  }

  // Calls body(feature, from, to) with each feature's bags, counted from the window's first.
  template <class Body>
  void for_each_feature(int64_t first, int64_t bags, const Body& body) const {
    for (int64_t f = first / call_.batch, from = 0; from < bags; ++f) {
      const int64_t to = std::min((f + 1) * call_.batch - first, bags);
      body(call_.features[f], from, to);
      from = to;
    }
  }

  char* pooled_output(const Feature& feature, int64_t bag) const {
    return call_.output + (bag % call_.batch * call_.width + feature.column) * call_.output_size;
  }

  const uint8_t* zero_row() const { return reinterpret_cast<const uint8_t*>(zeros_.data()); }

  void open_window(int64_t count) {
    if (count > capacity_) {  // past kWindowRows only for a single long bag
      capacity_ = std::max(count, std::min(call_.index_count, kWindowRows));
      rows_.reset(new const uint8_t*[capacity_ + kMaxLookahead]);
      weights_.assign(capacity_, 1.0f);
    }
    std::fill_n(rows_.get() + count, kMaxLookahead, zero_row());
  }

  // Fills the window's entries [from, to). Entry 0 stands for the position `start`.
  void find_rows(const Feature& feature, int64_t start, int64_t from, int64_t to) {
    if (call_.indices.wide) {
      find_rows(feature, static_cast<const int64_t*>(call_.indices.data) + start, from, to);
    } else {
      find_rows(feature, static_cast<const int32_t*>(call_.indices.data) + start, from, to);
    }
    if (!call_.per_sample_weights) return;
    // A skipped index adds nothing, even if its weight is not finite.
    const float* given = call_.per_sample_weights + start;
    for (int64_t i = from; i < to; ++i) weights_[i] = rows_[i] == zero_row() ? 0.0f : given[i];
  }

  template <class Index>
  void find_rows(const Feature feature, const Index* indices, int64_t from, int64_t to) {
    const uint8_t *table = call_.weights + feature.start, *none = zero_row();
    const uint8_t** rows = rows_.get();
    const int64_t pitch = row_bytes(feature.width, feature.bits);
    int64_t i = from, bad = 0;
    if (feature.remap_start == kNoRemapping) {
      for (; i < to; ++i) {
        const uint64_t index = static_cast<int64_t>(indices[i]);
        if (index >= static_cast<uint64_t>(feature.limit)) break;
        rows[i] = table + index * pitch;
      }
    }
    for (; i < to; ++i) {
      const int64_t row = call_.find_row(feature, indices[i]);
      bad += row == kBad;
      rows[i] = row < 0 ? none : table + row * pitch;
    }
    faults.indices += bad;
  }

  // Enough rows to keep the memory busy. Each pass over a wide row fetches only its own part.
  static int64_t lookahead(const Feature& feature) {
    const int64_t pass = std::min<int64_t>(feature.width, kMaxVectors * kLanes);
    return std::min(kLookaheadBytes / row_bytes(pass, feature.bits), kMaxLookahead);
  }

  void prefetch_first_rows(const Feature& feature) const {
    const int64_t bytes = std::min<int64_t>(row_bytes(feature.width, feature.bits), 512);
    for (int64_t i = 0, count = lookahead(feature); i < count; ++i) {
      for (int64_t at = 0; at < bytes; at += 64) prefetch(rows_[i], at);
      prefetch(rows_[i], bytes - 1);
    }
  }

  void pool_run(const Feature& feature, int64_t from, int64_t to, char* output) {
    const bool direct = call_.output_size == sizeof(float) && feature.width % kLanes == 0;
    pool_for(feature.width, feature.bits)(
        {rows_.get(), weights_.data(), bounds_ + from, to - from, feature.width,
         lookahead(feature), call_.pooling == kMean, output, call_.width * call_.output_size,
         direct ? nullptr : call_.copy_out, staging_.data()});
  }

  const Lookup call_;
  const std::vector<float> zeros_;  // in any format, a row of zeros: it stands in for skipped ones
  std::vector<float> staging_, weights_;
  std::unique_ptr<const uint8_t*[]> rows_;
  int64_t capacity_ = -1;
  int64_t bounds_[kWindowBags + 1];
};

}  // namespace opdeck::embedding
