// One parameter's tensors, checked and reduced to pointers.
#pragma once

#include <opdeck/binding.h>

#include <array>

#include "loop.h"

namespace opdeck::optimizers {

using Tensors = std::vector<Tensor>;

// A call's lists, by role. One that no tensor fills is null or empty.
struct Lists {
  std::array<const Tensors*, kRoles> tensors = {};
  std::array<const char*, kRoles> names = {"params", "grads", "", "", "", "compensations", "offsets"};
  bool is_coded = false;

  bool has(int role) const { return tensors[role] && !tensors[role]->empty(); }
  const Tensor& at(int role, size_t i) const { return (*tensors[role])[i]; }
};

template <class Rule>
struct Job : Work<Rule> {
  int64_t size, start;  // start: where it lies in the range of all the call's values
  float* steps;
  Dtype param, grad, state;
  bool needs_copies = false;  // of tensors whose layout or dtype the loop does not take
  void (*update)(const Work<Rule>&, int64_t, int64_t, double*);
};

inline int64_t bytes_of(Dtype dtype) {
  return dtype == Dtype::Float ? 4 : dtype == Dtype::Byte ? 1 : 2;
}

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

inline bool is_written(int role, const Scaling& scaling) {
  return role != kGrad || scaling.unscale_grads;
}

template <class Rule>
int16_t* checked_offsets(const Tensor& offsets, int64_t blocks, const std::string& name) {
  const int64_t shape[] = {blocks, std::size(Rule::kNames)};
  check_dtype(offsets, Dtype::Short, name.c_str());
  check_shape(offsets, Shape(shape, 2), name.c_str());
  OPDECK_CHECK(offsets.is_contiguous(), name, " must be contiguous");
  int16_t* values = mutable_data<int16_t>(offsets);
  OPDECK_CHECK(values || !blocks, name, " has no memory");
  return values;
}

template <class Rule>
Job<Rule> checked_job(const Lists& lists, size_t i, const Scaling& scaling) {
  const Tensor& param = lists.at(kParam, i);
  const Shape shape = param.sizes();
  Job<Rule> job;
  job.size = param.numel();
  job.scaling = scaling;
  bool all_contiguous = true;
  for (int role = 0; role < kRoles; ++role) {
    if (!lists.has(role)) continue;
    const Tensor& tensor = lists.at(role, i);
    const auto label = [&] { return lists.names[role] + ("[" + std::to_string(i) + "]"); };
    if (role == kOffsets) {
      job.at[role] = checked_offsets<Rule>(tensor, divide_up(job.size, kBlock), label());
      continue;
    }
    const Dtype dtype = tensor.scalar_type();
    const bool is_moment = role >= kMoment && role < kCompensation;
    if (!(is_moment && lists.is_coded) && (!tensor.is_cpu() || !is_float(dtype))) {
      check_floats(tensor, label().c_str());
    }
    if (role == kParam) job.param = dtype;
    if (role == kGrad) job.grad = dtype;
    if (role == kMoment) {
      job.state = lists.is_coded ? Dtype::Byte : dtype == Dtype::Float ? dtype : job.param;
    }
    if (role >= kMoment) {
      const Dtype expected = is_moment ? job.state : job.param;
      if (dtype != expected || !tensor.is_cpu()) check_dtype(tensor, expected, label().c_str());
    }
    if (role != kParam && !tensor.sizes().equals(shape)) {
      check_shape(tensor, shape, label().c_str());
    }
    const bool written = is_written(role, scaling);
    if (!tensor.is_contiguous()) {
      all_contiguous = false;
      OPDECK_CHECK(!written || !is_expanded(tensor), label(),
                   " is expanded, so it cannot be written in place");
    }
    job.at[role] = written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
    // Sharding libraries free a parameter's storage and keep its shape.
    OPDECK_CHECK(job.at[role] || !job.size, label(), " has no memory");
  }
  if (!all_contiguous) {  // packed state is contiguous, and blocks follow the logical order
    job.needs_copies = !lists.has(kMoment) || lists.is_coded || !is_dense(param);
    for (int role = 0; role < kOffsets; ++role) {
      job.needs_copies |= lists.has(role) && !lists.at(role, i).strides().equals(param.strides());
    }
  }
  if (job.grad != job.param && job.grad != Dtype::Float) {
    job.grad = Dtype::Float;
    job.needs_copies = true;
  }
  return job;
}

}  // namespace opdeck::optimizers
