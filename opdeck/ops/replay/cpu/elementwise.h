// Copies and arithmetic over strided tensors, with the very bits that torch gives.
#pragma once

#include <opdeck/binding.h>

#include <array>
#include <cmath>

namespace opdeck::replay {

// The values of some tensors of one shape, as runs along the innermost dimension.
template <size_t kTensors>
class Walk {
 public:
  static constexpr int kMostDims = 8;
  static constexpr int64_t kLongestRun = 4096;
  using Offsets = std::array<int64_t, kTensors>;

  Walk(Shape sizes, std::array<Shape, kTensors> strides) {
    for (size_t d = sizes.size(); d-- > 0;) {
      if (sizes[d] == 1) continue;
      const int64_t size = sizes_[dims_ - 1];
      Offsets step;
      bool continues = true;
      for (size_t t = 0; t < kTensors; ++t) {
        step[t] = strides[t][d];
        continues = continues && step[t] == steps_[dims_ - 1][t] * size;
      }
      if (size == 1) {
        sizes_[0] = sizes[d], steps_[0] = step;
      } else if (continues) {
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
          for (size_t t = 0; t < kTensors; ++t) at[t] += by * steps_[d][t];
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

// `index` may be null. Otherwise the copy lands `*index * index_step` values further on.
template <class T>
void launch_copy(const Walk<2>& walk, T* out, const T* x, const int64_t* index, int64_t index_step) {
  walk.launch([=, step = walk.step()](Walk<2>::Offsets at, int64_t count) {
    T* to = out + at[0] + (index ? *index * index_step : 0);
    if (step[0] == 1 && step[1] == 1) return void(std::memmove(to, x + at[1], count * sizeof(T)));
    for (int64_t i = 0; i < count; ++i) to[i * step[0]] = x[at[1] + i * step[1]];
  });
}

template <class T>
void launch_choice(const Walk<4>& walk, T* out, const uint8_t* condition, const T* x, const T* y) {
  walk.launch([=, step = walk.step()](Walk<4>::Offsets at, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      const T first = x[at[2] + i * step[2]], second = y[at[3] + i * step[3]];
      out[at[0] + i * step[0]] = condition[at[1] + i * step[1]] ? first : second;
    }
  });
}

// Arithmetic takes any mix of dtypes. So it converts a block of each input to the `Number` that it
// computes in, which is float or int64_t, and converts the results back.
constexpr int64_t kBlock = 512;

inline bool is_number(Dtype dtype) {
  return is_float(dtype) || dtype == Dtype::Long || dtype == Dtype::Int || dtype == Dtype::Bool;
}

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, BFloat16> || std::is_same_v<T, Half>;

// Calls body(T{}). uint8_t stands for bool.
template <class Body>
OPDECK_INLINE auto with_number_type(Dtype dtype, Body&& body) {
  switch (dtype) {
    case Dtype::Float: return body(float{});
    case Dtype::BFloat16: return body(BFloat16{});
    case Dtype::Half: return body(Half{});
    case Dtype::Long: return body(int64_t{});
    case Dtype::Int: return body(int32_t{});
    default: return body(uint8_t{});
  }
}

// The values themselves if they need no change, and otherwise `room`, filled with them.
template <class Number>
const Number* gather(const void* data, Dtype dtype, int64_t first, int64_t step, int64_t count,
                     Number* room) {
  return with_number_type(dtype, [&]<class T>(T) -> const Number* {
    const T* from = static_cast<const T*>(data) + first;
    const auto value = [&](int64_t i) -> Number {
      if constexpr (kIsHalf<T>) {
        return load(from + i, 1)[0];
      } else {
        return std::is_same_v<T, uint8_t> ? Number(from[i] != 0) : Number(from[i]);
      }
    };
    if constexpr (std::is_same_v<T, Number>) {
      if (step == 1) return from;
    } else if constexpr (kIsHalf<T> && std::is_same_v<Number, float>) {
      if (step == 1) return convert(from, room, count), room;
    }
    if (step == 0) return std::fill_n(room, count, value(0)), room;
    for (int64_t i = 0; i < count; ++i) room[i] = value(i * step);
    return room;
  });
}

template <class Number>
void scatter(const Number* values, void* data, Dtype dtype, int64_t first, int64_t step,
             int64_t count) {
  with_number_type(dtype, [&]<class T>(T) {
    T* to = static_cast<T*>(data) + first;
    if constexpr (kIsHalf<T> && std::is_same_v<Number, float>) {
      if (step == 1) return convert(values, to, count);
    }
    for (int64_t i = 0; i < count; ++i) {
      if constexpr (kIsHalf<T>) {
        store(to + i * step, splat(values[i]), 1);
      } else {
        to[i * step] = std::is_same_v<T, uint8_t> ? T(values[i] != 0) : T(values[i]);
      }
    }
  });
}

// As in reference.py.
enum Function {
  kCopy, kAdd, kSubtract, kMultiply, kAtLeast, kAtMost, kLess, kLessEqual, kEqual, kNotEqual,
  kDivide, kReciprocalRoot, kFloor,      // of floats
  kAnd, kOr, kFloorDivide, kRemainder,  // of integers
  kFunctions
};

inline void apply(Function function, const float* x, const float* y, float* out, int64_t count) {
  const auto map = [&](auto formula) OPDECK_LAMBDA {
    for_each_vector(count, [&](int64_t i, auto lanes) OPDECK_LAMBDA {
      store(out + i, formula(load(x + i, lanes), load(y + i, lanes)), lanes);
    });
  };
  const auto truth = [](Ints holds) OPDECK_LAMBDA { return to_floats(-holds); };
  switch (function) {
    case kAdd: return map([](Floats a, Floats b) { return a + b; });
    case kSubtract: return map([](Floats a, Floats b) { return a - b; });
    case kMultiply: return map([](Floats a, Floats b) { return a * b; });
    case kAtLeast: return map([](Floats a, Floats b) { return max(b, a); });
    case kAtMost: return map([](Floats a, Floats b) { return min(b, a); });
    case kLess: return map([&](Floats a, Floats b) { return truth(a < b); });
    case kLessEqual: return map([&](Floats a, Floats b) { return truth(a <= b); });
    case kEqual: return map([&](Floats a, Floats b) { return truth(a == b); });
    case kNotEqual: return map([&](Floats a, Floats b) { return truth(a != b); });
    case kDivide: return map([](Floats a, Floats b) { return a / b; });
    case kReciprocalRoot: return map([](Floats a, Floats) { return 1 / sqrt(a); });
    case kFloor: return void(std::transform(x, x + count, out, [](float a) { return std::floor(a); }));
    default: return map([](Floats a, Floats) { return a; });
  }
}

inline void apply(Function function, const int64_t* x, const int64_t* y, int64_t* out,
                  int64_t count) {
  const auto map = [&](auto formula) OPDECK_LAMBDA {
    for (int64_t i = 0; i < count; ++i) out[i] = formula(x[i], y[i]);
  };
  const auto quotient = [](int64_t a, int64_t b) -> uint64_t {
    OPDECK_CHECK(b > 0, "y must be positive, not ", b);
    return a / b - (a % b < 0);
  };
  switch (function) {  // unsigned numbers may overflow
    case kAdd: return map([](uint64_t a, uint64_t b) { return a + b; });
    case kSubtract: return map([](uint64_t a, uint64_t b) { return a - b; });
    case kMultiply: return map([](uint64_t a, uint64_t b) { return a * b; });
    case kAtLeast: return map([](int64_t a, int64_t b) { return std::max(a, b); });
    case kAtMost: return map([](int64_t a, int64_t b) { return std::min(a, b); });
    case kLess: return map([](int64_t a, int64_t b) { return a < b; });
    case kLessEqual: return map([](int64_t a, int64_t b) { return a <= b; });
    case kEqual: return map([](int64_t a, int64_t b) { return a == b; });
    case kNotEqual: return map([](int64_t a, int64_t b) { return a != b; });
    case kAnd: return map([](int64_t a, int64_t b) { return a & b; });
    case kOr: return map([](int64_t a, int64_t b) { return a | b; });
    case kFloorDivide: return map(quotient);
    case kRemainder: return map([&](int64_t a, int64_t b) { return a - quotient(a, b) * b; });
    default: return map([](int64_t a, int64_t) { return a; });
  }
}

template <class Number>
void launch_map(Function function, const Tensor& out, const Tensor& x, const Tensor& y) {
  constexpr Dtype kOwn = std::is_same_v<Number, float> ? Dtype::Float : Dtype::Long;
  const Walk<3> walk(out.sizes(), {out.strides(), x.strides(), y.strides()});
  const std::array types{out.scalar_type(), x.scalar_type(), y.scalar_type()};
  const void *xs = x.const_data_ptr(), *ys = y.const_data_ptr();
  void* outs = out.mutable_data_ptr();
  walk.launch([=, step = walk.step()](Walk<3>::Offsets at, int64_t length) {
    alignas(64) Number rooms[2][kBlock];
    for (int64_t i = 0; i < length; i += kBlock) {
      const int64_t count = std::min(kBlock, length - i), first = at[0] + i * step[0];
      const Number* a = gather(xs, types[1], at[1] + i * step[1], step[1], count, rooms[0]);
      if (function != kCopy) {
        const Number* b = gather(ys, types[2], at[2] + i * step[2], step[2], count, rooms[1]);
        const bool is_direct = types[0] == kOwn && step[0] == 1;
        apply(function, a, b, is_direct ? static_cast<Number*>(outs) + first : rooms[0], count);
        if (is_direct) continue;
        a = rooms[0];
      }
      scatter(a, outs, types[0], first, step[0], count);
    }
  });
}

}  // namespace opdeck::replay
