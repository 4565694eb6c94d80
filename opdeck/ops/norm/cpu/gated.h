// The gated RMS norm's arithmetic for one group of a row, on raw pointers.
#pragma once

#include <opdeck/exp.h>

#include "core.h"

namespace opdeck::norm {

struct Gating {
  float eps;
  bool is_first;    // the gate comes before the norm, and so counts in its mean
  bool is_sigmoid;  // or else SiLU
};

template <class T>
__attribute__((noinline)) void times_gate(const T* x, const T* gate, float* to, int64_t n,
                                          bool is_sigmoid) {
  for_several_vectors(n, [&](int64_t i, auto powers, auto count) OPDECK_LAMBDA {
    OPDECK_EACH(v, int(powers.size())) powers[v] = -load(gate + i + v * kLanes, count);
    powers = exp(powers);
    OPDECK_EACH(v, int(powers.size())) {
      const int64_t at = i + v * kLanes;
      const Floats share = (is_sigmoid ? splat(1) : load(gate + at, count)) / (1 + powers[v]);
      store(to + at, load(x + at, count) * share, count);
    }
  });
}

// `gated` is working memory for `n` values.
template <class T, class P>
void gated_group(const T* x, const T* gate, const P* weight, T* y, int64_t n, Gating how,
                 float* gated) {
  times_gate(x, gate, gated, n, how.is_sigmoid);
  const Means m = how.is_first ? means_around(gated, n, 0) : means_around(x, n, 0);
  const float rstd = 1 / __builtin_sqrtf(m.second + how.eps);
  for_each_vector(n, [&](int64_t i, auto count) OPDECK_LAMBDA {
    const Floats normed = load(gated + i, count) * rstd;
    store(y + i, weight ? normed * load(weight + i, count) : normed, count);
  });
}

}  // namespace opdeck::norm
