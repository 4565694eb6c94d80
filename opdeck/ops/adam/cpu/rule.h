// Adam's rule on the CPU. _common/optimizers/cpu/loop.h describes what a rule must have.
#pragma once

#include <opdeck/simd.h>

#include <cmath>
#include <tuple>

namespace opdeck {

struct Adam {
  struct Settings {
    double lr, beta1, beta2, eps, weight_decay;
    bool decoupled, maximize, bias_correction;
  };
  using Arguments = std::tuple<double, double, double, double, double, bool, bool, bool>;
  static constexpr const char* kNames[] = {"exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs"};
  static constexpr bool kSigned[] = {true, false, false}, kNeedsNorms = false;
  static constexpr int kRequired = 2;

  float pull, beta2, gain2, eps, coupled, keep, descent, inverse_deviation;
  bool from_grad;  // interpolating from the nearer end is exact when beta1 is 0 or 1

  Adam() = default;
  Adam(const Settings& s, double rate, double step) : from_grad(s.beta1 <= 0.5) {
    pull = from_grad ? -s.beta1 : 1 - s.beta1;
    beta2 = s.beta2, gain2 = 1 - s.beta2, eps = s.eps;
    coupled = s.decoupled ? 0 : s.weight_decay;
    keep = s.decoupled ? 1 - rate * s.weight_decay : 1;
    descent = s.bias_correction ? -rate / (1 - std::pow(s.beta1, step)) : -rate;
    inverse_deviation = s.bias_correction ? 1 / std::sqrt(1 - std::pow(s.beta2, step)) : 1;
  }

  static bool is_plain(const Settings& s) { return s.beta1 > 0.5 && (s.decoupled || !s.weight_decay); }

  template <bool kExtras>
  OPDECK_INLINE Floats advance(Floats p, Floats g, Floats* moments, bool is_amsgrad) const {
    if (kExtras && coupled != 0) g = fma(p, splat(coupled), g);
    const Floats m = moments[0] = fma(g - moments[0], splat(pull), kExtras && from_grad ? g : moments[0]);
    Floats v = moments[1] = fma(gain2 * g, g, moments[1] * beta2);
    if (is_amsgrad) v = moments[2] = moments[2] == moments[2] ? max(moments[2], v) : moments[2];
    return fma(m / fma(sqrt(v), splat(inverse_deviation), splat(eps)), splat(descent), p * keep);
  }
};

}  // namespace opdeck
