// Shares the values of all a call's checked tensors out among the threads, as one range.
#pragma once

#include <atomic>
#include <utility>

#include "job.h"

namespace opdeck::optimizers {

constexpr int64_t kLeastPiece = 16384, kLargestPiece = 1 << 18;

template <class Rule, bool kSecondPass>
void choose_update(Job<Rule>& job, bool is_plain) {
  const Scaling& scaling = job.scaling;
  const bool has_optional = int(std::size(Rule::kNames)) > Rule::kRequired && job.at[kMoment + Rule::kRequired];
  const bool extras = !is_plain || has_optional || job.at[kCompensation] ||
                      (!kSecondPass && (scaling.scaled || scaling.maximize));
  with_float_type(job.param, [&]<class P>(P) {
    const auto choose = [&]<class S>(S) {
      job.update = extras ? update<Rule, P, P, S, true, kSecondPass>
                          : update<Rule, P, P, S, false, kSecondPass>;
      if constexpr (!kSecondPass) {
        if (job.grad != job.param) job.update = update<Rule, P, float, S, true, false>;
      }
    };
    job.state == Dtype::Byte ? choose(Code{}) : job.state == job.param ? choose(P{}) : choose(0.0f);
  });
}

// Whether two parameters share memory, as tied weights listed twice do.
template <class Rule>
bool params_overlap(const std::vector<Job<Rule>>& jobs) {
  std::vector<std::pair<uintptr_t, size_t>> spans;
  spans.reserve(jobs.size());
  for (const Job<Rule>& job : jobs) {
    const auto start = reinterpret_cast<uintptr_t>(job.at[kParam]);
    if (job.size) spans.emplace_back(start, job.size * bytes_of(job.param));
  }
  std::sort(spans.begin(), spans.end());
  for (size_t i = 1; i < spans.size(); ++i) {
    if (spans[i - 1].first + spans[i - 1].second > spans[i].first) return true;
  }
  return false;
}

// Each thread has the same part of the range at every step, so its cache may still hold some of
// it. One that is done takes pieces of the others' parts, so an interrupted thread holds nobody up.
// `squares`, if given, gains two sums for each job. They do not depend on who took which piece.
template <class Rule>
void run(Job<Rule>* jobs, int64_t count, float* squares, bool backwards) {
  int64_t total = 0;
  for (Job<Rule>* job = jobs; job < jobs + count; ++job) {
    job->start = total;
    total += divide_up(job->size, kBlock) * kBlock;
  }
  if (!total) return;
  const int64_t parts = std::min(thread_count(), divide_up(total, kLeastPiece));
  const int64_t piece = std::clamp(total / (32 * parts), kLeastPiece, kLargestPiece) & -kBlock;
  const int64_t pieces = divide_up(total, piece);
  std::vector<double> sums(squares ? 2 * (pieces + count) : 0);  // a piece's number plus a job's
  const auto take = [&](int64_t number) {
    const int64_t begin = number * piece, end = begin + piece;
    const auto starts_later = [](int64_t at, const Job<Rule>& job) { return at < job.start; };
    const Job<Rule>* job = std::upper_bound(jobs, jobs + count, begin, starts_later) - 1;
    for (; job < jobs + count && job->start < end; ++job) {
      const int64_t from = std::max<int64_t>(begin - job->start, 0);
      const int64_t to = std::min(end - job->start, job->size);
      if (from < to) job->update(*job, from, to, squares ? &sums[2 * (number + (job - jobs))] : nullptr);
    }
  };
  struct alignas(64) Taken {
    std::atomic<int64_t> count{0};
  };
  std::vector<Taken> taken(parts);
  parallel_for(parts, 1, [&](int64_t own, int64_t) {
    for (int64_t turn = 0; turn < parts; ++turn) {
      const int64_t part = (own + turn) % parts;
      const int64_t first = pieces * part / parts, last = pieces * (part + 1) / parts;
      for (int64_t n; (n = taken[part].count++) < last - first;) take(backwards ? last - 1 - n : first + n);
    }
  });
  for (int64_t i = 0; squares && i < count; ++i) {
    for (int which = 0; which < 2 && jobs[i].size; ++which) {
      double total = 0;
      const int64_t last = (jobs[i].start + jobs[i].size - 1) / piece;
      for (int64_t n = jobs[i].start / piece; n <= last; ++n) total += sums[2 * (n + i) + which];
      squares[2 * i + which] += total;
    }
  }
}

template <class Rule>
void run_on_copies(Job<Rule> job, const Lists& lists, size_t i, float* squares) {
  std::vector<std::pair<int, Tensor>> copies;
  for (int role = 0; role < kOffsets; ++role) {
    if (!lists.has(role)) continue;
    const Tensor& tensor = lists.at(role, i);
    const Tensor copy = contiguous(tensor, role == kGrad ? job.grad : tensor.scalar_type());
    if (copy.get() == tensor.get()) continue;
    job.at[role] = copy.mutable_data_ptr();
    copies.emplace_back(role, copy);
  }
  run(&job, 1, squares, false);
  for (const auto& [role, copy] : copies) {
    if (is_written(role, job.scaling)) copy_into(lists.at(role, i), copy);
  }
}

// A second pass goes backwards, to start with what the first has left in the caches.
template <class Rule, bool kSecondPass>
void run_pass(std::vector<Job<Rule>>& jobs, const Lists& lists, bool is_plain, float* squares) {
  const bool one_by_one = params_overlap(jobs);
  std::vector<std::pair<size_t, int64_t>> left_out;
  for (size_t i = 0; i < jobs.size(); ++i) {
    choose_update<Rule, kSecondPass>(jobs[i], is_plain);
    float* const own = squares ? squares + 2 * i : nullptr;
    if (jobs[i].needs_copies) {
      run_on_copies(jobs[i], lists, i, own);
      left_out.emplace_back(i, std::exchange(jobs[i].size, 0));
    } else if (one_by_one) {
      run(&jobs[i], 1, own, false);
    }
  }
  if (!one_by_one) run(jobs.data(), jobs.size(), squares, kSecondPass);
  for (const auto& [i, size] : left_out) jobs[i].size = size;
}

// The first write of a call happens here.
template <class Rule>
void take_step(std::vector<Job<Rule>>& jobs, const Lists& lists,
               const typename Rule::Settings& settings, double rate) {
  int passes = 1;
  float* squares = nullptr;
  if constexpr (Rule::kNeedsNorms) {
    passes = settings.passes;
    squares = mutable_data<float>(settings.squares);
  }
  std::optional<float> last_step;
  Rule rule{};
  for (Job<Rule>& job : jobs) {
    if (passes & 1) {
      *job.steps = lists.is_coded && *job.steps >= kLastStep ? kStepAfterLast : *job.steps + 1;
    }
    if (*job.steps != last_step) rule = Rule(settings, rate, *job.steps);
    last_step = *job.steps;
    job.rule = rule;
    job.step = std::abs(*job.steps) < 1e18f ? static_cast<int64_t>(*job.steps) : 0;
    job.descent = 0;
  }
  if (passes & 1) {
    if (squares) std::fill_n(squares, 2 * jobs.size(), 0.0f);
    run_pass<Rule, false>(jobs, lists, Rule::is_plain(settings), squares);
  }
  if constexpr (Rule::kNeedsNorms) {
    if (!(passes & 2)) return;
    for (size_t i = 0; i < jobs.size(); ++i) {
      const double own = std::sqrt(squares[2 * i]), moved = std::sqrt(squares[2 * i + 1]);
      const double ratio = std::min(std::max(own / moved, settings.min_ratio), settings.max_ratio);
      jobs[i].descent = -rate * (own == 0 || moved == 0 ? 1 : ratio);
    }
    run_pass<Rule, true>(jobs, lists, Rule::is_plain(settings), nullptr);
  }
}

}  // namespace opdeck::optimizers
