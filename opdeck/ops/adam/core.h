// Adam's arithmetic for a run of values, on raw pointers.
#pragma once

#include <opdeck/floats.h>

#include <cmath>

namespace opdeck::adam {

struct Options {
  double lr, beta1, beta2, eps, weight_decay;
  bool decoupled, maximize, bias_correction;
  bool scaled, unscale_grads;
  float grad_scale;
};

// The factors that depend on a tensor's own count of steps.
struct Correction {
  float step_size, inverse_deviation;
};

inline Correction correction_at(double step, const Options& o) {
  if (!o.bias_correction) return {static_cast<float>(o.lr), 1.0f};
  return {static_cast<float>(o.lr / (1 - std::pow(o.beta1, step))),
          static_cast<float>(1 / std::sqrt(1 - std::pow(o.beta2, step)))};
}

// One parameter's tensors, in the operator's order. The last two may be null.
enum Role { kParam, kGrad, kFirst, kSecond, kMaxSecond, kCompensation, kRoles };
using Pointers = void* [kRoles];

// In bytes. Gradients go to the first cache, where a long wait would hold up the other streams.
constexpr int64_t kAhead = 2048, kGradientAhead = 512;

// P, G and S are the types of the parameter, its gradient and its moments. Without kExtras, the
// loop holds only what plain AdamW needs.
template <class P, class G, class S, bool kExtras>
void update(const Pointers& at, int64_t begin, int64_t end, const Options& o, Correction c) {
  P *const param = static_cast<P*>(at[kParam]), *const rest = static_cast<P*>(at[kCompensation]);
  G* const grad = static_cast<G*>(at[kGrad]);
  S *const first = static_cast<S*>(at[kFirst]), *const second = static_cast<S*>(at[kSecond]);
  S* const max_second = static_cast<S*>(at[kMaxSecond]);

  const bool scaled = o.scaled, unscale_grads = o.unscale_grads, maximize = o.maximize;
  const bool coupled = !o.decoupled && o.weight_decay != 0;
  // Interpolating from the nearer end is exact when beta1 is 0 or 1.
  const bool from_grad = kExtras && o.beta1 <= 0.5;
  const Floats pull = splat(from_grad ? -o.beta1 : 1 - o.beta1);
  const Floats keep = splat(o.decoupled ? 1 - o.lr * o.weight_decay : 1);
  const Floats beta2 = splat(o.beta2), gain2 = splat(1 - o.beta2), eps = splat(o.eps);
  const Floats decay = splat(o.weight_decay), grad_scale = splat(o.grad_scale);
  const Floats descent = splat(-c.step_size), inverse_deviation = splat(c.inverse_deviation);

  for_each_vector(end - begin, [&](int64_t offset, auto count) OPDECK_LAMBDA {
    const int64_t i = begin + offset;
    // The processor's own prefetching starts afresh on every page of every tensor.
    prefetch(param + i, kAhead), prefetch<Cache::kOnce>(grad + i, kGradientAhead);
    prefetch(first + i, kAhead), prefetch(second + i, kAhead);
    Floats p = load(param + i, count), g = load(grad + i, count);
    Floats m = load(first + i, count), v = load(second + i, count);
    if constexpr (kExtras) {
      if (rest) p += load(rest + i, count);
      if (scaled) g /= grad_scale;
      if (unscale_grads) store(grad + i, g, count);
      if (maximize) g = -g;
      if (coupled) g = fma(p, decay, g);
    }
    m = fma(g - m, pull, from_grad ? g : m);
    v = fma(gain2 * g, g, v * beta2);
    store(first + i, m, count);
    store(second + i, v, count);
    if (kExtras && max_second) {
      const Floats highest = load(max_second + i, count);
      v = highest == highest ? max(highest, v) : highest;
      store(max_second + i, v, count);
    }
    p = fma(m / fma(sqrt(v), inverse_deviation, eps), descent, p * keep);
    store(param + i, p, count);
    if (kExtras && rest) {
      const Floats lost = p - round_to<P>(p);
      store(rest + i, lost - lost == 0 ? lost : Floats{}, count);  // an infinity loses nothing
    }
  });
}

inline bool needs_extras(const Pointers& at, const Options& o) {
  return at[kMaxSecond] || at[kCompensation] || o.scaled || o.maximize || o.beta1 <= 0.5 ||
         (!o.decoupled && o.weight_decay != 0);
}

}  // namespace opdeck::adam
