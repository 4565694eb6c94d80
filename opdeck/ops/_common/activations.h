// The activation functions. Every op that fuses one uses these, so that fusion changes no bit.
#pragma once

#include <opdeck/errors.h>
#include <opdeck/exp.h>

namespace opdeck::activation {

// Multiplies each value by the logistic function of argument(value).
template <class Values, class Argument>
OPDECK_INLINE void times_sigmoid(Values& values, Argument argument) {
  auto powers = values;
  OPDECK_EACH(v, int(values.size())) powers[v] = -argument(values[v]);
  powers = exp(powers);
  OPDECK_EACH(v, int(values.size())) values[v] /= 1 + powers[v];
}

template <class Values>
OPDECK_INLINE void apply_silu(Values& values) {
  times_sigmoid(values, [](Floats x) OPDECK_LAMBDA { return x; });
}

// gelu(x) = max(x, 0) - |x| P(-|x|). The polynomial is a weighted minimax fit of log P on [-6, 0].
template <class Values>
OPDECK_INLINE void apply_gelu(Values& values) {
  auto sizes = values;
  OPDECK_EACH(v, int(values.size())) sizes[v] = min(splat(6), abs(values[v]));
  const auto tails = exp_in_range(polynomial(sizes, 1.96418622e-05f,
                                             {-0.000503949276f, 0.00550361949f, -0.0368690169f,
                                              -0.318112422f, -0.797913506f, -0.693146388f}));
  OPDECK_EACH(v, int(values.size())) {
    values[v] = max(Floats{}, values[v]) - (sizes[v] < 6 ? sizes[v] * tails[v] : Floats{});
  }
}

enum Kind { kIdentity, kRelu, kGelu, kGeluTanh, kSilu, kKinds };

template <class Values>
OPDECK_INLINE void activate(int64_t kind, Values& values) {
  if (kind == kRelu) OPDECK_EACH(v, int(values.size())) values[v] = max(Floats{}, values[v]);
  if (kind == kGelu) apply_gelu(values);
  if (kind == kSilu) apply_silu(values);
  if (kind == kGeluTanh) {  // (1 + tanh(u)) / 2 is the logistic function of 2u
    times_sigmoid(values,
                  [](Floats x) OPDECK_LAMBDA { return x * (1.59576912f + 0.0713548163f * x * x); });
  }
}

inline void check_kind(int64_t kind) {
  OPDECK_CHECK(0 <= kind && kind < kKinds, "there is no activation number ", kind);
}

}  // namespace opdeck::activation
