// Adagrad's rule on the CPU. _common/optimizers/cpu/loop.h describes what a rule must have.
#pragma once

#include <opdeck/simd.h>

#include <cmath>
#include <tuple>

namespace opdeck {

struct Adagrad {
  struct Settings {
    double lr, lr_decay, eps, weight_decay;
    bool maximize;
  };
  using Arguments = std::tuple<double, double, double, double, bool>;
  static constexpr const char* kNames[] = {"sums"};
  static constexpr bool kSigned[] = {false}, kNeedsNorms = false;
  static constexpr int kRequired = 1;

  float eps, decay, descent;

  Adagrad() = default;
  Adagrad(const Settings& s, double rate, double step)
      : eps(s.eps), decay(s.weight_decay), descent(-rate / (1 + (step - 1) * s.lr_decay)) {}

  static bool is_plain(const Settings& s) { return !s.weight_decay; }

  template <bool kExtras>
  OPDECK_INLINE Floats advance(Floats p, Floats g, Floats* moments, bool) const {
    if (kExtras && decay != 0) g = fma(p, splat(decay), g);
    moments[0] = fma(g, g, moments[0]);
    return fma(g / (sqrt(moments[0]) + eps), splat(descent), p);
  }
};

}  // namespace opdeck
