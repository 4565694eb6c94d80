// The activations on the CPU.
#include <opdeck/binding.h>
#include <opdeck/exp.h>

namespace opdeck::activation {
namespace {

// formula(values, at) turns a row's values into its `n` results. at(v, by) loads those `by` on.
template <class Formula>
Tensor map_rows(const Tensor& input, const Rows& x, int64_t n, Formula formula) {
  Tensor output = empty(with_last(input.sizes(), n), input.scalar_type());
  with_float_type(input.scalar_type(), [&]<class T>(T) {
    const T* xs = x.data<T>();
    T* ys = mutable_data<T>(output);
    launch(x.count, grain_for(2 * n), [=, stride = x.stride](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        for_several_vectors(n, [&](int64_t i, auto values, auto count) OPDECK_LAMBDA {
          const auto at = [&](int v, int64_t by) OPDECK_LAMBDA {
            return load(xs + row * stride + i + v * kLanes + by, count);
          };
          OPDECK_EACH(v, int(values.size())) values[v] = at(v, 0);
          formula(values, at);
          OPDECK_EACH(v, int(values.size())) store(ys + row * n + i + v * kLanes, values[v], count);
        });
      }
    });
  });
  return output;
}

Tensor gated_silu(Tensor input) {
  check_floats(input, "x");
  const Rows x(input, "x");
  OPDECK_CHECK(x.width % 2 == 0, "x must end in an even size, not ", describe(input.sizes()));
  const int64_t n = x.width / 2;
  return map_rows(input, x, n, [n](auto& gates, auto at) OPDECK_LAMBDA {
    auto powers = gates;
    OPDECK_EACH(v, int(gates.size())) powers[v] = -gates[v];
    powers = exp(powers);
    OPDECK_EACH(v, int(gates.size())) gates[v] = gates[v] / (1 + powers[v]) * at(v, n);
  });
}

// gelu(x) = max(x, 0) - |x| P(-|x|). The polynomial is a weighted minimax fit of log P on [-6, 0].
Tensor gelu(Tensor input) {
  check_floats(input, "x");
  const Rows x(input, "x");
  return map_rows(input, x, x.width, [](auto& values, auto) OPDECK_LAMBDA {
    auto sizes = values;
    OPDECK_EACH(v, int(values.size())) sizes[v] = min(splat(6), abs(values[v]));
    const auto tails = exp_in_range(polynomial(
        sizes, 1.96418622e-05f,
        {-0.000503949276f, 0.00550361949f, -0.0368690169f, -0.318112422f, -0.797913506f,
         -0.693146388f}));
    OPDECK_EACH(v, int(values.size())) {
      values[v] = max(Floats{}, values[v]) - (sizes[v] < 6 ? sizes[v] * tails[v] : Floats{});
    }
  });
}

}  // namespace
}  // namespace opdeck::activation

OPDECK_KERNELS(m) {
  m.impl("gated_silu", TORCH_BOX(&opdeck::activation::gated_silu));
  m.impl("gelu", TORCH_BOX(&opdeck::activation::gelu));
}
