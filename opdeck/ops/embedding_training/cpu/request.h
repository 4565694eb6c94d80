// A checked call, on raw pointers.
#pragma once

#include <opdeck/binding.h>
#include <opdeck/floats.h>

#include <atomic>

namespace opdeck::training {

using Tensors = std::vector<Tensor>;
enum Pooling { kSum, kMean, kNone };
constexpr int64_t kMaxWidth = 4096;

struct Integers {
  const void* at;
  bool is_wide;
  OPDECK_INLINE int64_t operator[](int64_t i) const {
    return is_wide ? static_cast<const int64_t*>(at)[i] : static_cast<const int32_t*>(at)[i];
  }
};

struct Table {
  void* values;
  int64_t rows, width;
  float* moments[2];
};

struct Request {
  std::vector<Table> tables;
  std::vector<int64_t> features, columns;
  OptionalTensor kept[3];
  Integers indices, offsets;
  const float* scales = nullptr;
  int64_t count, batch, pooling, width = 0;
  Dtype dtype;

  Request(const Tensors& given, std::vector<int64_t> numbers, const Tensor& index, const Tensor& offset,
          const OptionalTensor& weights, int64_t mode)
      : features(std::move(numbers)), pooling(mode) {
    OPDECK_CHECK(!given.empty() && !features.empty(), "there must be a table and a feature");
    OPDECK_CHECK(mode >= kSum && mode <= kNone, "pooling must be 0, 1 or 2");
    dtype = given[0].scalar_type();
    for (const Tensor& table : given) {
      check_floats(table, "a table");
      check_dtype(table, dtype, "a table");
      OPDECK_CHECK(table.dim() == 2 && table.is_contiguous() && table.size(0) > 0 &&
                       table.size(1) > 0 && table.size(1) <= kMaxWidth,
                   "a table must be contiguous, with a row and from 1 to ", kMaxWidth, " columns");
      tables.push_back({memory_of(table, "a table"), table.size(0), table.size(1), {}});
    }
    for (const int64_t number : features) {
      OPDECK_CHECK(number >= 0 && number < std::ssize(tables), "a feature has no table");
      const int64_t own = tables[number].width;
      OPDECK_CHECK(mode != kNone || !width || own == width, "without pooling, all tables need one width");
      columns.push_back(mode == kNone ? 0 : width);
      width = columns.back() + own;
    }
    indices = integers(index, kept[0], "indices"), offsets = integers(offset, kept[1], "offsets");
    count = index.numel(), batch = (offset.numel() - 1) / std::ssize(features);
    OPDECK_CHECK(offset.numel() && offset.numel() == bags() + 1,
                 "offsets must have features * batch + 1 entries, but has ", offset.numel(), " for ",
                 std::ssize(features), " features");
    OPDECK_CHECK(batch || !count, "there are indices, but offsets has no bag for them");
    OPDECK_CHECK(count < int64_t{1} << 31, "a call takes fewer than 2**31 indices");
    if (weights) {
      OPDECK_CHECK(weights->is_cpu(), "per_sample_weights must be on the CPU, like the other tensors");
      OPDECK_CHECK(weights->dim() == 1, "per_sample_weights must be 1-D, not ", weights->dim(), "-D");
      check_floats(*weights, "per_sample_weights");
      OPDECK_CHECK(mode != kNone, "per_sample_weights need sum or mean pooling");
      OPDECK_CHECK(weights->numel() == count, "per_sample_weights must have the shape of indices");
      scales = data<float>(kept[2] = contiguous(*weights, Dtype::Float));
    }
  }

  int64_t bags() const { return batch * std::ssize(features); }
  int64_t height() const { return pooling == kNone ? count : batch; }

  // It comes before any row is read or written.
  bool is_bad() const {
    bool bad = offsets[0] != 0 || offsets[bags()] != count;
    for (int64_t bag = 0; bag < bags(); ++bag) bad |= offsets[bag] > offsets[bag + 1];
    for (size_t f = 0; f < features.size() && !bad; ++f) {
      const auto check = [&]<class I>(const I* at) {
        uint64_t most = 0;
        for (int64_t i = offsets[f * batch], end = offsets[(f + 1) * batch]; i < end; ++i) {
          most = std::max(most, static_cast<uint64_t>(at[i]));
        }
        return most >= static_cast<uint64_t>(tables[features[f]].rows);
      };
      bad = indices.is_wide ? check(static_cast<const int64_t*>(indices.at))
                            : check(static_cast<const int32_t*>(indices.at));
    }
    return bad;
  }

  int64_t threads() const {
    const double mean = pooling == kNone ? width : width / std::ssize(features);
    return std::clamp<double>(std::max(count, bags()) * std::max(mean, 32.0) / 32768, 1, thread_count());
  }

  static void* memory_of(const Tensor& tensor, const char* name) {
    OPDECK_CHECK(tensor.is_cpu(), name, " must be on the CPU, like the other tensors");
    void* const at = const_cast<void*>(tensor.const_data_ptr());
    OPDECK_CHECK(at, name, " has no memory");
    return at;
  }

 private:
  static Integers integers(const Tensor& tensor, OptionalTensor& copy, const char* name) {
    OPDECK_CHECK(tensor.is_cpu(), name, " must be on the CPU, like the other tensors");
    OPDECK_CHECK(tensor.dim() == 1, name, " must be 1-D, not ", tensor.dim(), "-D");
    check_indices(tensor, name);
    copy = contiguous(tensor);
    return {copy->const_data_ptr(), copy->scalar_type() == Dtype::Long};
  }
};

// Calls body(worker, task) for each task, as the threads come free.
template <class Body>
void share_out(int64_t threads, int64_t tasks, const Body& body) {
  std::atomic<int64_t> next = 0;
  parallel_for(threads, 1, [&](int64_t worker, int64_t) {
    for (int64_t task; (task = next++) < tasks;) body(worker, task);
  });
}

template <class T>
OPDECK_INLINE void prefetch_row(const T* row, int64_t width) {
  const int64_t bytes = std::min<int64_t>(width * sizeof(T), 1024);
  for (int64_t at = 0; at < bytes; at += 64) prefetch(row, at);
}

// Calls body(first column, vectors, count), with as many vectors at a time as registers hold.
template <class Body>
OPDECK_INLINE void in_stretches(int64_t width, Body&& body) {
  int64_t at = 0;
  for (; at + 8 * kLanes <= width; at += 8 * kLanes) body(at, std::integral_constant<int, 8>{}, Whole{});
  for (; at + 2 * kLanes <= width; at += 2 * kLanes) body(at, std::integral_constant<int, 2>{}, Whole{});
  for_each_vector(width - at, [&](int64_t i, auto count) OPDECK_LAMBDA {
    body(at + i, std::integral_constant<int, 1>{}, count);
  });
}

}  // namespace opdeck::training
