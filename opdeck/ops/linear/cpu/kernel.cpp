// The linear operators on the CPU: outputs and threads around product.h.
#include "checks.h"
#include "product.h"
#include "transposed.h"

namespace opdeck::linear {
namespace {

// So many bytes of rounded input stay in the second-level cache while the weights stream past.
constexpr int64_t kInputBytes = 512 << 10, kMinRowsPerThread = 96;

int64_t rows_in_cache(const Format& format) {
  const int64_t rows = kInputBytes / (runs_of(format) * sizeof(InputRun));
  return std::clamp<int64_t>(rows / kMaxRows * kMaxRows, kMinRowsPerThread, kPanelRows);
}

struct Layer {
  const uint8_t* packed;
  const float* bias;
  int64_t out_features;
  Plan plan;

  Layer(const Weight& weight, const OptionalTensor& added)
      : packed(data<uint8_t>(weight.tensor)),
        bias(data<float>(added)),
        out_features(weight.out_features),
        plan(weight.format) {}

  int64_t panels() const { return divide_up(out_features, kMaxColumns); }
};

// The layers' inputs must lie in the same blocks.
template <class Layers>
Tensor multiply(const Tensor& input, const Layers& layers) {
  const Format format = layers[0].plan.format;
  const Rows x = checked_input(input, format.in_features, "x");
  int64_t width = 0, panels = 0;
  for (const Layer& layer : layers) width += layer.out_features, panels += layer.panels();
  Tensor output = empty(with_last(input.sizes(), width), input.scalar_type());
  if (!x.count) return output;

  // With many rows, each thread starts on its own part of them. With few, the threads divide the
  // weights instead. Either way, a thread that finishes early steals work from the others.
  const int64_t parts = std::clamp<int64_t>(x.count / kMinRowsPerThread, 1, thread_count());
  const int64_t passes = divide_up(x.count, parts * rows_in_cache(format)), stride = x.stride;
  const int64_t each = divide_up(divide_up(x.count, parts * passes), kMaxRows) * kMaxRows;
  const int64_t at_once = std::min(x.count, parts * each);
  const Scratch<InputRun> scratch(at_once * runs_of(format));
  const Inputs inputs{scratch.get(), at_once};

  with_float_type(input.scalar_type(), [&]<class T>(T) {
    for (int64_t first = 0; first < x.count; first += at_once) {
      const int64_t rows = std::min(at_once, x.count - first);
      const T* xs = x.data<T>() + first * stride;
      T* ys = mutable_data<T>(output) + first * width;
      launch(rows, grain_for(4 * x.width), [=](int64_t begin, int64_t end) {
        for (int64_t r = begin; r < end; ++r)
          round_row(xs + r * stride, format, inputs.from_row(r));
      });
      const int64_t grain = grain_for(std::min(rows, each) * x.width * kMaxColumns / 2);
      launch_balanced(divide_up(rows, each) * panels, grain, [=](int64_t begin, int64_t end) {
        for (int64_t row = begin / panels * each, p = begin % panels; begin < end; ++begin) {
          const Layer* layer = layers.data();
          T* y = ys + row * width;
          int64_t own = p;
          for (; own >= layer->panels(); own -= layer++->panels()) y += layer->out_features;
          const int64_t column = own * kMaxColumns;
          const int columns = std::min<int64_t>(kMaxColumns, layer->out_features - column);
          const float* bias = layer->bias ? layer->bias + column : nullptr;
          multiply_panel(inputs.from_row(row), std::min(each, rows - row),
                         layer->packed + own * kMaxTiles * layer->plan.tile_bytes, layer->plan,
                         Results<T>{y + column, width, nullptr, bias, columns});
          if (++p == panels) p = 0, row += each;
        }
      });
    }
  });
  return output;
}

Tensor linear(const Tensor& x, const Weight& weight, const OptionalTensor& bias) {
  const OptionalTensor added = checked_bias(bias, weight.out_features);
  return multiply(x, std::array{Layer(weight, added)});
}

Tensor linears(const Tensor& x, const std::vector<Weight>& weights,
               const std::vector<Tensor>& biases) {
  std::vector<OptionalTensor> added(biases.begin(), biases.end());
  added.resize(weights.size());
  std::vector<Layer> layers;
  for (size_t i = 0; i < weights.size(); ++i) {
    added[i] = checked_bias(added[i], weights[i].out_features);
    layers.emplace_back(weights[i], added[i]);
  }
  return multiply(x, layers);
}

Tensor rows_of(const Weight& weight, Tensor indices, Dtype dtype) {
  check_indices(indices, "indices"), check_floats(dtype, "dtype");
  indices = contiguous(indices, Dtype::Long);
  const Format format = weight.format;
  const uint8_t* packed = data<uint8_t>(weight.tensor);
  const int64_t *rows = data<int64_t>(indices), count = indices.numel();
  launch([rows, count, end = weight.out_features] { check_range(rows, count, end); });
  std::vector<int64_t> shape(indices.sizes().begin(), indices.sizes().end());
  shape.push_back(format.in_features);
  Tensor output = empty(shape, dtype);
  with_float_type(dtype, [&]<class T>(T) {
    T* y = mutable_data<T>(output);
    launch(count, grain_for(format.in_features), [=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        dequantize_row(packed, rows[i], format, y + i * format.in_features);
      }
    });
  });
  return output;
}

Tensor transposed(const Tensor& grad, const Weight& weight) {
  const Format format = weight.format;
  const Rows given = checked_input(grad, weight.out_features, "grad");
  Tensor output = empty(with_last(grad.sizes(), format.in_features), grad.scalar_type());
  if (!given.count) return output;
  const Rows g(contiguous(given.tensor, Dtype::Float), "grad");
  const float* values = g.data<float>();
  const uint8_t* packed = data<uint8_t>(weight.tensor);
  const int64_t strips = divide_up(format.blocks_in_row, kStripBlocks);
  const int64_t each = divide_up(divide_up(g.count, divide_up(g.count, kStripRows)), 2) * 2;
  const int64_t grain = grain_for(each * weight.out_features);
  with_float_type(grad.scalar_type(), [&]<class T>(T) {
    T* y = mutable_data<T>(output);
    launch_balanced(divide_up(g.count, each) * strips, grain, [&](int64_t at, int64_t end) {
      for (; at < end; ++at) {
        const int64_t row = at / strips * each;
        multiply_strip(values + row * g.stride, g.stride, std::min(each, g.count - row), packed,
                       weight.out_features, at % strips * kStripBlocks, format,
                       y + row * format.in_features);
      }
    });
  });
  return output;
}

// Some rows that one expert takes, from the `first` in the sorted order on.
struct Batch {
  int64_t expert, first, rows;
};

// Sorts the choices by expert into `order`, and fills `batches`, the unused ones with no rows.
void sort_choices(const int64_t* chosen, int64_t count, int64_t experts, int64_t longest,
                  int64_t* order, Batch* batches, int64_t max_batches) {
  check_range(chosen, count, experts);
  std::vector<int64_t> next(experts);
  for (int64_t i = 0; i < count; ++i) ++next[chosen[i]];
  std::fill_n(batches, max_batches, Batch{});
  for (int64_t expert = 0, first = 0; expert < experts; ++expert) {
    const int64_t end = first + std::exchange(next[expert], first);
    for (; first < end; first += batches++->rows) {
      *batches = {expert, first, std::min(longest, end - first)};
    }
  }
  for (int64_t i = 0; i < count; ++i) order[next[chosen[i]]++] = i;
}

Tensor by_experts(const Tensor& input, const Weight& stack, Tensor choices) {
  const Plan plan(stack.format);
  const int64_t in_features = plan.format.in_features, out_features = stack.out_features;
  const Rows x = checked_input(input, in_features, "x");
  check_indices(choices, "choices");
  OPDECK_CHECK(choices.dim() == 2 && input.dim() == 3 && input.size(0) == choices.size(0) &&
                   (input.size(1) == 1 || input.size(1) == choices.size(1)),
               "x must have one row for each token or for each of its choices, not ",
               describe(input.sizes()), " for ", describe(choices.sizes()));
  Tensor output = empty({choices.size(0), choices.size(1), out_features}, input.scalar_type());
  const int64_t count = choices.numel();
  if (!count) return output;

  choices = contiguous(choices, Dtype::Long);
  const uint8_t* packed = data<uint8_t>(stack.tensor);
  const int64_t *chosen = data<int64_t>(choices), repeats = count / x.count, stride = x.stride;
  const int64_t experts = stack.tensor.size(0), tiles = stack.tiles();
  const int64_t longest = rows_in_cache(plan.format), panels = divide_up(out_features, kMaxColumns);
  // The choices change at each replay of a graph, so the work is laid out for the worst case.
  const int64_t max_batches = std::clamp<int64_t>(experts, 1, count) + count / longest;
  const int64_t runs = count * runs_of(plan.format);
  const Scratch<char> scratch(runs * sizeof(InputRun) + max_batches * sizeof(Batch) +
                              count * sizeof(int64_t));
  const Inputs inputs{reinterpret_cast<InputRun*>(scratch.get()), count};
  Batch* batches = reinterpret_cast<Batch*>(inputs.first + runs);
  int64_t* order = reinterpret_cast<int64_t*>(batches + max_batches);
  launch([=] { sort_choices(chosen, count, experts, longest, order, batches, max_batches); });
  with_float_type(input.scalar_type(), [&]<class T>(T) {
    const T* xs = x.data<T>();
    T* ys = mutable_data<T>(output);
    launch(count, grain_for(4 * in_features), [=](int64_t at, int64_t end) {
      for (; at < end; ++at) {
        round_row(xs + order[at] / repeats * stride, plan.format, inputs.from_row(at));
      }
    });
    const int64_t grain = grain_for(divide_up(count, max_batches) * in_features * kMaxColumns / 2);
    launch_balanced(max_batches * panels, grain, [=](int64_t at, int64_t end) {
      for (; at < end; ++at) {
        const Batch batch = batches[at / panels];
        const int64_t column = at % panels * kMaxColumns;
        const int columns = std::min<int64_t>(kMaxColumns, out_features - column);
        multiply_panel(
            inputs.from_row(batch.first), batch.rows,
            packed + (batch.expert * tiles + column / kTile) * plan.tile_bytes, plan,
            Results<T>{ys + column, out_features, order + batch.first, nullptr, columns});
      }
    });
  });
  return output;
}

// The operators on tiles.

Tensor quantized_linear(Tensor x, Tensor weight, OptionalTensor bias, int64_t out_features,
                        int64_t in_features, int64_t bits, int64_t group_size) {
  return linear(x, in_tiles(weight, weight, out_features, in_features, bits, group_size), bias);
}

Tensor quantized_linears(Tensor x, std::vector<Tensor> weights, std::vector<Tensor> biases,
                         std::vector<int64_t> out_features, int64_t in_features, int64_t bits,
                         int64_t group_size) {
  check_counts(weights.size(), biases.size(), out_features.size());
  std::vector<Weight> checked;
  for (size_t i = 0; i < weights.size(); ++i) {
    checked.push_back(
        in_tiles(weights[i], weights[0], out_features[i], in_features, bits, group_size));
  }
  return linears(x, checked, biases);
}

Tensor weight_rows(Tensor weight, Tensor indices, Dtype dtype, int64_t out_features,
                   int64_t in_features, int64_t bits, int64_t group_size) {
  return rows_of(in_tiles(weight, weight, out_features, in_features, bits, group_size), indices,
                 dtype);
}

Tensor transposed_linear(Tensor grad, Tensor weight, int64_t out_features, int64_t in_features,
                         int64_t bits, int64_t group_size) {
  return transposed(grad, in_tiles(weight, weight, out_features, in_features, bits, group_size));
}

Tensor expert_linear(Tensor x, Tensor weight, Tensor choices, int64_t out_features,
                     int64_t in_features, int64_t bits, int64_t group_size) {
  const Weight stack = in_tiles(weight, weight, out_features, in_features, bits, group_size, true);
  return by_experts(x, stack, choices);
}

// The same operators on compact tiles.

Tensor compact_linear(Tensor x, Tensor weight, OptionalTensor bias, int64_t out_features,
                      int64_t in_features, int64_t bits, int64_t group_size, int64_t levels,
                      int64_t scales) {
  return linear(x, in_compact(weight, out_features, in_features, bits, group_size, levels, scales),
                bias);
}

using Numbers = std::vector<int64_t>;

Tensor compact_linears(Tensor x, std::vector<Tensor> weights, std::vector<Tensor> biases,
                       Numbers out_features, int64_t in_features, Numbers bits, Numbers group_sizes,
                       Numbers levels, Numbers scales) {
  const size_t count = weights.size();
  check_counts(count, biases.size(), out_features.size());
  OPDECK_CHECK(bits.size() == count && group_sizes.size() == count && levels.size() == count &&
                   scales.size() == count,
               "each weight needs its bits, group size, levels and scales");
  std::vector<Weight> checked;
  for (size_t i = 0; i < count; ++i) {
    checked.push_back(in_compact(weights[i], out_features[i], in_features, bits[i], group_sizes[i],
                                 levels[i], scales[i]));
  }
  return linears(x, checked, biases);
}

Tensor compact_rows(Tensor weight, Tensor indices, Dtype dtype, int64_t out_features,
                    int64_t in_features, int64_t bits, int64_t group_size, int64_t levels,
                    int64_t scales) {
  return rows_of(in_compact(weight, out_features, in_features, bits, group_size, levels, scales),
                 indices, dtype);
}

Tensor compact_transposed(Tensor grad, Tensor weight, int64_t out_features, int64_t in_features,
                          int64_t bits, int64_t group_size, int64_t levels, int64_t scales) {
  return transposed(
      grad, in_compact(weight, out_features, in_features, bits, group_size, levels, scales));
}

Tensor compact_experts(Tensor x, Tensor weight, Tensor choices, int64_t out_features,
                       int64_t in_features, int64_t bits, int64_t group_size, int64_t levels,
                       int64_t scales) {
  const Weight stack =
      in_compact(weight, out_features, in_features, bits, group_size, levels, scales, true);
  return by_experts(x, stack, choices);
}

}  // namespace
}  // namespace opdeck::linear

OPDECK_KERNELS(m) {
  using namespace opdeck::linear;
  m.impl("quantized_linear", TORCH_BOX(&quantized_linear));
  m.impl("quantized_linears", TORCH_BOX(&quantized_linears));
  m.impl("transposed_linear", TORCH_BOX(&transposed_linear));
  m.impl("expert_linear", TORCH_BOX(&expert_linear));
  m.impl("weight_rows", TORCH_BOX(&weight_rows));
  m.impl("compact_linear", TORCH_BOX(&compact_linear));
  m.impl("compact_linears", TORCH_BOX(&compact_linears));
  m.impl("compact_transposed", TORCH_BOX(&compact_transposed));
  m.impl("compact_experts", TORCH_BOX(&compact_experts));
  m.impl("compact_rows", TORCH_BOX(&compact_rows));
}
