// Copies and arithmetic over strided tensors, with the very bits that torch gives.
#pragma once

#include <opdeck/binding.h>

namespace opdeck::replay {

// The values of an output and two inputs of one shape, as runs along the innermost dimension.
class Walk {
 public:
  static constexpr int kMostDims = 8;
  static constexpr int64_t kLongestRun = 4096;

  struct Offsets {
    int64_t out, x, y;
  };

  Walk(Shape sizes, Shape out, Shape x, Shape y) {
    for (size_t d = sizes.size(); d-- > 0;) {
      if (sizes[d] == 1) continue;
      const Offsets step{out[d], x[d], y[d]}, last = steps_[dims_ - 1];
      const int64_t size = sizes_[dims_ - 1];
      if (size == 1) {
        sizes_[0] = sizes[d], steps_[0] = step;
      } else if (step.out == last.out * size && step.x == last.x * size &&
                 step.y == last.y * size) {
        sizes_[dims_ - 1] *= sizes[d];
      } else {
        sizes_[dims_] = sizes[d], steps_[dims_++] = step;
      }
    }
    runs_in_row_ = divide_up(sizes_[0], kLongestRun);
  }

  Offsets step() const { return steps_[0]; }

  // Launches body(offsets, count) for each run.
  template <class Body>
  void launch(const Body& body) const {
    int64_t runs = runs_in_row_;
    for (int d = 1; d < dims_; ++d) runs *= sizes_[d];
    const int64_t grain = grain_for(std::min(sizes_[0], kLongestRun));
    opdeck::launch(runs, grain, [*this, body](int64_t begin, int64_t end) {
      for (int64_t run = begin; run < end; ++run) {
        Offsets at{};
        int64_t rest = run, first = 0;
        const auto advance = [&](int d, int64_t by) {
          at = {at.out + by * steps_[d].out, at.x + by * steps_[d].x, at.y + by * steps_[d].y};
        };
        if (runs_in_row_ > 1)
          advance(0, first = rest % runs_in_row_ * kLongestRun), rest /= runs_in_row_;
        for (int d = 1; d < dims_ - 1; ++d) advance(d, rest % sizes_[d]), rest /= sizes_[d];
        advance(dims_ - 1, rest);
        body(at, std::min(kLongestRun, sizes_[0] - first));
      }
    });
  }

 private:
  int dims_ = 1;
  int64_t runs_in_row_, sizes_[kMostDims] = {1};
  Offsets steps_[kMostDims] = {};
};

// An input's step of zero repeats one value.
template <class Out, class In, class Function>
void launch_map(const Walk& walk, Out* out, const In* x, const In* y, Function function) {
  walk.launch([=, step = walk.step()](Walk::Offsets at, int64_t count) {
    if (step.out == 1 && step.x <= 1 && step.y <= 1) {
      const auto value = [](const In* from, int64_t step, int64_t i, auto lanes) OPDECK_LAMBDA {
        return step ? load(from + i, lanes) : splat(load(from, 1)[0]);
      };
      return for_each_vector(count, [&](int64_t i, auto lanes) OPDECK_LAMBDA {
        const Floats a = value(x + at.x, step.x, i, lanes), b = value(y + at.y, step.y, i, lanes);
        store(out + at.out + i, function(a, b), lanes);
      });
    }
    for (int64_t i = 0; i < count; ++i) {
      const Floats a = load(x + at.x + i * step.x, 1), b = load(y + at.y + i * step.y, 1);
      store(out + at.out + i * step.out, function(a, b), 1);
    }
  });
}

// `index` may be null. Otherwise the copy lands `*index * index_step` values further on.
template <class T>
void launch_copy(const Walk& walk, T* out, const T* x, const int64_t* index, int64_t index_step) {
  walk.launch([=, step = walk.step()](Walk::Offsets at, int64_t count) {
    T* to = out + at.out + (index ? *index * index_step : 0);
    if (step.out == 1 && step.x == 1) return void(std::memmove(to, x + at.x, count * sizeof(T)));
    for (int64_t i = 0; i < count; ++i) to[i * step.out] = x[at.x + i * step.x];
  });
}

}  // namespace opdeck::replay
