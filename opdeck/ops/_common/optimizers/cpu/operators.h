// A rule's four operators. A kernel.cpp defines the rule and ends in OPDECK_OPTIMIZER.
#pragma once

#include "step.h"

namespace opdeck::optimizers {

inline void check_count(const Tensors& tensors, size_t count, const char* name) {
  OPDECK_CHECK(tensors.size() == count, name, " has ", tensors.size(), " tensors, not ", count);
}

// The arguments with which all four end.
template <class Rule>
struct Options {
  typename Rule::Settings settings;
  double rate;
  Scaling scaling;
  bool is_skipped;

  Options(const OptionalTensor& lr_scale, const OptionalTensor& grad_scale,
          const OptionalTensor& found_inf, typename Rule::Settings given, bool unscale_grads)
      : settings(std::move(given)) {
    rate = lr_scale ? settings.lr * *one_float(*lr_scale, "lr_scale") : settings.lr;
    scaling = {settings.maximize, grad_scale.has_value(), grad_scale && unscale_grads,
               grad_scale ? *one_float(*grad_scale, "grad_scale") : 1.0f};
    is_skipped = found_inf && *one_float(*found_inf, "found_inf") != 0;
  }

  void check_norms(int64_t count) const {
    if constexpr (Rule::kNeedsNorms) {
      const int64_t shape[] = {count, 2};
      check_dtype(settings.squares, Dtype::Float, "squares");
      check_shape(settings.squares, Shape(shape, 2), "squares");
      OPDECK_CHECK(settings.squares.is_contiguous(), "squares must be contiguous");
      OPDECK_CHECK(1 <= settings.passes && settings.passes <= 3, "passes must be 1, 2 or 3, not ",
                   settings.passes);
      OPDECK_CHECK(!count || settings.squares.const_data_ptr(), "squares has no memory");
    }
  }
};

template <class Rule>
void step_on_lists(Lists lists, const Tensors& steps, const Options<Rule>& options) {
  const size_t count = lists.tensors[kParam]->size();
  std::copy(std::begin(Rule::kNames), std::end(Rule::kNames), lists.names.begin() + kMoment);
  for (int role = 0; role < kRoles; ++role) {
    const bool is_required = role < kMoment + Rule::kRequired || (role == kOffsets && lists.is_coded);
    if (is_required || lists.has(role)) check_count(*lists.tensors[role], count, lists.names[role]);
  }
  check_count(steps, count, "steps");
  options.check_norms(count);
  std::vector<Job<Rule>> jobs(count);
  for (size_t i = 0; i < count; ++i) {
    jobs[i] = checked_job<Rule>(lists, i, options.scaling);
    jobs[i].steps = one_float(steps[i], "steps", i);
  }
  if (!options.is_skipped) take_step(jobs, lists, options.settings, options.rate);
}

template <class Rule>
void step_on_pack(const Tensors& params, const Tensors& grads, const Tensor& moments,
                  const Tensor* offsets, const Tensor& steps, const Options<Rule>& options) {
  constexpr int64_t kMoments = std::size(Rule::kNames);
  const Lists lists{{&params, &grads}};
  const int64_t count = params.size();
  check_count(grads, count, "grads");
  options.check_norms(count);
  std::vector<Job<Rule>> jobs(count);
  int64_t total = 0, blocks = 0;
  for (int64_t i = 0; i < count; ++i) {
    jobs[i] = checked_job<Rule>(lists, i, options.scaling);
    total += jobs[i].size;
    blocks += divide_up(jobs[i].size, kBlock);
  }
  offsets ? check_dtype(moments, Dtype::Byte, "moments") : check_floats(moments, "moments");
  int16_t* offset = offsets ? checked_offsets<Rule>(*offsets, blocks, "offsets") : nullptr;
  check_dtype(steps, Dtype::Float, "steps");
  check_shape(steps, Shape(count), "steps");
  const Dtype state = moments.scalar_type();
  for (const Job<Rule>& job : jobs) {
    if (!offsets && state != Dtype::Float && state != job.param) {
      check_dtype(moments, job.param, "moments");
    }
  }
  const bool has_all = moments.dim() > 0 && moments.size(0) == kMoments;
  const int64_t shape[] = {has_all ? kMoments : Rule::kRequired, total};
  check_shape(moments, Shape(shape, 2), "moments");
  char* values = mutable_data<char>(moments);
  float* step = mutable_data<float>(steps);
  OPDECK_CHECK(moments.is_contiguous() && steps.is_contiguous(),
               "moments and steps must be contiguous");
  OPDECK_CHECK((values || !total) && (step || !count), "moments or steps has no memory");
  for (Job<Rule>& job : jobs) {
    for (int row = 0; row < shape[0]; ++row) {
      job.at[kMoment + row] = values + row * total * bytes_of(state);
    }
    values += job.size * bytes_of(state);
    job.at[kOffsets] = offset;
    if (offset) offset += divide_up(job.size, kBlock) * kMoments;
    job.state = state;
    job.steps = step++;
  }
  if (!options.is_skipped) take_step(jobs, lists, options.settings, options.rate);
}

template <class Rule, class Moments = std::make_index_sequence<std::size(Rule::kNames)>,
          class Arguments = typename Rule::Arguments>
struct Operators;

#define OPDECK_OPTIONS \
  OptionalTensor lr_scale, OptionalTensor grad_scale, OptionalTensor found_inf, A... settings, bool unscale
#define OPDECK_GIVEN Options<Rule>(lr_scale, grad_scale, found_inf, {settings...}, unscale)

template <size_t>
struct OneList {
  using Type = const Tensors&;
};

template <class Rule, size_t... kEach, class... A>
struct Operators<Rule, std::index_sequence<kEach...>, std::tuple<A...>> {
  static void on_lists(const Tensors& params, const Tensors& grads,
                       typename OneList<kEach>::Type... moments, const Tensors& compensations,
                       const Tensors& steps, OPDECK_OPTIONS) {
    Lists lists{{&params, &grads, &moments...}};
    lists.tensors[kCompensation] = &compensations;
    step_on_lists(lists, steps, OPDECK_GIVEN);
  }
  static void on_codes(const Tensors& params, const Tensors& grads,
                       typename OneList<kEach>::Type... moments, const Tensors& compensations,
                       const Tensors& offsets, const Tensors& steps, OPDECK_OPTIONS) {
    Lists lists{{&params, &grads, &moments...}};
    lists.tensors[kCompensation] = &compensations;
    lists.tensors[kOffsets] = &offsets;
    lists.is_coded = true;
    step_on_lists(lists, steps, OPDECK_GIVEN);
  }
  static void on_pack(const Tensors& params, const Tensors& grads, Tensor moments, Tensor steps,
                      OPDECK_OPTIONS) {
    step_on_pack(params, grads, moments, nullptr, steps, OPDECK_GIVEN);
  }
  static void on_packed_codes(const Tensors& params, const Tensors& grads, Tensor moments,
                              Tensor offsets, Tensor steps, OPDECK_OPTIONS) {
    step_on_pack(params, grads, moments, &offsets, steps, OPDECK_GIVEN);
  }
};

}  // namespace opdeck::optimizers

// Gives the operators of `Rule`, whose Python rule has that name.
#define OPDECK_OPTIMIZER(name, Rule)                                       \
  OPDECK_KERNELS(m) {                                                      \
    using Own = opdeck::optimizers::Operators<Rule>;                       \
    m.impl(name "_", TORCH_BOX(&Own::on_lists));                           \
    m.impl(name "_8bit_", TORCH_BOX(&Own::on_codes));                      \
    m.impl("packed_" name "_", TORCH_BOX(&Own::on_pack));                  \
    m.impl("packed_" name "_8bit_", TORCH_BOX(&Own::on_packed_codes));     \
  }
