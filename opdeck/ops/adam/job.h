// One parameter's tensors, checked and reduced to pointers.
#pragma once

#include <opdeck/binding.h>

#include <array>

#include "core.h"

namespace opdeck::adam {

using Tensors = std::vector<Tensor>;
using Lists = std::array<const Tensors*, kRoles>;  // a role that no tensor fills has an empty list
using Update = void (*)(const Pointers&, int64_t, int64_t, const Options&, Correction);

constexpr const char* kNames[kRoles] = {"params",      "grads",           "exp_avgs",
                                        "exp_avg_sqs", "max_exp_avg_sqs", "compensations"};

struct Job {
  Pointers at = {};
  int64_t size, start;  // start: where it lies in the range of all the call's values
  float* step;
  Dtype param, grad, state;
  bool needs_copies = false;  // of tensors whose layout or dtype the loop does not take
  Update update;
  Correction correction;
};

inline int64_t bytes_of(Dtype dtype) { return dtype == Dtype::Float ? 4 : 2; }

// Whether the tensor fills one block of memory, in any order of its dimensions.
inline bool is_dense(const Tensor& tensor) {
  const Shape sizes = tensor.sizes(), strides = tensor.strides();
  for (int64_t filled = 1, size = tensor.numel(); filled < size;) {
    size_t d = 0;
    while (d < sizes.size() && (sizes[d] == 1 || strides[d] != filled)) ++d;
    if (d == sizes.size()) return false;
    filled *= sizes[d];
  }
  return true;
}

inline bool is_expanded(const Tensor& tensor) {
  const Shape sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] > 1 && strides[d] == 0) return true;
  }
  return false;
}

inline float* one_float(const Tensor& tensor, const char* name, int64_t index = -1) {
  const auto label = [&] { return name + (index < 0 ? "" : "[" + std::to_string(index) + "]"); };
  if (!tensor.is_cpu() || tensor.scalar_type() != Dtype::Float) {
    check_dtype(tensor, Dtype::Float, label().c_str());
  }
  OPDECK_CHECK(tensor.numel() == 1, label(), " must hold one value, not ", tensor.numel());
  float* value = mutable_data<float>(tensor);
  OPDECK_CHECK(value, label(), " has no memory");
  return value;
}

inline bool is_written(int role, const Options& options) {
  return role != kGrad || options.unscale_grads;
}

inline Job checked_job(const Lists& lists, size_t i, const Options& options) {
  const Tensor& param = (*lists[kParam])[i];
  const Shape shape = param.sizes();
  Job job;
  job.size = param.numel();
  bool all_contiguous = true;
  for (int role = 0; role < kRoles; ++role) {
    if (lists[role]->empty()) continue;
    const Tensor& tensor = (*lists[role])[i];
    const auto label = [&] { return kNames[role] + ("[" + std::to_string(i) + "]"); };
    const Dtype dtype = tensor.scalar_type();
    if (!tensor.is_cpu() || !is_float(dtype)) check_floats(tensor, label().c_str());
    if (role == kParam) job.param = dtype;
    if (role == kGrad) job.grad = dtype;
    if (role == kFirst) job.state = dtype == Dtype::Float ? dtype : job.param;
    if (role >= kFirst) {
      const Dtype expected = role == kCompensation ? job.param : job.state;
      if (dtype != expected) check_dtype(tensor, expected, label().c_str());
    }
    if (role != kParam && !tensor.sizes().equals(shape)) {
      check_shape(tensor, shape, label().c_str());
    }
    const bool written = is_written(role, options);
    if (!tensor.is_contiguous()) {
      all_contiguous = false;
      OPDECK_CHECK(!written || !is_expanded(tensor), label(),
                   " is expanded, so it cannot be written in place");
    }
    job.at[role] = written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
    // Sharding libraries free a parameter's storage and keep its shape.
    OPDECK_CHECK(job.at[role] || !job.size, label(), " has no memory");
  }
  if (!all_contiguous) {
    job.needs_copies = lists[kFirst]->empty() || !is_dense(param);  // packed state is contiguous
    for (const Tensors* list : lists) {
      job.needs_copies |= !list->empty() && !(*list)[i].strides().equals(param.strides());
    }
  }
  if (job.grad != job.param && job.grad != Dtype::Float) {
    job.grad = Dtype::Float;
    job.needs_copies = true;
  }
  return job;
}

}  // namespace opdeck::adam
