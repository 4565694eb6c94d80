// LAMB's rule on the CPU.
#include "../../_common/optimizers/cpu/operators.h"

namespace opdeck {
namespace {

struct Lamb {
  struct Settings {
    double lr, beta1, beta2, eps, inner_eps, weight_decay, min_ratio, max_ratio;
    bool maximize, bias_correction;
    Tensor squares;
    int64_t passes;
  };
  using Arguments = std::tuple<double, double, double, double, double, double, double, double, bool,
                               bool, Tensor, int64_t>;
  static constexpr const char* kNames[] = {"exp_avgs", "exp_avg_sqs"};
  static constexpr bool kSigned[] = {true, false}, kNeedsNorms = true;
  static constexpr int kRequired = 2;

  float beta1, gain1, beta2, gain2, eps, inner_eps, decay, correction1, correction2;

  Lamb() = default;
  Lamb(const Settings& s, double, double step)
      : beta1(s.beta1), gain1(1 - s.beta1), beta2(s.beta2), gain2(1 - s.beta2), eps(s.eps),
        inner_eps(s.inner_eps), decay(s.weight_decay),
        correction1(s.bias_correction ? 1 / (1 - std::pow(s.beta1, step)) : 1),
        correction2(s.bias_correction ? 1 / (1 - std::pow(s.beta2, step)) : 1) {}

  static bool is_plain(const Settings&) { return true; }

  template <bool>
  OPDECK_INLINE Floats advance(Floats p, Floats g, Floats* moments, bool) const {
    moments[0] = fma(moments[0], splat(beta1), g * gain1);
    moments[1] = fma(gain2 * g, g, moments[1] * beta2);
    return p;
  }

  OPDECK_INLINE Floats direction(Floats p, const Floats* moments) const {
    const Floats deviation = sqrt(fma(moments[1], splat(correction2), splat(inner_eps))) + eps;
    return fma(moments[0] / deviation, splat(correction1), p * decay);
  }
};

}  // namespace
}  // namespace opdeck

OPDECK_OPTIMIZER("lamb", opdeck::Lamb)
