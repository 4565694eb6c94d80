// The linear operators on the CPU: checks, outputs and threads around core.h.
#include <opdeck/binding.h>

#include <array>

#include "core.h"

namespace opdeck::linear {
namespace {

// So many bytes of rounded input stay in the second-level cache while the weights stream past.
constexpr int64_t kInputBytes = 256 << 10, kLeastOwnRows = 96;

Format checked_format(int64_t in_features, int64_t bits, int64_t group_size) {
  OPDECK_CHECK(bits == 4 || bits == 8, "bits must be 4 or 8, not ", bits);
  OPDECK_CHECK(0 < group_size && group_size <= in_features && in_features < int64_t{1} << 40,
               "group_size must be from 1 to in_features (", in_features, "), not ", group_size);
  return {in_features, bits, group_size, divide_up(in_features, group_size),
          divide_up(group_size, kBlock)};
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
  check_floats(input, "x");
  const Rows x(input, "x");
  OPDECK_CHECK(x.width == format.in_features, "x must end in ", format.in_features,
               " features, not ", describe(input.sizes()));
  int64_t width = 0, panels = 0;
  for (const Layer& layer : layers) width += layer.out_features, panels += layer.panels();
  Tensor output = empty(with_last(input.sizes(), width), input.scalar_type());
  if (!x.count) return output;

  // With rows enough, each thread starts on its own part of them. With few, all share one part.
  const int64_t parts = std::clamp<int64_t>(x.count / kLeastOwnRows, 1, thread_count());
  const int64_t pitch = format.blocks_in_row(), stride = x.stride;
  const int64_t fitting =
      std::max<int64_t>(kInputBytes / (pitch * sizeof(InputBlock)), 8 * kMaxRows);
  const int64_t turns = divide_up(x.count, parts * fitting);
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
  const Format format = checked_format(in_features, bits, group_size);
  return apply(x, std::array{checked_layer(weight, bias, out_features, format)}, format);
}

Tensor quantized_linears(Tensor x, std::vector<Tensor> weights, std::vector<Tensor> biases,
                         std::vector<int64_t> out_features, int64_t in_features, int64_t bits,
                         int64_t group_size) {
  const Format format = checked_format(in_features, bits, group_size);
  const size_t count = weights.size();
  OPDECK_CHECK(
      count > 0 && out_features.size() == count && (biases.empty() || biases.size() == count),
      "each of one or more weights needs its out_features, and a bias if any has one");
  std::vector<Layer> layers;
  std::vector<OptionalTensor> added(biases.begin(), biases.end());
  added.resize(count);
  for (size_t i = 0; i < count; ++i) {
    layers.push_back(checked_layer(weights[i], added[i], out_features[i], format));
  }
  return apply(x, layers, format);
}

Tensor weight_rows(Tensor weight, Tensor indices, Dtype dtype, int64_t out_features,
                   int64_t in_features, int64_t bits, int64_t group_size) {
  const Format format = checked_format(in_features, bits, group_size);
  OptionalTensor no_bias;
  const Layer layer = checked_layer(weight, no_bias, out_features, format);
  check_indices(indices, "indices"), check_floats(dtype, "dtype");
  indices = contiguous(indices, Dtype::Long);
  const int64_t *rows = data<int64_t>(indices), count = indices.numel();
  launch([=] {
    for (int64_t i = 0; i < count; ++i) {
      OPDECK_CHECK(0 <= rows[i] && rows[i] < out_features, "index ", rows[i], " at position ", i,
                   " is out of range for ", out_features, " rows");
    }
  });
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

}  // namespace
}  // namespace opdeck::linear

OPDECK_KERNELS(m) {
  using namespace opdeck::linear;
  m.impl("quantized_linear", TORCH_BOX(&quantized_linear));
  m.impl("quantized_linears", TORCH_BOX(&quantized_linears));
  m.impl("weight_rows", TORCH_BOX(&weight_rows));
}
