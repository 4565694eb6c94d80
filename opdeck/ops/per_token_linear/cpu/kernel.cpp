// The per-token products on the CPU: their checks and outputs.
#include "../../linear/cpu/checks.h"
#include "threads.h"

namespace opdeck::per_token {
namespace {

constexpr int64_t kMaxInFeatures = 1 << 16;  // a group's sums then fit 32 bits

Format checked_format(int64_t in_features, int64_t group_size) {
  const bool is_in_blocks =
      group_size > 0 && group_size % kBlock == 0 && in_features % group_size == 0;
  OPDECK_CHECK(is_in_blocks && 0 < in_features && in_features <= kMaxInFeatures,
               "a weight needs 1 to ", kMaxInFeatures,
               " columns in whole groups of a multiple of 32, not ", in_features, " in groups of ",
               group_size);
  return {in_features / group_size, group_size / kBlock};
}

// The layer points into `weight` and `bias`, which are replaced by copies if need be.
Layer checked_layer(Tensor& weight, OptionalTensor& bias, int64_t out_features,
                    const Format format) {
  const int64_t group_size = format.blocks * kBlock;
  weight = linear::in_tiles(weight, weight, out_features, format.width(), 8, group_size).tensor;
  bias = linear::checked_bias(bias, out_features);
  return {data<uint8_t>(weight), data<float>(bias), out_features};
}

Tensor result_of(Chain chain, const Tensor& input) {
  const Rows x = linear::checked_input(input, chain.first.format.width(), "x");
  const int64_t width = chain.width();
  Tensor output = empty(with_last(input.sizes(), width), input.scalar_type());
  if (!x.count) return output;
  with_float_type(input.scalar_type(), [&]<class T>(T) {
    apply<T>(std::move(chain), {x.data<T>(), x.stride}, x.count, {mutable_data<T>(output), width});
  });
  return output;
}

Tensor per_token_linear(Tensor x, Tensor weight, OptionalTensor bias, int64_t out_features,
                        int64_t in_features, int64_t group_size) {
  Product product{checked_format(in_features, group_size)};
  product.add(checked_layer(weight, bias, out_features, product.format));
  return result_of({std::move(product)}, x);
}

Tensor per_token_linears(Tensor x, std::vector<Tensor> weights, std::vector<Tensor> biases,
                         std::vector<int64_t> out_features, int64_t in_features,
                         int64_t group_size) {
  Product product{checked_format(in_features, group_size)};
  const size_t count = weights.size();
  linear::check_counts(count, biases.size(), out_features.size());
  std::vector<OptionalTensor> added(biases.begin(), biases.end());
  added.resize(count);
  for (size_t i = 0; i < count; ++i) {
    product.add(checked_layer(weights[i], added[i], out_features[i], product.format));
  }
  return result_of({std::move(product)}, x);
}

Tensor per_token_feed_forward(Tensor x, Tensor up, OptionalTensor up_bias, int64_t kind,
                              Tensor down, OptionalTensor down_bias, int64_t out_features,
                              int64_t hidden_features, int64_t in_features, int64_t group_size) {
  Product first{checked_format(in_features, group_size)};
  first.add(checked_layer(up, up_bias, hidden_features, first.format));
  Product second{checked_format(hidden_features, group_size)};
  second.add(checked_layer(down, down_bias, out_features, second.format));
  activation::check_kind(kind);
  return result_of({std::move(first), std::move(second), kind}, x);
}

}  // namespace
}  // namespace opdeck::per_token

OPDECK_KERNELS(m) {
  m.impl("per_token_linear", TORCH_BOX(&opdeck::per_token::per_token_linear));
  m.impl("per_token_linears", TORCH_BOX(&opdeck::per_token::per_token_linears));
  m.impl("per_token_feed_forward", TORCH_BOX(&opdeck::per_token::per_token_feed_forward));
}
