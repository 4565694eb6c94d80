// Pooling and updating float tables on the CPU.
#include "update.h"

namespace opdeck::training {
namespace {

template <class T>
void pool_bags(const Request& call, int64_t feature, int64_t begin, int64_t end, float* output) {
  constexpr int64_t kAhead = 12;
  const Table& table = call.tables[call.features[feature]];
  const T* const values = static_cast<const T*>(table.values);
  const Integers indices = call.indices, offsets = call.offsets;
  const int64_t width = table.width, base = feature * call.batch, last = offsets[base + end] - 1;
  for (int64_t bag = begin; bag < end; ++bag) {
    const int64_t from = offsets[base + bag], to = offsets[base + bag + 1];
    if (call.pooling == kNone) {
      for (int64_t i = from; i < to; ++i) {
        prefetch_row(values + indices[std::min(i + kAhead, last)] * width, width);
        convert(values + indices[i] * width, output + i * width, width);
      }
      continue;
    }
    const float share = call.pooling == kMean && to > from ? 1.0f / (to - from) : 1.0f;
    float* const result = output + bag * call.width + call.columns[feature];
    in_stretches(width, [&](int64_t at, auto vectors, auto count) OPDECK_LAMBDA {
      Floats sums[vectors] = {};
      for (int64_t i = from; i < to; ++i) {
        prefetch_row(values + indices[std::min(i + kAhead, last)] * width + at, vectors * kLanes);
        const T* const row = values + indices[i] * width + at;
        const Floats factor = splat(call.scales ? call.scales[i] : 1.0f);
        OPDECK_EACH(n, vectors) sums[n] = fma(load(row + n * kLanes, count), factor, sums[n]);
      }
      OPDECK_EACH(n, vectors) store(result + at + n * kLanes, sums[n] * share, count);
    });
  }
}

std::tuple<Tensor, Tensor> pool_rows(Tensors tables, std::vector<int64_t> features, Tensor indices,
                                     Tensor offsets, OptionalTensor scales, int64_t pooling) {
  const Request call(tables, std::move(features), indices, offsets, scales, pooling);
  Tensor output = empty({call.height(), call.width}, Dtype::Float), is_bad = empty({}, Dtype::Bool);
  float* const values = mutable_data<float>(output);
  if ((*mutable_data<bool>(is_bad) = call.is_bad())) {
    std::fill_n(values, output.numel(), 0.0f);
    return {output, is_bad};
  }
  const int64_t threads = call.threads(), count = std::ssize(call.features);
  const int64_t parts = divide_up(8 * threads, count);
  with_float_type(call.dtype, [&]<class T>(T) {
    share_out(threads, count * parts, [&](int64_t, int64_t task) {
      const int64_t part = task % parts;
      pool_bags<T>(call, task / parts, call.batch * part / parts, call.batch * (part + 1) / parts, values);
    });
  });
  return {output, is_bad};
}

// One table's rows whose hash is `part`, so that no two tasks share a row.
struct Task {
  int64_t table, lookups, part, parts;
};

// Long bags read each gradient often. In the whole result, those of one feature share cache sets.
bool is_packed(const Request& call, int64_t feature) {
  const int64_t lookups = call.offsets[(feature + 1) * call.batch] - call.offsets[feature * call.batch];
  return call.pooling != kNone && lookups > 2 * call.batch;
}

void group(const Request& call, const std::vector<int64_t>& features, const Task& task,
           const float* grad, float* packed, Groups& groups) {
  const int64_t width = call.tables[task.table].width;
  groups.start(task.lookups);
  for (const int64_t feature : features) {
    const bool packs = is_packed(call, feature);
    for (int64_t bag = 0; bag < call.batch; ++bag) {
      const int64_t from = call.offsets[feature * call.batch + bag];
      const int64_t to = call.offsets[feature * call.batch + bag + 1];
      if (from == to) continue;
      const float* own = grad + (call.pooling == kNone ? 0 : bag * call.width + call.columns[feature]);
      if (packs) std::copy_n(own, width, packed), own = packed, packed += width;
      const float share = call.pooling == kMean ? 1.0f / (to - from) : 1.0f;
      for (int64_t i = from; i < to; ++i) {
        const int64_t index = call.indices[i];
        const uint64_t hash = static_cast<uint32_t>(index) * 0x85ebca6bu;
        if (static_cast<int64_t>(hash * task.parts >> 32) != task.part) continue;
        groups.add(index, call.pooling == kNone ? own + i * width : own,
                   call.scales ? call.scales[i] * share : share);
      }
    }
  }
}

void step_tables(const Request& call, const float* grad, const Step& step, int64_t* steps) {
  const int64_t threads = call.threads();
  std::vector<std::vector<int64_t>> features(call.tables.size());
  for (size_t f = 0; f < call.features.size(); ++f) features[call.features[f]].push_back(f);
  std::vector<Task> tasks;
  int64_t most = 0, room = 0;
  for (int64_t table = 0; table < std::ssize(features); ++table) {
    int64_t lookups = 0, packed = 0;
    for (const int64_t f : features[table]) {
      lookups += call.offsets[(f + 1) * call.batch] - call.offsets[f * call.batch];
      packed += is_packed(call, f) * call.batch * call.tables[table].width;
    }
    most = std::max(most, lookups), room = std::max(room, packed);
    const int64_t parts = lookups ? divide_up(lookups * threads, call.count) : 0;
    for (int64_t part = 0; part < parts; ++part) tasks.push_back({table, lookups, part, parts});
  }
  std::vector<std::pair<Groups, Scratch<float>>> workers;
  workers.reserve(threads);
  for (int64_t n = 0; n < threads; ++n) workers.emplace_back(most, room);

  *steps = step.number;  // nothing fails from here on
  with_float_type(call.dtype, [&]<class T>(T) {
    constexpr decltype(&step_rows<T, kSgd>) kSteps[] = {step_rows<T, kSgd>, step_rows<T, kAdagrad>,
                                                        step_rows<T, kRowwise>, step_rows<T, kAdam>};
    share_out(threads, tasks.size(), [&](int64_t worker, int64_t number) {
      const Task& task = tasks[number];
      Groups& groups = workers[worker].first;
      group(call, features[task.table], task, grad, workers[worker].second.get(), groups);
      const uint32_t seed = mixed(mixed(static_cast<uint32_t>(step.number)) + static_cast<uint32_t>(task.table));
      kSteps[step.rule](call.tables[task.table], seed, groups, step);
    });
  });
}

void update_rows_(Tensors tables, Tensors moments, Tensor steps, Tensor grad,
                  std::vector<int64_t> features, Tensor indices, Tensor offsets, OptionalTensor scales,
                  int64_t pooling, int64_t rule, double lr, double eps, double decay, double beta1,
                  double beta2) {
  Request call(tables, std::move(features), indices, offsets, scales, pooling);
  OPDECK_CHECK(grad.is_cpu(), "grad must be on the CPU, like the other tensors");
  check_shape(grad, {call.height(), call.width}, "grad");
  check_floats(grad, "grad");
  check_dtype(steps, Dtype::Long, "steps");
  check_shape(steps, {}, "steps");
  auto* const taken = static_cast<int64_t*>(Request::memory_of(steps, "steps"));
  OPDECK_CHECK(rule >= kSgd && rule <= kAdam, "there is no rule number ", rule);
  const int64_t count = tables.size(), wanted = count * ((rule + 1) / 2);
  OPDECK_CHECK(std::ssize(moments) == wanted, "this rule takes ", wanted, " moments");
  for (int64_t n = 0; n < wanted; ++n) {
    Table& table = call.tables[n % count];
    const int64_t shape[] = {table.rows, table.width};
    check_dtype(moments[n], Dtype::Float, "a moment");
    check_shape(moments[n], Shape(shape, rule == kRowwise ? 1 : 2), "a moment");
    OPDECK_CHECK(moments[n].is_contiguous(), "a moment must be contiguous");
    table.moments[n / count] = static_cast<float*>(Request::memory_of(moments[n], "a moment"));
  }
  if (call.is_bad()) return;
  grad = contiguous(grad, Dtype::Float);
  const int64_t number = static_cast<uint64_t>(*taken) + 1;
  const Step step{rule, number, float(lr), float(eps), float(decay),
                  Adagrad({lr, 0, eps, decay, false}, lr, number),
                  Adam({lr, beta1, beta2, eps, decay, true, false, true}, lr, number)};
  step_tables(call, data<float>(grad), step, taken);
}

}  // namespace
}  // namespace opdeck::training

OPDECK_KERNELS(m) {
  m.impl("pool_rows", TORCH_BOX(&opdeck::training::pool_rows));
  m.impl("update_rows_", TORCH_BOX(&opdeck::training::update_rows_));
}
