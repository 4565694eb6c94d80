// Checks every tensor, then shares all their values out among the threads as one range.
#include <atomic>

#include "job.h"

namespace opdeck::adam {
namespace {

constexpr int64_t kAlignment = 64;  // in values: threads part on whole cache lines
constexpr int64_t kLeastPiece = 16384, kLargestPiece = 1 << 18;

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
    const auto start = reinterpret_cast<uintptr_t>(job.at[kParam]);
    if (job.size) spans.emplace_back(start, job.size * bytes_of(job.param));
  }
  std::sort(spans.begin(), spans.end());
  for (size_t i = 1; i < spans.size(); ++i) {
    if (spans[i - 1].first + spans[i - 1].second > spans[i].first) return true;
  }
  return false;
}

void update_range(const Job* jobs, size_t count, int64_t begin, int64_t end,
                  const Options& options) {
  const auto starts_later = [](int64_t at, const Job& job) { return at < job.start; };
  const Job* job = std::upper_bound(jobs, jobs + count, begin, starts_later) - 1;
  for (; job < jobs + count && job->start < end; ++job) {
    const int64_t from = std::max<int64_t>(begin - job->start, 0);
    const int64_t to = std::min(end - job->start, job->size);
    if (from < to) job->update(job->at, from, to, options, job->correction);
  }
}

// Each thread has the same part of the range at every step, so its cache may still hold some of
// it. One that is done takes pieces of the others' parts, so an interrupted thread holds nobody up.
void run(Job* jobs, size_t count, const Options& options) {
  int64_t total = 0;
  for (Job* job = jobs; job < jobs + count; ++job) {
    job->start = total;
    total += divide_up(job->size, kAlignment) * kAlignment;
  }
  if (!total) return;
  const int64_t parts = std::min(thread_count(), divide_up(total, kLeastPiece));
  const int64_t piece = std::clamp(total / (32 * parts), kLeastPiece, kLargestPiece) & -kAlignment;
  const int64_t pieces = divide_up(total, piece);
  struct alignas(64) Taken {
    std::atomic<int64_t> count{0};
  };
  std::vector<Taken> taken(parts);
  parallel_for(parts, 1, [&](int64_t own, int64_t) {
    for (int64_t turn = 0; turn < parts; ++turn) {
      const int64_t part = (own + turn) % parts;
      const int64_t first = pieces * part / parts, last = pieces * (part + 1) / parts;
      for (int64_t n; (n = taken[part].count++) < last - first;) {
        update_range(jobs, count, (first + n) * piece, (first + n + 1) * piece, options);
      }
    }
  });
}

void run_on_copies(Job job, const Lists& lists, size_t i, const Options& options) {
  std::vector<std::pair<int, Tensor>> copies;
  for (int role = 0; role < kRoles; ++role) {
    if (lists[role]->empty()) continue;
    const Tensor& tensor = (*lists[role])[i];
    const Tensor copy = contiguous(tensor, role == kGrad ? job.grad : tensor.scalar_type());
    if (copy.get() == tensor.get()) continue;
    job.at[role] = copy.mutable_data_ptr();
    copies.emplace_back(role, copy);
  }
  run(&job, 1, options);
  for (const auto& [role, copy] : copies) {
    if (is_written(role, options)) copy_into((*lists[role])[i], copy);
  }
}

// The first write of a call happens here.
void take_step(std::vector<Job>& jobs, const Lists& lists, const OptionalTensor& found_inf,
               const Options& options) {
  if (found_inf && *one_float(*found_inf, "found_inf") != 0) return;
  std::optional<float> last_step;
  Correction correction{};
  for (Job& job : jobs) {
    if (++*job.step != last_step) correction = correction_at(*job.step, options);
    last_step = *job.step;
    job.correction = correction;
    job.update = choose_update(job, options);
  }
  const bool one_by_one = params_overlap(jobs);
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (jobs[i].needs_copies) {
      run_on_copies(jobs[i], lists, i, options);
      jobs[i].size = 0;
    } else if (one_by_one) {
      run(&jobs[i], 1, options);
    }
  }
  if (!one_by_one) run(jobs.data(), jobs.size(), options);
}

void check_count(const Tensors& tensors, size_t count, const char* name) {
  OPDECK_CHECK(tensors.size() == count, name, " has ", tensors.size(), " tensors, not ", count);
}

// The arguments with which both operators end.
#define OPTION_PARAMETERS                                                                  \
  OptionalTensor lr_scale, OptionalTensor grad_scale, OptionalTensor found_inf, double lr, \
      double beta1, double beta2, double eps, double weight_decay, bool decoupled,         \
      bool maximize, bool bias_correction, bool unscale_grads
#define OPTIONS                                                                                   \
  Options{lr_scale ? lr * *one_float(*lr_scale, "lr_scale") : lr, beta1, beta2, eps, weight_decay, \
          decoupled, maximize, bias_correction, grad_scale.has_value(),                           \
          grad_scale && unscale_grads, grad_scale ? *one_float(*grad_scale, "grad_scale") : 1.0f}

void adam_(const Tensors& params, const Tensors& grads, const Tensors& exp_avgs,
           const Tensors& exp_avg_sqs, const Tensors& max_exp_avg_sqs, const Tensors& compensations,
           const Tensors& steps, OPTION_PARAMETERS) {
  const Options options = OPTIONS;
  const Lists lists = {&params, &grads, &exp_avgs, &exp_avg_sqs, &max_exp_avg_sqs, &compensations};
  const size_t count = params.size();
  for (int role = 0; role < kRoles; ++role) {
    if (role < kMaxSecond || !lists[role]->empty()) check_count(*lists[role], count, kNames[role]);
  }
  check_count(steps, count, "steps");
  std::vector<Job> jobs(count);
  for (size_t i = 0; i < count; ++i) {
    jobs[i] = checked_job(lists, i, options);
    jobs[i].step = one_float(steps[i], "steps", i);
  }
  take_step(jobs, lists, found_inf, options);
}

void packed_adam_(const Tensors& params, const Tensors& grads, Tensor moments, Tensor steps,
                  OPTION_PARAMETERS) {
  const Options options = OPTIONS;
  const Tensors none;
  const Lists lists = {&params, &grads, &none, &none, &none, &none};
  const int64_t count = params.size();
  check_count(grads, count, "grads");
  check_floats(moments, "moments");
  check_dtype(steps, Dtype::Float, "steps");
  check_shape(steps, Shape(count), "steps");
  const Dtype state = moments.scalar_type();
  std::vector<Job> jobs(count);
  int64_t total = 0;
  for (int64_t i = 0; i < count; ++i) {
    jobs[i] = checked_job(lists, i, options);
    if (state != Dtype::Float && state != jobs[i].param) {
      check_dtype(moments, jobs[i].param, "moments");
    }
    total += jobs[i].size;
  }
  const int64_t shape[] = {moments.dim() > 0 && moments.size(0) == 3 ? 3 : 2, total};
  check_shape(moments, Shape(shape, 2), "moments");
  char* values = mutable_data<char>(moments);
  float* step = mutable_data<float>(steps);
  OPDECK_CHECK(moments.is_contiguous() && steps.is_contiguous(),
               "moments and steps must be contiguous");
  OPDECK_CHECK((values || !total) && (step || !count), "moments or steps has no memory");
  for (Job& job : jobs) {
    for (int row = 0; row < shape[0]; ++row) {
      job.at[kFirst + row] = values + row * total * bytes_of(state);
    }
    values += job.size * bytes_of(state);
    job.state = state;
    job.step = step++;
  }
  take_step(jobs, lists, found_inf, options);
}

}  // namespace
}  // namespace opdeck::adam

OPDECK_KERNELS(m) {
  using namespace opdeck::adam;
  m.impl("adam_", TORCH_BOX(&adam_));
  m.impl("packed_adam_", TORCH_BOX(&packed_adam_));
}
