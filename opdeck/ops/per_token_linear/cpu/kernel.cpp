// The per-token products on the CPU: checks, outputs and threads.
#include <opdeck/binding.h>

#include <array>

#include "products.h"
#include "rounding.h"

namespace opdeck::per_token {
namespace {

constexpr int64_t kWidest = 1 << 16;  // a group's sums then fit 32 bits
// So many codes stay in the second-level cache while the weights stream past.
constexpr int64_t kCodesInCache = 384 << 10, kLeastOwnRows = 96;

Format checked_format(int64_t in_features, int64_t bits, int64_t group_size) {
  OPDECK_CHECK(bits == 8 && 0 < group_size && group_size % kBlock == 0 && 0 < in_features &&
                   in_features <= kWidest && in_features % group_size == 0,
               "the weight must be int8, with at most ", kWidest,
               " columns in whole groups of a multiple of 32, not int", bits, " with ", in_features,
               " in groups of ", group_size);
  return {in_features / group_size, group_size / kBlock};
}

struct Layer {
  const uint8_t* tiles;
  const float* bias;
  int64_t out_features;

  int64_t panels() const { return divide_up(out_features, kColumnsInPanel); }
};

// The layer points into `weight` and `bias`, which are replaced by copies if need be.
Layer checked_layer(Tensor& weight, OptionalTensor& bias, int64_t out_features,
                    const Format format) {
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

// Working memory for so many bands. Nearly all the room for outliers stays untouched.
struct Room {
  Band* bands;
  Block* blocks;
  Outlier* outliers;

  static int64_t bytes(int64_t count, const Format format) {
    return count * (sizeof(Band) + format.blocks_in_row() * sizeof(Block) +
                    kMaxRows * format.width() * sizeof(Outlier));
  }
  Room(char* memory, int64_t count, const Format format)
      : bands(reinterpret_cast<Band*>(memory)),
        blocks(reinterpret_cast<Block*>(bands + count)),
        outliers(reinterpret_cast<Outlier*>(blocks + count * format.blocks_in_row())) {}
};

template <class Layers>
Tensor apply(const Tensor& input, const Layers& layers, const Format format) {
  check_floats(input, "x");
  const Rows x(input, "x");
  OPDECK_CHECK(x.width == format.width(), "x must end in ", format.width(), " features, not ",
               describe(input.sizes()));
  int64_t width = 0, panels = 0;
  for (const Layer& layer : layers) width += layer.out_features, panels += layer.panels();
  Tensor output = empty(with_last(input.sizes(), width), input.scalar_type());
  if (!x.count) return output;

  // With rows enough, each thread starts on its own part of them. With few, all share one part.
  const int64_t parts = std::clamp<int64_t>(x.count / kLeastOwnRows, 1, thread_count());
  const int64_t all_bands = divide_up(x.count, kMaxRows), stride = x.stride;
  const int64_t most_in_part = std::max<int64_t>(divide_up(kCodesInCache / x.width + 1, kMaxRows), 8);
  const int64_t turns = divide_up(all_bands, parts * most_in_part);
  const int64_t in_turn = divide_up(all_bands, turns);
  const Scratch<char> scratch(Room::bytes(in_turn, format));
  const Room room(scratch.get(), in_turn, format);

  with_float_type(input.scalar_type(), [&]<class T>(T) {
    for (int64_t first = 0; first < x.count; first += in_turn * kMaxRows) {
      const int64_t rows = std::min(in_turn * kMaxRows, x.count - first);
      const int64_t bands = divide_up(rows, kMaxRows), each = divide_up(bands, parts);
      const auto first_row = [=](int64_t band) { return rows * band / bands; };
      const T* xs = x.data<T>() + first * stride;
      T* ys = mutable_data<T>(output) + first * width;
      launch(bands, grain_for(4 * kMaxRows * x.width), [=](int64_t band, int64_t end) {
        for (; band < end; ++band) {
          round_band(xs + first_row(band) * stride, stride, first_row(band + 1) - first_row(band),
                     format, room.blocks + band * format.blocks_in_row(),
                     room.outliers + band * kMaxRows * format.width(), room.bands[band]);
        }
      });
      const int64_t grain = grain_for(each * kMaxRows * x.width * kColumnsInPanel / 2);
      launch_balanced(divide_up(bands, each) * panels, grain, [=](int64_t at, int64_t end) {
        for (; at < end; ++at) {
          const int64_t band = at / panels * each;
          const Layer* layer = layers.data();
          T* y = ys + first_row(band) * width;
          int64_t panel = at % panels;
          for (; panel >= layer->panels(); panel -= layer++->panels()) y += layer->out_features;
          const int64_t column = panel * kColumnsInPanel;
          multiply_panel(room.bands + band, std::min(each, bands - band),
                         layer->tiles + panel * kTilesInPanel * format.tile_bytes(),
                         layer->bias ? layer->bias + column : nullptr,
                         std::min<int64_t>(kColumnsInPanel, layer->out_features - column), format,
                         y + column, width);
        }
      });
    }
  });
  return output;
}

Tensor per_token_linear(Tensor x, Tensor weight, OptionalTensor bias, int64_t out_features,
                        int64_t in_features, int64_t bits, int64_t group_size) {
  const Format format = checked_format(in_features, bits, group_size);
  return apply(x, std::array{checked_layer(weight, bias, out_features, format)}, format);
}

Tensor per_token_linears(Tensor x, std::vector<Tensor> weights, std::vector<Tensor> biases,
                         std::vector<int64_t> out_features, int64_t in_features, int64_t bits,
                         int64_t group_size) {
  const Format format = checked_format(in_features, bits, group_size);
  const size_t count = weights.size();
  OPDECK_CHECK(
      count > 0 && out_features.size() == count && (biases.empty() || biases.size() == count),
      "each of one or more weights needs its out_features, and a bias if any has one");
  std::vector<OptionalTensor> added(biases.begin(), biases.end());
  added.resize(count);
  std::vector<Layer> layers;
  for (size_t i = 0; i < count; ++i) {
    layers.push_back(checked_layer(weights[i], added[i], out_features[i], format));
  }
  return apply(x, layers, format);
}

}  // namespace
}  // namespace opdeck::per_token

OPDECK_KERNELS(m) {
  m.impl("per_token_linear", TORCH_BOX(&opdeck::per_token::per_token_linear));
  m.impl("per_token_linears", TORCH_BOX(&opdeck::per_token::per_token_linears));
}
