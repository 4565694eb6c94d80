// The norms' arithmetic for one row, on raw pointers. T is the data's type and P the parameters'.
#pragma once

#include <opdeck/pairs.h>

#include <algorithm>

namespace opdeck::norm {

// fp32 lanes add up this many values before a double takes over, so any width stays accurate.
constexpr int64_t kRun = 8192;

struct Means {
  float first, second;
};

// The means of two series. add(index, count, a, b) adds a vector of each series to a and b, and
// add_four(index, a, b) adds four whole ones, each to a sum of its own to hide the latency.
template <class Add, class AddFour>
OPDECK_INLINE Means means_of(int64_t n, Add&& add, AddFour&& add_four) {
  double first = 0, second = 0;
  for (int64_t start = 0; start < n; start += kRun) {
    const int64_t end = std::min(n, start + kRun);
    Floats a[4] = {}, b[4] = {};
    int64_t i = start;
    for (; i + 4 * kLanes <= end; i += 4 * kLanes) add_four(i, a, b);
    for_each_vector(end - i, [&](int64_t j, auto count) OPDECK_LAMBDA {
      add(i + j, count, a[0], b[0]);
    });
    first += sum((a[0] + a[1]) + (a[2] + a[3]));
    second += sum((b[0] + b[1]) + (b[2] + b[3]));
  }
  const double share = 1.0 / static_cast<double>(n);
  return {static_cast<float>(first * share), static_cast<float>(second * share)};
}

template <class Add>
OPDECK_INLINE Means means_of(int64_t n, Add&& add) {
  return means_of(n, add, [&](int64_t i, Floats* a, Floats* b) OPDECK_LAMBDA {
    OPDECK_UNROLL
    for (int c = 0; c < 4; ++c) add(i + c * kLanes, Whole{}, a[c], b[c]);
  });
}

// The mean is shift + rest: one float cannot hold it finely enough beside a small deviation.
struct Statistics {
  float shift, rest, rstd;
};

template <class T>
__attribute__((noinline)) Means means_around(const T* x, int64_t n, float shift) {
  return means_of(n, [&](int64_t i, auto count, Floats& a, Floats& b) OPDECK_LAMBDA {
    const Floats v = keep_first(load(x + i, count) - shift, count);
    a += v;
    b = fma(v, v, b);
  });
}

// The row's output `y` is prefetched meanwhile, so that its stores will not wait for memory.
template <class T>
OPDECK_INLINE Statistics statistics(const T* x, int64_t n, float eps, bool rms, const T* y) {
  const auto add = [](Floats v, Floats& a, Floats& b) OPDECK_LAMBDA { a += v, b = fma(v, v, b); };
  Means m = means_of(
      n,
      [&](int64_t i, auto count, Floats& a, Floats& b) OPDECK_LAMBDA {
        add(load(x + i, count), a, b);
      },
      [&](int64_t i, Floats* a, Floats* b) OPDECK_LAMBDA {
        prefetch_vectors<4>(y + i);
        Floats v[4];
        load_two(x + i, v[0], v[1]), load_two(x + i + 2 * kLanes, v[2], v[3]);
        OPDECK_UNROLL
        for (int c = 0; c < 4; ++c) add(v[c], a[c], b[c]);
      });
  float shift = 0;
  if (rms) {
    m.first = 0;
  } else if (!(2 * m.first * m.first < m.second)) {
    // The mean outweighs the deviation, so E[x^2] - E[x]^2 would cancel: measure again around it.
    shift = m.first;
    m = means_around(x, n, shift);
  }
  const float variance = m.second - m.first * m.first;
  return {shift, m.first, 1 / __builtin_sqrtf((variance < 0 ? 0 : variance) + eps)};
}

template <class T>
OPDECK_INLINE void add_row(const T* x, const T* residual, T* total, int64_t n) {
  transform(total, n, x + n, [](Floats a, Floats b) { return a + b; }, x, residual);
}

// `next` is prefetched meanwhile, so that reading one row overlaps writing another.
template <class T, class P>
OPDECK_INLINE void normalize_row(const T* x, const P* weight, const P* bias, T* y, int64_t n,
                                 Statistics s, const T* next) {
  const Floats shift = splat(s.shift), rstd = splat(s.rstd), offset = splat(-s.rest * s.rstd);
  const auto normed = [=](Floats v) OPDECK_LAMBDA { return fma(v - shift, rstd, offset); };
  const auto run = [&](auto&& function, const auto*... parameters) OPDECK_LAMBDA {
    transform(y, n, next, function, x, parameters...);
  };
  if (weight && bias) {
    run([=](Floats v, Floats w, Floats b) { return fma(normed(v), w, b); }, weight, bias);
  } else if (weight) {
    run([=](Floats v, Floats w) { return normed(v) * w; }, weight);
  } else if (bias) {
    run([=](Floats v, Floats b) { return normed(v) + b; }, bias);
  } else {
    run(normed);
  }
}

// A null pointer is an absent input or an unwanted output.
template <class T>
struct BackwardRow {
  const T *grad, *grad_sum, *x;
  const float* weight;
  T* grad_x;
  float *grad_weight, *grad_bias;  // added to
  const T *next_grad, *next_x;
};

template <class T>
OPDECK_INLINE void backward_row(const BackwardRow<T> row, int64_t n, float mean, float rstd,
                                bool rms) {
  const auto normed = [&](int64_t i, auto count) OPDECK_LAMBDA {
    return keep_first((load(row.x + i, count) - mean) * rstd, count);
  };
  const auto scaled = [&](Floats grad, int64_t i, auto count) OPDECK_LAMBDA {
    return row.weight ? grad * load(row.weight + i, count) : grad;
  };
  const Means m = means_of(n, [&](int64_t i, auto count, Floats& a, Floats& b) OPDECK_LAMBDA {
    if (row.grad_x) prefetch(row.grad_x + i);
    const Floats grad = load(row.grad + i, count), v = normed(i, count);
    if (float* to = row.grad_weight) store(to + i, fma(grad, v, load(to + i, count)), count);
    if (float* to = row.grad_bias) store(to + i, grad + load(to + i, count), count);
    const Floats g = scaled(grad, i, count);
    a += g;
    b = fma(g, v, b);
  });
  if (!row.grad_x) return;
  const Floats centre = splat(rms ? 0 : m.first), slope = splat(-m.second);
  for_each_vector(n, [&](int64_t i, auto count) OPDECK_LAMBDA {
    prefetch(row.next_grad + i);
    prefetch(row.next_x + i);
    const Floats g = scaled(load(row.grad + i, count), i, count) - centre;
    Floats result = fma(normed(i, count), slope, g) * rstd;
    if (row.grad_sum) result += load(row.grad_sum + i, count);
    store(row.grad_x + i, result, count);
  });
}

}  // namespace opdeck::norm
