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

// The 8-bit format of blocks.py.
struct Code {
  uint8_t bits;
};
constexpr int kBlock = 256, kDropped = 20;
constexpr uint32_t kLow = (1u << kDropped) - 1, kByStep = 648055, kByPlace = 791547;

template <bool kSigned, class Count>
OPDECK_INLINE Floats decode(const Code* from, uint32_t offset, Count count) {
  const Uints code = widen(read<Bytes>(from, count));
  if constexpr (!kSigned) return (Floats)((code + offset) << kDropped);
  const Uints size = code & 127u;
  return (Floats)(size == 0 ? Uints{} : (size + offset) << kDropped | (code >> 7) << 31);
}

OPDECK_INLINE Ints magnitude(Floats v) { return min((Ints)abs(v), Ints{} + 0x7fc00000); }

// Writes n codes of a block whose largest magnitude is in `largest`, and returns its offset.
template <bool kSigned>
OPDECK_INLINE int16_t encode(const float* values, Ints largest, Code* to, int n, uint32_t step) {
  const int top = (max_of_lanes(min(largest, Ints{} + 0x7fc00000))[0] + kLow) >> kDropped;
  const int offset = std::max(top - (kSigned ? 127 : 255), 0);
  Uints dither = (Uints)lane_numbers() * kByPlace + step * kByStep;
  const auto next = [&](int64_t i) OPDECK_LAMBDA {
    const Floats v = load(values + i);
    const Ints code = max(((magnitude(v) + (Ints)(dither & kLow)) >> kDropped) - offset, Ints{});
    dither += kLanes * kByPlace;
    return (Uints)(kSigned ? code | ((v < 0) & 128) : code);
  };
  int64_t i = 0;
#if defined(__AVX2__) && !defined(__AVX512F__)
  for (; i + 32 <= n; i += 32) {  // to narrow four vectors costs as much as to narrow one
    const __m256i a = (__m256i)next(i), b = (__m256i)next(i + 8);
    const __m256i c = (__m256i)next(i + 16), d = (__m256i)next(i + 24);
    const __m256i bytes = _mm256_packus_epi16(_mm256_packus_epi32(a, b), _mm256_packus_epi32(c, d));
    write(to + i, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
#endif
  for_each_vector(n - i, [&](int64_t j, auto count) OPDECK_LAMBDA {
    write(to + i + j, low_bytes(next(i + j)), count);
  });
  return offset;
}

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

  // fp32 sums of squares are moved to doubles before they are long.
  constexpr int64_t kStretch = kCoded ? kBlock : kSums ? 16 * kBlock : int64_t{1} << 40;
  for (int64_t start = begin; start < end; start += kStretch) {
    const int64_t size = std::min(kStretch, end - start);
    alignas(64) float fresh[kMoments][kCoded ? kBlock : kLanes];
    Ints largest[kMoments] = {};
    uint32_t offset[kMoments] = {};
    Floats own{}, moved{};
    if constexpr (kCoded) OPDECK_EACH(n, kMoments) offset[n] = offsets[start / kBlock * kMoments + n];

    for_each_vector(size, [&](int64_t place, auto count) OPDECK_LAMBDA {
      const int64_t i = start + place;
      // The processor's own prefetching starts afresh on every page of every tensor.
      prefetch(param + i, kAhead);
      Floats p = load(param + i, count), moments[kMoments] = {};
      if (kExtras && rest) p += load(rest + i, count);
      each_moment<Rule>(has_all, [&](auto n) OPDECK_LAMBDA {
        if constexpr (kCoded) {
          moments[n] = decode<Rule::kSigned[n]>(stored[n] + i, offset[n], count);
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
            largest[n] = max(largest[n], (Ints)abs(keep_first(moments[n], count)));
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
      each_moment<Rule>(has_all, [&](auto n) OPDECK_LAMBDA {
        OPDECK_EACH(line, kBlock / 64) prefetch(stored[n] + start, kAhead + 64 * line);
        offsets[start / kBlock * kMoments + n] =
            encode<Rule::kSigned[n]>(fresh[n], largest[n], stored[n] + start, size, work.step);
      });
    }
  }
}

}  // namespace opdeck::optimizers
