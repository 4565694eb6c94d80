// The linear operators on the CPU: checks, outputs and threads around core.h.
#include <opdeck/binding.h>

#include <array>
#include <utility>

#include "core.h"
#include "transposed.h"

namespace opdeck::linear {
namespace {

// So many bytes of rounded input stay in the second-level cache while the weights stream past.
constexpr int64_t kInputBytes = 256 << 10, kLeastOwnRows = 96;

// The weight's shape says whether its headers are wide.
Format checked_format(const Tensor& weight, int64_t in_features, int64_t bits, int64_t group_size) {
  OPDECK_CHECK(bits == 4 || bits == 8, "bits must be 4 or 8, not ", bits);
  OPDECK_CHECK(0 < group_size && group_size <= in_features && in_features < int64_t{1} << 40,
               "group_size must be from 1 to in_features (", in_features, "), not ", group_size);
  Format format{in_features, bits, group_size, divide_up(in_features, group_size),
                divide_up(group_size, kBlock), false};
  const Shape sizes = weight.sizes();
  format.is_wide = bits == 4 && !sizes.empty() && sizes.back() == format.group_bytes() + kLine;
  return format;
}

int64_t rows_in_cache(const Format& format) {
  return std::max<int64_t>(kInputBytes / (format.blocks_in_row() * sizeof(InputBlock)),
                           8 * kMaxRows);
}

Rows checked_input(const Tensor& input, int64_t width, const char* name) {
  check_floats(input, name);
  const Rows rows(input, name);
  OPDECK_CHECK(rows.width == width, name, " must end in ", width, " features, not ",
               describe(input.sizes()));
  return rows;
}

struct Layer {
  const uint8_t* packed;
  const float* bias;
  int64_t out_features;

  int64_t panels() const { return divide_up(out_features, kMaxColumns); }
};

// The layer points into `weight` and `bias`, which are replaced by copies if need be.
Layer checked_layer(Tensor& weight, OptionalTensor& bias, int64_t out_features,
                    const Format& format) {
  OPDECK_CHECK(out_features > 0, "out_features must be positive, not ", out_features);
  check_dtype(weight, Dtype::Byte, "weight");
  check_shape(weight, {divide_up(out_features, kTile), format.groups, format.group_bytes()},
              "weight");
  weight = contiguous(weight);
  if (bias) {
    check_floats(*bias, "bias");
    check_shape(*bias, {out_features}, "bias");
    bias = contiguous(*bias, Dtype::Float);
  }
  return {data<uint8_t>(weight), data<float>(bias), out_features};
}

template <class Layers>
Tensor apply(const Tensor& input, const Layers& layers, const Format format) {
  const Rows x = checked_input(input, format.in_features, "x");
  int64_t width = 0, panels = 0;
  for (const Layer& layer : layers) width += layer.out_features, panels += layer.panels();
  Tensor output = empty(with_last(input.sizes(), width), input.scalar_type());
  if (!x.count) return output;

  // With rows enough, each thread starts on its own part of them. With few, all share one part.
  const int64_t parts = std::clamp<int64_t>(x.count / kLeastOwnRows, 1, thread_count());
  const int64_t pitch = format.blocks_in_row(), stride = x.stride;
  const int64_t turns = divide_up(x.count, parts * rows_in_cache(format));
  const int64_t each = divide_up(divide_up(x.count, parts * turns), kMaxRows) * kMaxRows;
  const Scratch<InputBlock> scratch(std::min(x.count, parts * each) * pitch);
  InputBlock* inputs = scratch.get();

  with_float_type(input.scalar_type(), [&]<class T>(T) {
    for (int64_t first = 0; first < x.count; first += parts * each) {
      const int64_t rows = std::min(parts * each, x.count - first);
      const T* xs = x.data<T>() + first * stride;
      T* ys = mutable_data<T>(output) + first * width;
      launch(rows, grain_for(4 * x.width), [=](int64_t begin, int64_t end) {
        for (int64_t r = begin; r < end; ++r)
          round_row(xs + r * stride, format, inputs + r * pitch);
      });
      const int64_t grain = grain_for(std::min(rows, each) * x.width * kMaxColumns / 2);
      launch_balanced(divide_up(rows, each) * panels, grain, [=](int64_t begin, int64_t end) {
        for (int64_t row = begin / panels * each, p = begin % panels; begin < end; ++begin) {
          const Layer* layer = layers.data();
          T* y = ys + row * width;
          int64_t own = p;
          for (; own >= layer->panels(); own -= layer++->panels()) y += layer->out_features;
          const int64_t column = own * kMaxColumns;
          multiply_panel(inputs + row * pitch, std::min(each, rows - row),
                         layer->packed + own * kMaxTiles * format.tile_bytes(),
                         layer->bias ? layer->bias + column : nullptr,
                         std::min<int64_t>(kMaxColumns, layer->out_features - column), format,
                         y + column, width);
          if (++p == panels) p = 0, row += each;
        }
      });
    }
  });
  return output;
}

Tensor quantized_linear(Tensor x, Tensor weight, OptionalTensor bias, int64_t out_features,
                        int64_t in_features, int64_t bits, int64_t group_size) {
  const Format format = checked_format(weight, in_features, bits, group_size);
  return apply(x, std::array{checked_layer(weight, bias, out_features, format)}, format);
}

Tensor quantized_linears(Tensor x, std::vector<Tensor> weights, std::vector<Tensor> biases,
                         std::vector<int64_t> out_features, int64_t in_features, int64_t bits,
                         int64_t group_size) {
  const size_t count = weights.size();
  OPDECK_CHECK(
      count > 0 && out_features.size() == count && (biases.empty() || biases.size() == count),
      "each of one or more weights needs its out_features, and a bias if any has one");
  const Format format = checked_format(weights[0], in_features, bits, group_size);
  std::vector<Layer> layers;
  std::vector<OptionalTensor> added(biases.begin(), biases.end());
  added.resize(count);
  for (size_t i = 0; i < count; ++i) {
    layers.push_back(checked_layer(weights[i], added[i], out_features[i], format));
  }
  return apply(x, layers, format);
}

void check_range(const int64_t* indices, int64_t count, int64_t rows) {
  for (int64_t i = 0; i < count; ++i) {
    OPDECK_CHECK(0 <= indices[i] && indices[i] < rows, "index ", indices[i], " at position ", i,
                 " is out of range for ", rows, " rows");
  }
}

Tensor weight_rows(Tensor weight, Tensor indices, Dtype dtype, int64_t out_features,
                   int64_t in_features, int64_t bits, int64_t group_size) {
  const Format format = checked_format(weight, in_features, bits, group_size);
  OptionalTensor no_bias;
  const Layer layer = checked_layer(weight, no_bias, out_features, format);
  check_indices(indices, "indices"), check_floats(dtype, "dtype");
  indices = contiguous(indices, Dtype::Long);
  const int64_t *rows = data<int64_t>(indices), count = indices.numel();
  launch([=] { check_range(rows, count, out_features); });
  std::vector<int64_t> shape(indices.sizes().begin(), indices.sizes().end());
  shape.push_back(in_features);
  Tensor output = empty(shape, dtype);
  with_float_type(dtype, [&]<class T>(T) {
    T* y = mutable_data<T>(output);
    launch(count, grain_for(in_features), [=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        dequantize_row(layer.packed, rows[i], format, y + i * in_features);
      }
    });
  });
  return output;
}

Tensor transposed_linear(Tensor grad, Tensor weight, int64_t out_features, int64_t in_features,
                         int64_t bits, int64_t group_size) {
  const Format format = checked_format(weight, in_features, bits, group_size);
  OptionalTensor no_bias;
  const Layer layer = checked_layer(weight, no_bias, out_features, format);
  const Rows given = checked_input(grad, out_features, "grad");
  Tensor output = empty(with_last(grad.sizes(), in_features), grad.scalar_type());
  if (!given.count) return output;
  const Rows g(contiguous(given.tensor, Dtype::Float), "grad");
  const float* values = g.data<float>();
  const int64_t strips = divide_up(format.blocks_in_row(), kStripBlocks);
  const int64_t each = divide_up(divide_up(g.count, divide_up(g.count, kStripRows)), 2) * 2;
  const int64_t grain = grain_for(each * out_features);
  with_float_type(grad.scalar_type(), [&]<class T>(T) {
    T* y = mutable_data<T>(output);
    launch_balanced(divide_up(g.count, each) * strips, grain, [&](int64_t at, int64_t end) {
      for (; at < end; ++at) {
        const int64_t row = at / strips * each;
        multiply_strip(values + row * g.stride, g.stride, std::min(each, g.count - row),
                       layer.packed, out_features, at % strips * kStripBlocks, format,
                       y + row * in_features);
      }
    });
  });
  return output;
}

// Some rows that one expert takes, from the `first` in the sorted order on.
struct Run {
  int64_t expert, first, rows;
};

// Sorts the choices by expert into `order`, and fills `runs`, the unused ones with no rows.
void sort_choices(const int64_t* chosen, int64_t count, int64_t experts, int64_t longest,
                  int64_t* order, Run* runs, int64_t most_runs) {
  check_range(chosen, count, experts);
  std::vector<int64_t> next(experts);
  for (int64_t i = 0; i < count; ++i) ++next[chosen[i]];
  std::fill_n(runs, most_runs, Run{});
  for (int64_t expert = 0, first = 0; expert < experts; ++expert) {
    const int64_t end = first + std::exchange(next[expert], first);
    for (; first < end; first += runs++->rows) {
      *runs = {expert, first, std::min(longest, end - first)};
    }
  }
  for (int64_t i = 0; i < count; ++i) order[next[chosen[i]]++] = i;
}

Tensor expert_linear(Tensor input, Tensor weight, Tensor choices, int64_t out_features,
                     int64_t in_features, int64_t bits, int64_t group_size) {
  const Format format = checked_format(weight, in_features, bits, group_size);
  OPDECK_CHECK(out_features > 0, "out_features must be positive, not ", out_features);
  check_dtype(weight, Dtype::Byte, "weight");
  const int64_t experts = weight.dim() ? weight.size(0) : 0, tiles = divide_up(out_features, kTile);
  check_shape(weight, {experts, tiles, format.groups, format.group_bytes()}, "weight");
  const Rows x = checked_input(input, in_features, "x");
  check_indices(choices, "choices");
  OPDECK_CHECK(choices.dim() == 2 && input.dim() == 3 && input.size(0) == choices.size(0) &&
                   (input.size(1) == 1 || input.size(1) == choices.size(1)),
               "x must have one row for each token or for each of its choices, not ",
               describe(input.sizes()), " for ", describe(choices.sizes()));
  Tensor output = empty({choices.size(0), choices.size(1), out_features}, input.scalar_type());
  const int64_t count = choices.numel();
  if (!count) return output;

  weight = contiguous(weight), choices = contiguous(choices, Dtype::Long);
  const uint8_t* packed = data<uint8_t>(weight);
  const int64_t *chosen = data<int64_t>(choices), repeats = count / x.count, stride = x.stride;
  const int64_t pitch = format.blocks_in_row(), longest = rows_in_cache(format);
  // A replayed graph has other choices, so the work is laid out for any. They are checked later.
  const int64_t most_runs = std::clamp<int64_t>(experts, 1, count) + count / longest;
  const int64_t panels = divide_up(out_features, kMaxColumns);
  const int64_t run_bytes = most_runs * sizeof(Run), order_bytes = count * sizeof(int64_t);
  const Scratch<char> scratch(run_bytes + order_bytes + count * pitch * sizeof(InputBlock));
  Run* runs = reinterpret_cast<Run*>(scratch.get());
  int64_t* order = reinterpret_cast<int64_t*>(runs + most_runs);
  InputBlock* inputs = reinterpret_cast<InputBlock*>(order + count);
  launch([=] { sort_choices(chosen, count, experts, longest, order, runs, most_runs); });
  with_float_type(input.scalar_type(), [&]<class T>(T) {
    const T* xs = x.data<T>();
    T* ys = mutable_data<T>(output);
    launch(count, grain_for(4 * in_features), [=](int64_t at, int64_t end) {
      for (; at < end; ++at) round_row(xs + order[at] / repeats * stride, format, inputs + at * pitch);
    });
    const int64_t grain = grain_for(divide_up(count, most_runs) * in_features * kMaxColumns / 2);
    launch_balanced(most_runs * panels, grain, [=](int64_t at, int64_t end) {
      for (; at < end; ++at) {
        const Run run = runs[at / panels];
        const int64_t column = at % panels * kMaxColumns;
        multiply_panel(inputs + run.first * pitch, run.rows,
                       packed + (run.expert * tiles + column / kTile) * format.tile_bytes(), nullptr,
                       std::min<int64_t>(kMaxColumns, out_features - column), format, ys + column,
                       out_features, order + run.first);
      }
    });
  });
  return output;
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
}
