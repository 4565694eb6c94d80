// Lion's rule on the CPU.
#include "../../_common/optimizers/cpu/operators.h"

namespace opdeck {
namespace {

struct Lion {
  struct Settings {
    double lr, beta1, beta2, weight_decay;
    bool maximize;
  };
  using Arguments = std::tuple<double, double, double, double, bool>;
  static constexpr const char* kNames[] = {"exp_avgs"};
  static constexpr bool kSigned[] = {true}, kNeedsNorms = false;
  static constexpr int kRequired = 1;

  float beta1, gain1, beta2, gain2, keep, descent;

  Lion() = default;
  Lion(const Settings& s, double rate, double)
      : beta1(s.beta1), gain1(1 - s.beta1), beta2(s.beta2), gain2(1 - s.beta2),
        keep(1 - rate * s.weight_decay), descent(-rate) {}

  static bool is_plain(const Settings&) { return true; }

  template <bool>
  OPDECK_INLINE Floats advance(Floats p, Floats g, Floats* moments, bool) const {
    const Floats blend = fma(moments[0], splat(beta1), g * gain1);
    moments[0] = fma(moments[0], splat(beta2), g * gain2);
    // Zero and NaN stay as they are, and all else is clamped to a sign.
    const Floats sign = max(splat(-1), min(splat(1), blend * 0x1p100f * 0x1p100f));
    return fma(sign, splat(descent), p * keep);
  }
};

}  // namespace
}  // namespace opdeck

OPDECK_OPTIMIZER("lion", opdeck::Lion)
