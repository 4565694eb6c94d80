// Checks every tensor, then shares all their values out among the threads as one range.
#include <opdeck/binding.h>

#include <array>

#include "core.h"

namespace opdeck::adam {
namespace {

using Tensors = std::vector<Tensor>;
using Lists = std::array<const Tensors*, kRoles>;
using Update = void (*)(const Pointers&, int64_t, int64_t, const Options&, Correction);

constexpr const char* kNames[kRoles] = {"params",      "grads",           "exp_avgs",
                                        "exp_avg_sqs", "max_exp_avg_sqs", "compensations"};
constexpr int64_t kAlignment = 64;  // in values: threads part on whole cache lines
constexpr int64_t kGrain = 16384;

// A stand-in for a tensor whose layout or dtype the loop does not take.
struct Copy {
  Tensor original, copy;
  bool written;
};

struct Job {
  Pointers at = {};
  int64_t size, start;  // start: where it lies in the range of all values
  size_t bytes;
  float* step;
  Dtype param, grad, state;
  bool needs_copies = false;
  Update update;
  Correction correction;
};

// Whether the tensor fills one block of memory, in any order of its dimensions.
bool is_dense(const Tensor& tensor) {
  const Shape sizes = tensor.sizes(), strides = tensor.strides();
  for (int64_t filled = 1, size = tensor.numel(); filled < size;) {
    size_t d = 0;
    while (d < sizes.size() && (sizes[d] == 1 || strides[d] != filled)) ++d;
    if (d == sizes.size()) return false;
    filled *= sizes[d];
  }
  return true;
}

bool is_expanded(const Tensor& tensor) {
  const Shape sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] > 1 && strides[d] == 0) return true;
  }
  return false;
}

float* one_float(const Tensor& tensor, const char* name, int64_t index = -1) {
  const auto label = [&] { return name + (index < 0 ? "" : "[" + std::to_string(index) + "]"); };
  if (!tensor.is_cpu() || tensor.scalar_type() != Dtype::Float) {
    check_dtype(tensor, Dtype::Float, label().c_str());
  }
  OPDECK_CHECK(tensor.numel() == 1, label(), " must hold one value, not ", tensor.numel());
  float* value = mutable_data<float>(tensor);
  OPDECK_CHECK(value, label(), " has no memory");
  return value;
}

bool is_written(int role, const Options& options) { return role != kGrad || options.unscale_grads; }

Job checked_job(const Lists& lists, size_t i, const Options& options) {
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
    if (role != kParam && !tensor.sizes().equals(shape)) check_shape(tensor, shape, label().c_str());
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
    job.needs_copies = !is_dense(param);
    for (const Tensors* list : lists) {
      job.needs_copies |= !list->empty() && !(*list)[i].strides().equals(param.strides());
    }
  }
  if (job.grad != job.param && job.grad != Dtype::Float) {
    job.grad = Dtype::Float;
    job.needs_copies = true;
  }
  job.bytes = job.size * (job.param == Dtype::Float ? 4 : 2);
  return job;
}

Update choose_update(const Job& job, const Options& options) {
  Update chosen = nullptr;
  const bool extras = needs_extras(job.at, options), wide_state = job.state != job.param;
  with_float_type(job.param, [&]<class P>(P) {
    if (job.grad != job.param) {
      chosen = wide_state ? update<P, float, float, true> : update<P, float, P, true>;
    } else if (extras) {
      chosen = wide_state ? update<P, P, float, true> : update<P, P, P, true>;
    } else {
      chosen = wide_state ? update<P, P, float, false> : update<P, P, P, false>;
    }
  });
  return chosen;
}

// Whether two parameters share memory, as tied weights listed twice do.
bool params_overlap(const std::vector<Job>& jobs) {
  std::vector<std::pair<uintptr_t, size_t>> spans;
  spans.reserve(jobs.size());
  for (const Job& job : jobs) {
    if (job.size) spans.emplace_back(reinterpret_cast<uintptr_t>(job.at[kParam]), job.bytes);
  }
  std::sort(spans.begin(), spans.end());
  for (size_t i = 1; i < spans.size(); ++i) {
    if (spans[i - 1].first + spans[i - 1].second > spans[i].first) return true;
  }
  return false;
}

void run(Job* jobs, size_t count, const Options& options) {
  int64_t total = 0;
  for (Job* job = jobs; job < jobs + count; ++job) {
    job->start = total;
    total += divide_up(job->size, kAlignment) * kAlignment;
  }
  parallel_for(total / kAlignment, kGrain / kAlignment, [&](int64_t first, int64_t last) {
    const int64_t begin = first * kAlignment, end = last * kAlignment;
    for (const Job* job = jobs; job < jobs + count && job->start < end; ++job) {
      const int64_t from = std::max<int64_t>(begin - job->start, 0);
      const int64_t to = std::min(end - job->start, job->size);
      if (from < to) job->update(job->at, from, to, options, job->correction);
    }
  });
}

void run_on_copies(Job job, const Lists& lists, size_t i, const Options& options) {
  std::vector<Copy> copies;
  for (int role = 0; role < kRoles; ++role) {
    if (lists[role]->empty()) continue;
    const Tensor& tensor = (*lists[role])[i];
    const Tensor copy = contiguous(tensor, role == kGrad ? job.grad : tensor.scalar_type());
    if (copy.get() == tensor.get()) continue;
    job.at[role] = copy.mutable_data_ptr();
    copies.push_back({tensor, copy, is_written(role, options)});
  }
  run(&job, 1, options);
  for (const Copy& each : copies) {
    if (each.written) copy_into(each.original, each.copy);
  }
}

void adam_(const Tensors& params, const Tensors& grads, const Tensors& exp_avgs,
           const Tensors& exp_avg_sqs, const Tensors& max_exp_avg_sqs, const Tensors& compensations,
           const Tensors& steps, OptionalTensor lr_scale, OptionalTensor grad_scale,
           OptionalTensor found_inf, double lr, double beta1, double beta2, double eps,
           double weight_decay, bool decoupled, bool maximize, bool bias_correction,
           bool unscale_grads) {
  const Lists lists = {&params, &grads, &exp_avgs, &exp_avg_sqs, &max_exp_avg_sqs, &compensations};
  const size_t count = params.size();
  for (int role = 0; role < kRoles; ++role) {
    const size_t size = lists[role]->size();
    OPDECK_CHECK(size == count || (size == 0 && role >= kMaxSecond), kNames[role], " has ", size,
                 " tensors, not ", count);
  }
  OPDECK_CHECK(steps.size() == count, "steps has ", steps.size(), " tensors, not ", count);
  const Options options{lr_scale ? lr * *one_float(*lr_scale, "lr_scale") : lr,
                        beta1, beta2, eps, weight_decay, decoupled, maximize, bias_correction,
                        grad_scale.has_value(), grad_scale && unscale_grads,
                        grad_scale ? *one_float(*grad_scale, "grad_scale") : 1.0f};

  std::vector<Job> jobs;
  jobs.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    Job& job = jobs.emplace_back(checked_job(lists, i, options));
    job.step = one_float(steps[i], "steps", i);
    job.update = choose_update(job, options);
  }
  if (found_inf && *one_float(*found_inf, "found_inf") != 0) return;

  float last_step = -1;
  Correction correction{};
  for (Job& job : jobs) {
    if (++*job.step != last_step) correction = correction_at(last_step = *job.step, options);
    job.correction = correction;
  }
  const bool one_by_one = params_overlap(jobs);
  for (size_t i = 0; i < count; ++i) {
    if (jobs[i].needs_copies) {
      run_on_copies(jobs[i], lists, i, options);
      jobs[i].size = 0;
    } else if (one_by_one) {
      run(&jobs[i], 1, options);
    }
  }
  if (!one_by_one) run(jobs.data(), count, options);
}

}  // namespace
}  // namespace opdeck::adam

OPDECK_KERNELS(m) { m.impl("adam_", TORCH_BOX(&opdeck::adam::adam_)); }
