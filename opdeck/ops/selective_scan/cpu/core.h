// The selective scan as a recurrence, a few channels at a time, whose state stays in the first
// cache.
//
// Vectors run along a channel's state. A token's result is summed within each lane and then across
// the lanes as a tree, so it does not depend on how many tokens the call has.
#pragma once

#include <opdeck/binding.h>

#include "../../_common/activations.h"
#include "../../_common/lane_sums.h"

namespace opdeck::selective_scan {

constexpr int kRows = 4;                       // channels that share each load of B and C
constexpr int kTokens = kLanes == 16 ? 4 : 2;  // tokens that share each load of the state
constexpr int64_t kSpan = 64;                  // tokens whose B and C stay cached for all channels
constexpr int64_t kTokensAhead = 8, kStateAhead = 4096;  // the second is in bytes

// A tensor of any float type, dense along its last dimension. Few of its values are read for each
// that is computed, so choosing the type at each load costs nothing and saves compiling thrice.
struct Values {
  const char* start = nullptr;
  Dtype dtype = Dtype::Float;
  int64_t item_size = 0;
  int64_t strides[3] = {};  // in bytes, of the dimensions before the last

  explicit operator bool() const { return start != nullptr; }

  OPDECK_INLINE const char* at(int64_t column, int64_t i = 0, int64_t j = 0, int64_t k = 0) const {
    return start + i * strides[0] + j * strides[1] + k * strides[2] + column * item_size;
  }
  OPDECK_INLINE Floats read(const char* from, int count) const {
    if (dtype != Dtype::Float) return read_halves(from, count);
    const float* floats = reinterpret_cast<const float*>(from);
    return count == kLanes ? load(floats) : load(floats, count);
  }
  __attribute__((noinline)) Floats read_halves(const char* from, int count) const {
    const Shorts bits =
        count == kLanes ? opdeck::read<Shorts>(from) : opdeck::read<Shorts>(from, count);
    return dtype == Dtype::Half ? from_half(bits) : from_bfloat16(bits);
  }
};

OPDECK_INLINE int lanes_for(int64_t left) {
  return static_cast<int>(std::min<int64_t>(left, kLanes));
}

// log(1 + e) is 2 atanh(e / (2 + e)), whose series keeps a tiny step's precision.
OPDECK_INLINE Floats softplus(Floats x) {
  const Floats e = exp(-abs(x)), z = e / (2 + e);
  const Floats series = polynomial(Several<1>{z * z}, 2.0f / 13,
                                   {2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f})[0];
  return fma(z, series, max(Floats{}, x));
}

// A few tokens' inputs to a block of channels, and their partial results.
struct TokenChunk {
  const float* projections;  // the first token's B, and after it its C
  Floats inputs[kTokens];    // dt * x, for each channel
  Floats steps;              // Mamba's dt, for each channel
  float decays[kTokens];     // Mamba-2's exp(dt * A)
  Floats sums[kTokens][kLanes];
};

struct Scan {
  Values x, dt, A, B, C, D, gate, dt_bias;
  bool has_softplus, is_mamba_1;
  float dt_min, dt_max;
  int64_t tokens, channels, heads, groups, size;
  float* state;
  char* y;
  // `prepare` fills these, in rows of whole vectors.
  float *steps, *decays;  // [batch, tokens, heads]
  float* projections;     // [batch, groups, tokens, B and C, size]

  static int64_t padded(int64_t count) { return divide_up(count, kLanes) * kLanes; }
  // A block's channels share B and C, and in Mamba-2 their decay too.
  int64_t runs() const { return is_mamba_1 ? groups : heads; }
  int64_t blocks_in_run() const { return divide_up(channels / runs(), kLanes); }

  void prepare(int64_t row) const {
    const int64_t sequence = row / tokens, token = row % tokens, width = padded(size);
    for (int64_t head = 0; head < heads; head += kLanes) {
      const int count = lanes_for(heads - head);
      Floats step = dt.read(dt.at(head, sequence, token), count);
      if (dt_bias) step += dt_bias.read(dt_bias.at(head), count);
      if (has_softplus) step = softplus(step);
      step = min(splat(dt_max), max(splat(dt_min), step));
      const int64_t place = row * padded(heads) + head;
      store(steps + place, step);
      if (!is_mamba_1) store(decays + place, exp(step * A.read(A.at(head), count)));
    }
    for (int64_t group = 0; group < groups; ++group) {
      float* to = projections + ((sequence * groups + group) * tokens + token) * 2 * width;
      for (int64_t i = 0; i < size; i += kLanes) {
        const int count = lanes_for(size - i);
        store(to + i, B.read(B.at(i, sequence, token, group), count));
        store(to + width + i, C.read(C.at(i, sequence, token, group), count));
      }
    }
  }

  // Takes kR channels through kT tokens. `row` is the first one's place in its block.
  template <int kR, int kT, bool kIsMamba1>
  OPDECK_INLINE void advance(float* rows, int64_t channel, int row, TokenChunk& chunk) const {
    const int64_t n = size, width = padded(n);
    const float* first = chunk.projections;
    Floats sums[kT][kR] = {};
    for_each_vector(n, [&](int64_t i, auto count) OPDECK_LAMBDA {
      Several<kR> values, kept;
      OPDECK_EACH(r, kR) {
        values[r] = load(rows + r * n + i, count);
        if constexpr (kT == 1) prefetch(rows + r * n + i, kStateAhead);
        if constexpr (kIsMamba1)
          kept[r] = chunk.steps[row + r] * A.read(A.at(i, channel + r), count);
      }
      if constexpr (kIsMamba1) kept = exp(kept);
      OPDECK_EACH(t, kT) {
        const Floats b = load(first + 2 * t * width + i), c = load(first + (2 * t + 1) * width + i);
        OPDECK_EACH(r, kR) {
          const Floats decay = kIsMamba1 ? kept[r] : splat(chunk.decays[t]);
          values[r] = fma(values[r], decay, chunk.inputs[t][row + r] * b);
          sums[t][r] = fma(values[r], c, sums[t][r]);
        }
      }
      OPDECK_EACH(r, kR) store(rows + r * n + i, values[r], count);
    });
    OPDECK_EACH(t, kT)
      OPDECK_EACH(r, kR) chunk.sums[t][row + r] = sums[t][r];
  }

  template <int kT, bool kIsMamba1>
  __attribute__((noinline)) void advance_block(float* rows, int64_t channel, int count,
                                               TokenChunk& chunk) const {
    int row = 0;
    for (; row + kRows <= count; row += kRows) {
      advance<kRows, kT, kIsMamba1>(rows + row * size, channel + row, row, chunk);
    }
    for (; row < count; ++row)
      advance<1, kT, kIsMamba1>(rows + row * size, channel + row, row, chunk);
  }

  void write(int64_t place, Floats values, int count) const {
    with_float_type(x.dtype, [&]<class T>(T) OPDECK_LAMBDA {
      T* to = reinterpret_cast<T*>(y) + place;
      count == kLanes ? store(to, values) : store(to, values, count);
    });
  }

  // Takes a block of channels through the tokens from `begin` to `end`.
  void run(int64_t block, int64_t begin, int64_t end) const {
    const int64_t run_channels = channels / runs(), offset = block % blocks_in_run() * kLanes;
    const int64_t run = block / blocks_in_run() % runs(),
                  sequence = block / blocks_in_run() / runs();
    const int64_t channel = run * run_channels + offset, group = run / (runs() / groups);
    const int count = lanes_for(run_channels - offset);
    float* rows = state + (sequence * channels + channel) * size;
    Floats skip{};
    if (D) skip = is_mamba_1 ? D.read(D.at(channel), count) : splat(D.read(D.at(run), 1)[0]);

    TokenChunk chunk;
    for (auto& sums : chunk.sums) std::fill(sums + count, sums + kLanes, Floats{});
    for (int64_t token = begin; token < end;) {
      const int taken = !is_mamba_1 && token + kTokens <= end ? kTokens : 1;
      const int64_t row = sequence * tokens + token;
      chunk.projections =
          projections + ((sequence * groups + group) * tokens + token) * 2 * padded(size);
      Floats given[kTokens];
      for (int t = 0; t < taken; ++t) {
        const char* from = x.at(channel, sequence, token + t);
        prefetch(from, kTokensAhead * x.strides[1]);
        prefetch(y, ((row + t + kTokensAhead) * channels + channel) * x.item_size);
        given[t] = x.read(from, count);
        const int64_t place = (row + t) * padded(heads);
        chunk.steps = is_mamba_1 ? load(steps + place + channel, count) : splat(steps[place + run]);
        chunk.inputs[t] = chunk.steps * given[t];
        if (!is_mamba_1) chunk.decays[t] = decays[place + run];
      }
      if (is_mamba_1) {
        advance_block<1, true>(rows, channel, count, chunk);
      } else if (taken == 1) {
        advance_block<1, false>(rows, channel, count, chunk);
      } else {
        advance_block<kTokens, false>(rows, channel, count, chunk);
      }
      for (int t = 0; t < taken; ++t, ++token) {
        Floats result = sum_each(chunk.sums[t]);
        if (D) result = fma(given[t], skip, result);
        if (gate) {
          Several<1> gates{gate.read(gate.at(channel, sequence, token), count)};
          activation::apply_silu(gates);
          result *= gates[0];
        }
        write((row + t) * channels + channel, result, count);
      }
    }
  }
};

}  // namespace opdeck::selective_scan
