// The products of low-rank adapters on the CPU.
#include <opdeck/binding.h>

#include "dots.h"

namespace opdeck::low_rank {
namespace {

// A thread takes a few rows of a matrix for so many inputs, while they are in its first cache.
constexpr int64_t kInputsAtOnce = 8;
constexpr int64_t kShortRowsInItem = 64;

template <class T>
struct Product {
  const T* inputs;
  int64_t input_stride;
  Matrix<T> matrix;
  int64_t first_column;  // of its results, beside those of the others

  int64_t rows_in_item() const {
    return matrix.width > kMaxShortRow ? kLongRowsAtOnce : kShortRowsInItem;
  }
  int64_t items() const { return divide_up(matrix.height, rows_in_item()); }
};

// Calls finish(product, input, row, dots, count) for all results. It is one task in a graph.
template <class T, class Finish>
void multiply(const std::vector<Product<T>>& products, int64_t inputs, Finish finish) {
  std::vector<int64_t> starts{0};
  int64_t values = 0;
  for (const auto& product : products) {
    starts.push_back(starts.back() + product.items());
    values += product.matrix.height * product.matrix.width;
  }
  const int64_t items = starts.back();
  if (items == 0) return;
  const int64_t grain = grain_for(values / items * std::min(inputs, kInputsAtOnce));
  launch(divide_up(inputs, kInputsAtOnce) * items, grain, [=](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; ++at) {
      const int64_t item = at % items, first_input = at / items * kInputsAtOnce;
      size_t index = 0;
      while (starts[index + 1] <= item) ++index;
      const Product<T> product = products[index];
      const int64_t first = (item - starts[index]) * product.rows_in_item();
      const int64_t last = std::min(first + product.rows_in_item(), product.matrix.height);
      for (int64_t input = first_input; input < std::min(inputs, first_input + kInputsAtOnce);
           ++input) {
        const T* x = product.inputs + input * product.input_stride;
        for_dots(x, product.matrix, first, last,
                 [&](int64_t row, Floats dots, auto count) OPDECK_LAMBDA {
                   finish(index, input, product.first_column + row, dots, count);
                 });
      }
    }
  });
}

template <class T>
void multiply_into(T* results, int64_t width, const std::vector<Product<T>>& products,
                   int64_t inputs) {
  multiply(products, inputs,
           [=](size_t, int64_t input, int64_t column, Floats dots, auto count)
               OPDECK_LAMBDA { store(results + input * width + column, dots, count); });
}

template <class T>
Matrix<T> matrix_of(const Rows& rows) {
  return {rows.data<T>(), rows.count, rows.width, rows.stride};
}

Rows checked_weight(const Tensor& weight, const Tensor& x, int64_t width, const char* name) {
  check_dtype(weight, x.scalar_type(), name);
  OPDECK_CHECK(weight.dim() == 2, name, " must have two dimensions, not ",
               describe(weight.sizes()));
  check_shape(weight, with_last(weight.sizes(), width), name);
  return Rows(weight, name);
}

Tensor thin_linear(Tensor input, Tensor weight) {
  check_floats(input, "x");
  const Rows x(input, "x"), rows = checked_weight(weight, input, x.width, "weight");
  Tensor result = empty(with_last(input.sizes(), rows.count), input.scalar_type());
  with_float_type(input.scalar_type(), [&]<class T>(T) {
    const Product<T> product{x.data<T>(), x.stride, matrix_of<T>(rows), 0};
    multiply_into(mutable_data<T>(result), rows.count, {product}, x.count);
  });
  return result;
}

struct Adapter {
  Rows down, up, y;
  float scale;
};

template <class T, class Y>
void add_all(Y* results, int64_t width, const Rows& x, const std::vector<Adapter>& adapters) {
  struct Term {
    const Y* ys;
    int64_t stride, first_column;
    float scale;
  };
  int64_t ranks = 0;
  for (const Adapter& adapter : adapters) ranks += adapter.down.count;
  const Scratch<T> hidden(x.count * ranks);
  std::vector<Product<T>> downs, ups;
  std::vector<Term> terms;
  int64_t rank = 0, column = 0;
  for (const auto& [down, up, y, scale] : adapters) {
    downs.push_back({x.data<T>(), x.stride, matrix_of<T>(down), rank});
    ups.push_back({hidden.get() + rank, ranks, matrix_of<T>(up), column});
    terms.push_back({y.template data<Y>(), y.stride, column, scale});
    rank += down.count, column += up.count;
  }
  multiply_into(hidden.get(), ranks, downs, x.count);
  multiply(ups, x.count,
           [=](size_t index, int64_t input, int64_t at, Floats dots, auto count) OPDECK_LAMBDA {
             const Term& term = terms[index];
             const Floats y = load(term.ys + input * term.stride + (at - term.first_column), count);
             store(results + input * width + at, y + round_to<T>(round_to<T>(dots) * term.scale),
                   count);
           });
}

Tensor add_low_rank(std::vector<Tensor> ys, Tensor input, std::vector<Tensor> downs,
                    std::vector<Tensor> ups, std::vector<double> scales) {
  const size_t count = ys.size();
  OPDECK_CHECK(count > 0 && downs.size() == count && ups.size() == count && scales.size() == count,
               "each of one or more ys needs its two factors and its scale");
  check_floats(input, "x");
  const Rows x(input, "x");
  check_floats(ys[0], "y");
  OPDECK_CHECK(ys[0].dim() > 0, "y must have at least one dimension");
  std::vector<Adapter> adapters;
  int64_t width = 0;
  for (size_t i = 0; i < count; ++i) {
    const Rows down = checked_weight(downs[i], input, x.width, "down");
    const Rows up = checked_weight(ups[i], input, down.count, "up");
    check_dtype(ys[i], ys[0].scalar_type(), "y");
    check_shape(ys[i], with_last(input.sizes(), up.count), "y");
    adapters.push_back({down, up, Rows(ys[i], "y"), static_cast<float>(scales[i])});
    width += up.count;
  }
  Tensor result = empty(with_last(input.sizes(), width), ys[0].scalar_type());
  with_float_type(input.scalar_type(), [&]<class T>(T) {
    with_float_type(result.scalar_type(),
                    [&]<class Y>(Y) { add_all<T>(mutable_data<Y>(result), width, x, adapters); });
  });
  return result;
}

}  // namespace
}  // namespace opdeck::low_rank

OPDECK_KERNELS(m) {
  m.impl("thin_linear", TORCH_BOX(&opdeck::low_rank::thin_linear));
  m.impl("add_low_rank", TORCH_BOX(&opdeck::low_rank::add_low_rank));
}
