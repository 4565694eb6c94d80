// The activations on the CPU.
#include <opdeck/binding.h>

#include "../../_common/activations.h"

namespace opdeck::activation {
namespace {

// Maps each row to `n` results. function(values, at) transforms some vectors in place. They start
// at column `first` of the row, and at(v, by) loads the vector that lies `by` columns after the
// position of result v. `bias` is added to everything that is loaded.
template <class Function>
Tensor map_rows(const Tensor& input, const Rows& x, int64_t n, Function function,
                const float* bias = nullptr, int64_t first = 0) {
  Tensor output = empty(with_last(input.sizes(), n), input.scalar_type());
  with_float_type(input.scalar_type(), [&]<class T>(T) {
    const T* xs = x.data<T>();
    T* ys = mutable_data<T>(output);
    launch(x.count, grain_for(2 * n), [=, stride = x.stride](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        for_several_vectors(n, [&](int64_t i, auto values, auto count) OPDECK_LAMBDA {
          const auto at = [&](int v, int64_t by) OPDECK_LAMBDA {
            const int64_t column = i + v * kLanes + by;
            const Floats value = load(xs + row * stride + column, count);
            return bias ? value + load(bias + column, count) : value;
          };
          OPDECK_EACH(v, int(values.size())) values[v] = at(v, first);
          function(values, at);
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
    apply_silu(gates);
    OPDECK_EACH(v, int(gates.size())) gates[v] *= at(v, n);
  });
}

Tensor gelu(Tensor input) {
  check_floats(input, "x");
  const Rows x(input, "x");
  return map_rows(input, x, x.width, [](auto& values, auto) OPDECK_LAMBDA { apply_gelu(values); });
}

Tensor gated_activation(Tensor gate, Tensor value, int64_t kind) {
  check_floats(gate, "gate");
  const Rows gates(gate, "gate");
  check_dtype(value, gate.scalar_type(), "value"), check_shape(value, gate.sizes(), "value");
  check_kind(kind);
  const Rows factors(value, "value");
  Tensor output = empty(gate.sizes(), gate.scalar_type());
  with_float_type(gate.scalar_type(), [&]<class T>(T) {
    const T *gs = gates.data<T>(), *fs = factors.data<T>();
    T* ys = mutable_data<T>(output);
    const int64_t n = gates.width, gate_stride = gates.stride, factor_stride = factors.stride;
    launch(gates.count, grain_for(2 * n), [=](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const T *g = gs + row * gate_stride, *f = fs + row * factor_stride;
        for_several_vectors(n, [&](int64_t i, auto values, auto count) OPDECK_LAMBDA {
          OPDECK_EACH(v, int(values.size())) values[v] = load(g + i + v * kLanes, count);
          activate(kind, values);
          OPDECK_EACH(v, int(values.size())) {
            const int64_t at = i + v * kLanes;
            store(ys + row * n + at, round_to<T>(values[v]) * load(f + at, count), count);
          }
        });
      }
    });
  });
  return output;
}

Tensor bias_activation(Tensor input, OptionalTensor bias, int64_t kind, bool gated) {
  check_floats(input, "x");
  const Rows x(input, "x");
  if (bias) {
    check_floats(*bias, "bias");
    check_shape(*bias, Shape(x.width), "bias");
  }
  check_kind(kind);
  OPDECK_CHECK(!gated || x.width % 2 == 0, "x must end in an even size, not ",
               describe(input.sizes()));
  if (bias) bias = contiguous(*bias, Dtype::Float);
  const int64_t n = gated ? x.width / 2 : x.width;
  const auto function = [kind, gated](auto& values, auto at) OPDECK_LAMBDA {
    activate(kind, values);
    if (gated) OPDECK_EACH(v, int(values.size())) values[v] *= at(v, 0);
  };
  return map_rows(input, x, n, function, data<float>(bias), x.width - n);
}

}  // namespace
}  // namespace opdeck::activation

OPDECK_KERNELS(m) {
  m.impl("bias_activation", TORCH_BOX(&opdeck::activation::bias_activation));
  m.impl("gated_activation", TORCH_BOX(&opdeck::activation::gated_activation));
  m.impl("gated_silu", TORCH_BOX(&opdeck::activation::gated_silu));
  m.impl("gelu", TORCH_BOX(&opdeck::activation::gelu));
}
