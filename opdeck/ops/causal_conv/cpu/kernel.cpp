// The causal depthwise convolution on the CPU. Vectors run along the channels, and each result is
// summed tap by tap, so a token's result does not depend on how many tokens the call has.
#include <opdeck/transpose.h>

#include "../../_common/activations.h"
#include "../../_common/in_place.h"

namespace opdeck::causal_conv {
namespace {

constexpr int kMaxTaps = 16;
constexpr int kUnit = 64;    // channels in a thread's item
constexpr int kBlock = 256;  // channels whose taps and latest inputs stay in the first cache
constexpr int kTokensAhead = 4;

using Columns = float[kMaxTaps][kBlock];

// Leaves the even lanes of a and b joined in a, and the odd ones in b.
template <int... kLane>
OPDECK_INLINE void unzip(Floats& a, Floats& b, std::integer_sequence<int, kLane...>) {
  const Floats even = pick<(2 * kLane)...>(a, b);
  b = pick<(2 * kLane + 1)...>(a, b);
  a = even;
}

// Transposes the last `wanted` columns of `count` rows of `width` values.
template <class T>
void read_columns(const T* rows, int64_t count, int64_t width, int wanted, Columns& columns) {
  int64_t done = 0;
  for (; width == 4 && done + kLanes <= count; done += kLanes) {  // nearly every model's width
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
    Floats v[4];
    OPDECK_EACH(i, 4) v[i] = load(rows + 4 * done + i * kLanes);
    unzip(v[0], v[1], lanes), unzip(v[2], v[3], lanes);
    unzip(v[0], v[2], lanes), unzip(v[1], v[3], lanes);
    OPDECK_EACH(i, 4) {
      if (i >= 4 - wanted) store(columns[i - (4 - wanted)] + done, v[i]);
    }
  }
  for (int column = 0; column < wanted; ++column) {
    T gathered[kBlock];
    const T* from = rows + (width - wanted + column);
    for (int64_t row = done; row < count; ++row) gathered[row] = from[row * width];
    convert(gathered + done, columns[column] + done, count - done);
  }
}

template <class T>
struct Convolution {
  const T *x, *weight, *bias;
  T *state, *y;
  int64_t tokens, channels, x_stride, state_length;
  int taps;
  bool has_silu;

  // For `n` channels of one sequence, from `first` on.
  void run(int64_t sequence, int64_t first, int64_t n) const {
    const T* xs = x + sequence * tokens * x_stride + first;
    T* ys = y + sequence * tokens * channels + first;
    T* past = state + (sequence * channels + first) * state_length;
    alignas(64) Columns weights, inputs;
    read_columns(weight + first * taps, n, taps, taps, weights);
    read_columns(past, n, state_length, taps - 1, inputs);
    float* window[kMaxTaps];  // the inputs of each tap, oldest first
    for (int tap = 0; tap < taps; ++tap) window[tap] = inputs[tap];
    for (int64_t token = 0; token < tokens; ++token) {
      convolve(xs + token * x_stride, bias ? bias + first : nullptr, weights, window,
               ys + token * channels, n);
      float* oldest = window[0];
      for (int tap = 1; tap < taps; ++tap) window[tap - 1] = window[tap];
      window[taps - 1] = oldest;
    }
    update_state(xs, past, n);
  }

  OPDECK_INLINE void convolve(const T* from, const T* biases, const Columns& weights,
                              float* const* window, T* to, int64_t n) const {
    const int last = taps - 1;
    // Rows lie too far apart for the hardware prefetcher.
    const int64_t x_ahead = kTokensAhead * x_stride * sizeof(T);
    const int64_t y_ahead = kTokensAhead * channels * sizeof(T);
    const bool looks_ahead = tokens > kTokensAhead;
    for_several_vectors(n, [&](int64_t i, auto sums, auto count) OPDECK_LAMBDA {
      constexpr int kVectors = sums.size();
      OPDECK_EACH(v, kVectors) {
        const int64_t at = i + v * kLanes;
        if (looks_ahead && v * kLanes * sizeof(T) % 64 == 0) {
          prefetch(from + at, x_ahead), prefetch(to + at, y_ahead);
        }
        const Floats newest = load(from + at, count);
        store(window[last] + at, newest);
        sums[v] = fma(newest, load(weights[last] + at, count),
                      biases ? load(biases + at, count) : Floats{});
      }
      for (int tap = 0; tap < last; ++tap) {
        OPDECK_EACH(v, kVectors) {
          const int64_t at = i + v * kLanes;
          sums[v] = fma(load(window[tap] + at, count), load(weights[tap] + at, count), sums[v]);
        }
      }
      if (has_silu) activation::apply_silu(sums);
      OPDECK_EACH(v, kVectors) store(to + i + v * kLanes, sums[v], count);
    });
  }

  // Shifts all the channels' rows with one memmove. What spills into a neighbour is then
  // overwritten.
  void update_state(const T* xs, T* past, int64_t n) const {
    const int64_t fresh = std::min(tokens, state_length);
    if (fresh < state_length)
      std::memmove(past, past + fresh, (n * state_length - fresh) * sizeof(T));
    for (int64_t age = 1; age <= fresh; ++age) {
      const T* from = xs + (tokens - age) * x_stride;
      for (int64_t channel = 0; channel < n; ++channel)
        past[(channel + 1) * state_length - age] = from[channel];
    }
  }
};

Tensor causal_conv_(Tensor input, Tensor weight, OptionalTensor bias, bool silu, Tensor state) {
  check_floats(input, "x");
  const Dtype dtype = input.scalar_type();
  check_dtype(weight, dtype, "weight");
  if (bias) check_dtype(*bias, dtype, "bias");
  check_dtype(state, dtype, "state");
  OPDECK_CHECK(input.dim() == 3, "x must have three dimensions, not ", describe(input.sizes()));
  OPDECK_CHECK(weight.dim() == 2, "weight must have two dimensions, not ",
               describe(weight.sizes()));
  const int64_t batch = input.size(0), tokens = input.size(1), channels = input.size(2);
  const int64_t taps = weight.size(1);
  OPDECK_CHECK(0 < taps && taps <= kMaxTaps, "weight must have from 1 to ", kMaxTaps, " taps, not ",
               taps);
  check_shape(weight, {channels, taps}, "weight");
  if (bias) check_shape(*bias, Shape(channels), "bias");
  const int64_t state_length = std::max<int64_t>(state.dim() == 3 ? state.size(2) : 0, taps - 1);
  check_shape(state, {batch, channels, state_length}, "state");
  check_writable(state, "state");

  Tensor output = empty(input.sizes(), dtype);
  if (output.numel() == 0) return output;
  const Rows x(input, "x");
  weight = contiguous(weight);
  if (bias) bias = contiguous(*bias);
  update_in_place(state, dtype, [&](const Tensor& dense) {
    with_float_type(dtype, [&]<class T>(T) {
      const Convolution<T> work{x.data<T>(),
                                data<T>(weight),
                                data<T>(bias),
                                mutable_data<T>(dense),
                                mutable_data<T>(output),
                                tokens,
                                channels,
                                x.stride,
                                state_length,
                                static_cast<int>(taps),
                                silu};
      const int64_t units = divide_up(channels, kUnit);
      launch(batch * units, grain_for(kUnit * (tokens + taps)), [=](int64_t begin, int64_t end) {
        while (begin < end) {
          const int64_t first = begin % units * kUnit;
          const int64_t n = std::min({int64_t{kBlock}, (end - begin) * kUnit, channels - first});
          work.run(begin / units, first, n);
          begin += divide_up(n, kUnit);
        }
      });
    });
  });
  return output;
}

}  // namespace
}  // namespace opdeck::causal_conv

OPDECK_KERNELS(m) { m.impl("causal_conv_", TORCH_BOX(&opdeck::causal_conv::causal_conv_)); }
