// The batch-invariant float matrix product on the CPU.
#include <opdeck/binding.h>

#include "by_columns.h"
#include "by_rows.h"

namespace opdeck::float_linear {
namespace {

// Matrix m takes the rows from starts[m] to starts[m + 1]. Those that are left give zeros.
template <class T, class Unit>
void find_starts(const int32_t* ends, int64_t matrices, const Block<T, Unit>& all,
                 int64_t* starts) {
  launch([=] {
    starts[0] = 0;
    for (int64_t m = 0; m < matrices; ++m)
      starts[m + 1] = std::clamp<int64_t>(ends[m], starts[m], all.inputs);
    std::fill(all.y + starts[matrices] * all.outputs, all.y + all.inputs * all.outputs, T{});
  });
}

// The outputs of a block, such that `threads` get as many blocks each. No sum depends on it.
template <class Order>
int64_t outputs_in_block(int64_t inputs, int64_t outputs, int64_t threads) {
  const int64_t blocks = divide_up(outputs, Order::max_outputs(inputs) * threads) * threads;
  return divide_up(outputs, blocks * Order::kMinOutputs) * Order::kMinOutputs;
}

// `starts` is null for one matrix, whose inputs the threads then share out too.
template <class Order, class T, class Unit>
void multiply(const Block<T, Unit>& all, int64_t matrices, int64_t matrix_stride,
              const int64_t* starts) {
  const int64_t parts = starts ? matrices : divide_up(all.inputs, Order::kMaxInputs);
  const int64_t threads =
      starts ? thread_count() : divide_up(thread_count(), parts);  // for each part
  const int64_t outputs = outputs_in_block<Order>(all.inputs, all.outputs, threads);
  const int64_t columns = divide_up(all.outputs, outputs);
  const int64_t values = std::min(outputs, all.outputs) * all.width;
  launch_balanced(parts * columns, grain_for(values), [=](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      // A thread gets some outputs of every part, since the parts of a stack differ in size.
      const int64_t part = item % parts, output = item / parts * outputs,
                    matrix = starts ? part : 0;
      const int64_t first = starts ? starts[part] : all.inputs * part / parts;
      const int64_t last = starts ? starts[part + 1] : all.inputs * (part + 1) / parts;
      Block<T, Unit> block = all;
      block.outputs = std::min(outputs, all.outputs - output);
      block.weight +=
          matrix * matrix_stride + output * (std::is_same_v<Order, ByRows> ? all.weight_stride : 1);
      if (all.bias) block.bias += matrix * all.outputs + output;
      for (int64_t input = first; input < last; input += Order::kMaxInputs) {
        block.inputs = std::min(Order::kMaxInputs, last - input);
        block.x = all.x + input * all.x_stride, block.y = all.y + input * all.y_stride + output;
        Order::multiply(block);
      }
    }
  });
}

template <class T, class Unit>
void widen_inputs(const Rows& x, int64_t width, float* wide, int64_t wide_stride) {
  const T* values = x.data<T>();
  launch(x.count, grain_for(width), [=, stride = x.stride](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const Unit* units = reinterpret_cast<const Unit*>(values + row * stride);
      for_each_vector(width, [&](int64_t at, auto count) OPDECK_LAMBDA {
        store(wide + row * wide_stride + at, load(units + at, count));
      });
    }
  });
}

template <class Order, class T, class Unit>
void compute(const Rows& x, const Tensor& weight, const OptionalTensor& bias,
             const OptionalTensor& ends, const Tensor& result) {
  constexpr int64_t kValues = sizeof(Unit) / sizeof(T);
  const int64_t dims = weight.dim(), width = x.width / kValues, outputs = weight.size(dims - 2);
  const int64_t matrices = ends ? weight.size(0) : 1;
  const bool has_values =
      weight.numel() > 0;  // or its data is null, and adding to that is undefined
  const int64_t stride =
      has_values * weight.stride(dims - (std::is_same_v<Order, ByRows> ? 2 : 1)) / kValues;
  // An odd number of cache lines apart, so that the rows fall into different sets of a cache.
  const int64_t wide_stride = (divide_up(width, 16) | 1) * 16;
  const Scratch<float> wide(x.count * wide_stride);
  const Scratch<int64_t> starts(matrices + 1);
  const Block<T, Unit> all{wide.get(),    data<Unit>(weight),
                           data<T>(bias), mutable_data<T>(result),
                           x.count,       outputs,
                           width,         wide_stride,
                           stride,        outputs};
  widen_inputs<T, Unit>(x, width, wide.get(), wide_stride);
  if (ends) find_starts(data<int32_t>(ends), matrices, all, starts.get());
  multiply<Order>(all, matrices, has_values * weight.stride(0) / kValues,
                  ends ? starts.get() : nullptr);
}

// For an even width. Each row must start a whole number of pairs after the first.
[[maybe_unused]] Tensor in_pairs(const Tensor& weight) {
  const bool is_whole = weight.stride(0) % 2 == 0 && weight.stride(weight.dim() - 2) % 2 == 0;
  return is_whole ? weight : contiguous(weight);
}

Tensor float_linear(Tensor input, Tensor weight, OptionalTensor bias, OptionalTensor ends) {
  check_floats(input, "x");
  const Rows x(input, "x");
  const Dtype dtype = input.scalar_type();
  check_dtype(weight, dtype, "weight");
  const int64_t dims = ends ? 3 : 2;
  OPDECK_CHECK(weight.dim() == dims, "weight must have ", dims, " dimensions, not ",
               describe(weight.sizes()));
  check_shape(weight, with_last(weight.sizes(), x.width), "weight");
  const int64_t matrices = ends ? weight.size(0) : 1, outputs = weight.size(dims - 2);
  if (bias) check_dtype(*bias, dtype, "bias"), check_shape(*bias, leading(weight.sizes()), "bias");
  if (ends) check_dtype(*ends, Dtype::Int, "ends"), check_shape(*ends, Shape(matrices), "ends");
  Tensor result = empty(with_last(input.sizes(), outputs), dtype);
  if (result.numel() == 0) return result;

  const bool has_columns =
      weight.stride(dims - 1) != 1 && weight.stride(dims - 2) == 1 && outputs > 1;
  if (!has_columns && weight.stride(dims - 1) != 1) weight = contiguous(weight);
  if (bias) bias = contiguous(*bias);
  if (ends) ends = contiguous(*ends);
  with_float_type(dtype, [&]<class T>(T) {
    if (has_columns && x.width > 0) return compute<ByColumns, T, T>(x, weight, bias, ends, result);
    if constexpr (kHasPairs && std::is_same_v<T, BFloat16>) {
      if (x.width % 2 == 0)
        return compute<ByRows, T, Pair>(x, in_pairs(weight), bias, ends, result);
    }
    compute<ByRows, T, T>(x, weight, bias, ends, result);
  });
  return result;
}

}  // namespace
}  // namespace opdeck::float_linear

OPDECK_KERNELS(m) { m.impl("float_linear", TORCH_BOX(&opdeck::float_linear::float_linear)); }
