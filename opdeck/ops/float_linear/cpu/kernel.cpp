// The float product on the CPU.
#include <opdeck/binding.h>

#include "by_columns.h"
#include "by_rows.h"

namespace opdeck::float_linear {
namespace {

// Matrix m takes the rows from starts[m] to starts[m + 1]. Those that are left give zeros.
template <class T>
void find_starts(const int32_t* ends, int64_t matrices, const Block<T>& all, int64_t* starts) {
  launch([=] {
    starts[0] = 0;
    for (int64_t m = 0; m < matrices; ++m) starts[m + 1] = std::clamp<int64_t>(ends[m], starts[m], all.inputs);
    std::fill(all.y + starts[matrices] * all.outputs, all.y + all.inputs * all.outputs, T{});
  });
}

// `starts` is null for one matrix, whose inputs the threads then share out too.
template <class Order, class T>
void multiply(const Block<T>& all, int64_t matrices, int64_t matrix_stride, const int64_t* starts) {
  const int64_t outputs = Order::outputs_in_block(all.inputs), columns = divide_up(all.outputs, outputs);
  const int64_t parts = starts ? matrices : divide_up(all.inputs, Order::kMostInputs);
  const int64_t values = std::min(outputs, all.outputs) * all.width;
  launch_balanced(parts * columns, grain_for(values), [=](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      // A thread gets some outputs of every part, since the parts of a stack differ in size.
      const int64_t part = item % parts, output = item / parts * outputs, matrix = starts ? part : 0;
      const int64_t first = starts ? starts[part] : all.inputs * part / parts;
      const int64_t last = starts ? starts[part + 1] : all.inputs * (part + 1) / parts;
      Block<T> block = all;
      block.outputs = std::min(outputs, all.outputs - output);
      block.weight += matrix * matrix_stride + output * (std::is_same_v<Order, ByRows> ? all.weight_stride : 1);
      if (all.bias) block.bias += matrix * all.outputs + output;
      for (int64_t input = first; input < last; input += Order::kMostInputs) {
        block.inputs = std::min(Order::kMostInputs, last - input);
        block.x = all.x + input * all.x_stride, block.y = all.y + input * all.y_stride + output;
        Order::multiply(block);
      }
    }
  });
}

template <class T>
void widen_inputs(const Rows& x, float* wide, int64_t wide_stride) {
  const T* values = x.data<T>();
  launch(x.count, grain_for(x.width), [=, width = x.width, stride = x.stride](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for_each_vector(width, [&](int64_t at, auto count) OPDECK_LAMBDA {
        store(wide + row * wide_stride + at, load(values + row * stride + at, count));
      });
    }
  });
}

Tensor float_linear(Tensor input, Tensor weight, OptionalTensor bias, OptionalTensor ends) {
  check_floats(input, "x");
  const Rows x(input, "x");
  const Dtype dtype = input.scalar_type();
  check_dtype(weight, dtype, "weight");
  const int64_t dims = ends ? 3 : 2;
  OPDECK_CHECK(weight.dim() == dims, "weight must have ", dims, " dimensions, not ", describe(weight.sizes()));
  check_shape(weight, with_last(weight.sizes(), x.width), "weight");
  const int64_t matrices = ends ? weight.size(0) : 1, outputs = weight.size(dims - 2);
  if (bias) check_dtype(*bias, dtype, "bias"), check_shape(*bias, leading(weight.sizes()), "bias");
  if (ends) check_dtype(*ends, Dtype::Int, "ends"), check_shape(*ends, Shape(matrices), "ends");
  Tensor result = empty(with_last(input.sizes(), outputs), dtype);
  if (result.numel() == 0) return result;

  const bool has_columns = weight.stride(dims - 1) != 1 && weight.stride(dims - 2) == 1 && outputs > 1;
  if (!has_columns && weight.stride(dims - 1) != 1) weight = contiguous(weight);
  if (bias) bias = contiguous(*bias);
  if (ends) ends = contiguous(*ends);
  // An odd number of cache lines apart, so that the rows fall into different sets of a cache.
  const int64_t wide_stride = (divide_up(x.width, 16) | 1) * 16;
  const Scratch<float> wide(x.count * wide_stride);
  const Scratch<int64_t> starts(matrices + 1);
  with_float_type(dtype, [&]<class T>(T) {
    const bool has_values = weight.numel() > 0;  // or its data is null, and adding to that is undefined
    const int64_t stride = has_values * weight.stride(dims - (has_columns ? 1 : 2));
    const int64_t matrix_stride = has_values * weight.stride(0);
    const Block<T> all{wide.get(), data<T>(weight), data<T>(bias), mutable_data<T>(result),
                       x.count,    outputs,         x.width,       wide_stride, stride, outputs};
    widen_inputs<T>(x, wide.get(), wide_stride);
    if (ends) find_starts(data<int32_t>(ends), matrices, all, starts.get());
    const int64_t* bounds = ends ? starts.get() : nullptr;
    if (has_columns && has_values) multiply<ByColumns>(all, matrices, matrix_stride, bounds);
    else multiply<ByRows>(all, matrices, matrix_stride, bounds);
  });
  return result;
}

}  // namespace
}  // namespace opdeck::float_linear

OPDECK_KERNELS(m) { m.impl("float_linear", TORCH_BOX(&opdeck::float_linear::float_linear)); }
