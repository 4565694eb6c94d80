// A step's arithmetic for a run of one parameter's values, on raw pointers.
//
// A rule is a struct, made from its settings, the rate and the step, that has:
//   Settings, Arguments    its settings, and their types as a tuple
//   kNames, kSigned        for each moment
//   kRequired              how many moments it always has
//   kNeedsNorms            see rule.py
//   is_plain(settings)     whether advance<false> will do
//   advance<kExtras>(p, g, moments, has_all)    changes the moments and returns the new value
//   direction(p, moments)  with kNeedsNorms
#pragma once

#include <opdeck/floats.h>

#include <algorithm>
#include <cmath>
#include <iterator>

#include "blocks.h"

namespace opdeck::optimizers {

constexpr int kMostMoments = 3;

// One parameter's tensors. Those that it lacks are null.
enum Role { kParam, kGrad, kMoment, kCompensation = kMoment + kMostMoments, kOffsets, kRoles };
using Pointers = void* [kRoles];

struct Scaling {
  bool maximize, scaled, unscale_grads;
  float grad_scale;
};

template <class Rule>
struct Work {
  Pointers at = {};
  Scaling scaling;
  Rule rule;
  uint32_t step;
  float descent;  // of the second pass
};

// In bytes. Gradients go to the first cache, where a long wait would hold up the other streams.
constexpr int64_t kAhead = 2048, kGradientAhead = 512;

// Calls body(std::integral_constant) for each moment, of which the optional ones need `has_all`.
template <class Rule, int kIndex = 0, class Body>
OPDECK_INLINE void each_moment(bool has_all, Body&& body) {
  if constexpr (kIndex < int(std::size(Rule::kNames))) {
    if (kIndex < Rule::kRequired || has_all) body(std::integral_constant<int, kIndex>{});
    each_moment<Rule, kIndex + 1>(has_all, body);
  }
}

// P, G and S are the types of the parameter, its gradient and its moments. Without kExtras, the
// loop holds only what the usual settings need. `begin` starts a block. A first pass that needs
// norms adds their squares to `squares`.
template <class Rule, class P, class G, class S, bool kExtras, bool kSecondPass>
void update(const Work<Rule>& work, int64_t begin, int64_t end, double* squares) {
  constexpr int kMoments = std::size(Rule::kNames);
  constexpr bool kCoded = std::is_same_v<S, Code>, kSums = Rule::kNeedsNorms && !kSecondPass;
  P* const param = static_cast<P*>(work.at[kParam]);
  P* const rest = static_cast<P*>(work.at[kCompensation]);
  G* const grad = static_cast<G*>(work.at[kGrad]);
  int16_t* const offsets = static_cast<int16_t*>(work.at[kOffsets]);
  S* stored[kMoments];
  OPDECK_EACH(n, kMoments) stored[n] = static_cast<S*>(work.at[kMoment + n]);
  const bool has_all = kExtras && stored[kMoments - 1];
  const Rule rule = work.rule;
  const Scaling scaling = work.scaling;
  const Floats descent = splat(work.descent);
  const uint32_t dither = first_dither(work.step);

  // fp32 sums of squares are moved to doubles before they are long.
  constexpr int64_t kStretch = kCoded ? kBlock : kSums ? 16 * kBlock : int64_t{1} << 40;
  for (int64_t start = begin; start < end; start += kStretch) {
    const int64_t size = std::min(kStretch, end - start);
    alignas(64) float fresh[kMoments][kCoded ? kBlock : kLanes];
    Extent extent[kMoments];
    Window window[kMoments];
    Floats own{}, moved{};
    if constexpr (kCoded) {
      OPDECK_EACH(n, kMoments) window[n] = Window::of(offsets[start / kBlock * kMoments + n]);
    }

    for_each_vector(size, [&](int64_t place, auto count) OPDECK_LAMBDA {
      const int64_t i = start + place;
      // The processor's own prefetching starts afresh on every page of every tensor.
      prefetch(param + i, kAhead);
      Floats p = load(param + i, count), moments[kMoments] = {};
      if (kExtras && rest) p += load(rest + i, count);
      each_moment<Rule>(has_all, [&](auto n) OPDECK_LAMBDA {
        if constexpr (kCoded) {
          moments[n] = decode<Rule::kSigned[n]>(stored[n] + i, window[n], count);
        } else {
          prefetch(stored[n] + i, kAhead);
          moments[n] = load(stored[n] + i, count);
        }
      });
      if constexpr (kSecondPass) {
        p = fma(rule.direction(p, moments), descent, p);
      } else {
        prefetch<Cache::kOnce>(grad + i, kGradientAhead);
        Floats g = load(grad + i, count);
        if constexpr (kExtras) {
          if (scaling.scaled) g /= scaling.grad_scale;
          if (scaling.unscale_grads) store(grad + i, g, count);
          if (scaling.maximize) g = -g;
        }
        p = rule.template advance<kExtras>(p, g, moments, has_all);
        each_moment<Rule>(has_all, [&](auto n) OPDECK_LAMBDA {
          if constexpr (kCoded) {
            store(fresh[n] + place, moments[n]);
            extent[n].add(keep_first(moments[n], count));
          } else {
            store(stored[n] + i, moments[n], count);
          }
        });
      }
      if constexpr (kSums) {
        const Floats direction = keep_first(rule.direction(p, moments), count);
        own = fma(p, p, own), moved = fma(direction, direction, moved);
      } else {
        store(param + i, p, count);
        if (kExtras && rest) {
          const Floats lost = p - round_to<P>(p);
          store(rest + i, lost - lost == 0 ? lost : Floats{}, count);  // an infinity loses nothing
        }
      }
    });

    if constexpr (kSums) squares[0] += sum(own), squares[1] += sum(moved);
    if constexpr (kCoded && !kSecondPass) {
      each_moment<Rule>(has_all, [&](auto n) OPDECK_LAMBDA {  // together, to overlap their waits
        const float* divisor = nullptr;  // see rule.py
        if constexpr (n + 1 < Rule::kRequired) {
          if (Rule::kSigned[n] && !Rule::kSigned[n + 1]) divisor = fresh[n + 1];
        }
        window[n] = window_for<Rule::kSigned[n]>(fresh[n], divisor, size, extent[n]);
      });
      each_moment<Rule>(has_all, [&](auto n) OPDECK_LAMBDA {
        OPDECK_EACH(line, kBlock / 64) prefetch(stored[n] + start, kAhead + 64 * line);
        offsets[start / kBlock * kMoments + n] = window[n].offset();
        encode<Rule::kSigned[n]>(fresh[n], window[n], stored[n] + start, size, dither);
      });
    }
  }
}

}  // namespace opdeck::optimizers
