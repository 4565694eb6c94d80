// The norm operators on the CPU: checks, outputs and threads around core.h.
#include <opdeck/binding.h>

#include "core.h"
#include "gated.h"

namespace opdeck::norm {
namespace {

OptionalTensor as_fp32(const OptionalTensor& parameter, int64_t width, const char* name) {
  if (!parameter) return parameter;
  check_floats(*parameter, name);
  check_shape(*parameter, {width}, name);
  return contiguous(*parameter, Dtype::Float);
}

// Whether the kernel can read the parameter as it is. This is the whole check in the usual case.
bool is_ready(const OptionalTensor& parameter, int64_t width, Dtype dtype) {
  return !parameter || (parameter->scalar_type() == dtype && parameter->is_cpu() &&
                        parameter->sizes().equals({width}) && parameter->is_contiguous());
}

void check_like(const Tensor& tensor, const Tensor& x, const char* name) {
  check_dtype(tensor, x.scalar_type(), name);
  check_shape(tensor, x.sizes(), name);
}

// Outputs other than the normalised values; each may be absent.
struct Extras {
  const Tensor *residual = nullptr, *total = nullptr, *mean = nullptr, *rstd = nullptr;
};

template <class T, class P>
void forward_rows(const Rows& x, const P* weight, const P* bias, const Tensor& output, float eps,
                  bool rms, const Extras& extras) {
  const std::optional<Rows> residual =
      extras.residual ? std::optional(Rows(*extras.residual, "residual")) : std::nullopt;
  const T *xs = x.data<T>(), *residuals = residual ? residual->data<T>() : nullptr;
  T *ys = mutable_data<T>(output), *totals = residual ? mutable_data<T>(*extras.total) : nullptr;
  float* mean = extras.mean ? mutable_data<float>(*extras.mean) : nullptr;
  float* rstd = extras.rstd ? mutable_data<float>(*extras.rstd) : nullptr;
  const int64_t n = x.width, stride = x.stride, residual_stride = residual ? residual->stride : 0;
  launch(x.count, grain_for(n), [=](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      const T *row = xs + r * stride, *next = r + 1 < end ? row + stride : row;
      if (residuals) {
        add_row(row, residuals + r * residual_stride, totals + r * n, n);
        row = totals + r * n;
      }
      const Statistics s = statistics(row, n, eps, rms, ys + r * n);
      normalize_row(row, weight, bias, ys + r * n, n, s, next);
      if (mean) mean[r] = s.shift + s.rest, rstd[r] = s.rstd;
    }
  });
}

Tensor empty_like(const Tensor& x) { return empty(x.sizes(), x.scalar_type()); }

Tensor forward(const Tensor& input, Tensor y, const OptionalTensor& weight,
               const OptionalTensor& bias, double eps, bool rms, const Extras& extras) {
  const Dtype dtype = input.scalar_type();
  if (!is_float(dtype) || !input.is_cpu()) check_floats(input, "x");
  const Rows x(input, "x");
  if (extras.residual) check_like(*extras.residual, input, "residual");
  const bool alike = is_ready(weight, x.width, dtype) && is_ready(bias, x.width, dtype);
  const OptionalTensor scale = alike ? std::nullopt : as_fp32(weight, x.width, "weight");
  const OptionalTensor shift = alike ? std::nullopt : as_fp32(bias, x.width, "bias");

  with_float_type(dtype, [&]<class T>(T) {
    if (alike) return forward_rows<T>(x, data<T>(weight), data<T>(bias), y, eps, rms, extras);
    forward_rows<T>(x, data<float>(scale), data<float>(shift), y, eps, rms, extras);
  });
  return y;
}

Tensor empty_statistic(const Tensor& x) {
  OPDECK_CHECK(x.dim() > 0, "x must have at least one dimension");
  return empty(leading(x.sizes()), Dtype::Float);
}

Tensor norm(const Tensor& x, const OptionalTensor& weight, const OptionalTensor& bias, double eps,
            bool rms) {
  return forward(x, empty_like(x), weight, bias, eps, rms, {});
}

std::tuple<Tensor, Tensor> add_norm(Tensor x, Tensor residual, OptionalTensor weight,
                                    OptionalTensor bias, double eps, bool rms) {
  const Tensor y = empty_like(x), total = empty_like(x);
  return {forward(x, y, weight, bias, eps, rms, {&residual, &total}), total};
}

std::tuple<Tensor, Tensor, Tensor> norm_forward(Tensor x, OptionalTensor weight,
                                                OptionalTensor bias, double eps, bool rms) {
  const Tensor y = empty_like(x), mean = empty_statistic(x), rstd = empty_statistic(x);
  return {forward(x, y, weight, bias, eps, rms, {nullptr, nullptr, &mean, &rstd}), mean, rstd};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> add_norm_forward(Tensor x, Tensor residual,
                                                            OptionalTensor weight,
                                                            OptionalTensor bias, double eps,
                                                            bool rms) {
  const Tensor y = empty_like(x), total = empty_like(x);
  const Tensor mean = empty_statistic(x), rstd = empty_statistic(x);
  forward(x, y, weight, bias, eps, rms, {&residual, &total, &mean, &rstd});
  return {y, total, mean, rstd};
}

template <class T, class P>
void gated_rows(const Rows& x, const Rows& gate, const P* weight, const Tensor& output,
                int64_t size, Gating how) {
  const T *xs = x.data<T>(), *gates = gate.data<T>();
  T* ys = mutable_data<T>(output);
  const int64_t groups = x.width / size, items = x.count * groups;
  const int64_t parts = std::min(thread_count(), divide_up(items, grain_for(2 * size)));
  const int64_t room = divide_up(size, 16) * 16, x_stride = x.stride, gate_stride = gate.stride;
  const Scratch<float> scratch(parts * room);
  launch(parts, 1, [=, memory = scratch.get()](int64_t begin, int64_t end) {
    for (int64_t item = items * begin / parts; item < items * end / parts; ++item) {
      const int64_t row = item / groups, first = item % groups * size;
      gated_group(xs + row * x_stride + first, gates + row * gate_stride + first,
                  weight ? weight + first : nullptr, ys + item * size, size, how,
                  memory + begin * room);
    }
  });
}

Tensor gated_norm(Tensor input, Tensor gate, OptionalTensor weight, double eps, int64_t group_size,
                  bool gate_first, bool sigmoid) {
  check_floats(input, "x");
  const Rows x(input, "x");
  check_like(gate, input, "gate");
  const bool alike = is_ready(weight, x.width, input.scalar_type());
  if (!alike) weight = as_fp32(weight, x.width, "weight");
  OPDECK_CHECK(group_size > 0 && x.width % group_size == 0, "group_size must divide x's width of ",
               x.width, ", which ", group_size, " does not");
  const Tensor y = empty_like(input);
  if (input.numel() == 0) return y;
  const Rows gates(gate, "gate");
  const Gating how{static_cast<float>(eps), gate_first, sigmoid};
  with_float_type(input.scalar_type(), [&]<class T>(T) {
    if (alike) return gated_rows<T>(x, gates, data<T>(weight), y, group_size, how);
    gated_rows<T>(x, gates, data<float>(weight), y, group_size, how);
  });
  return y;
}

// A parameter's gradient, summed by each thread for itself. A thread adds a few rows at a time to
// its total, which keeps the rounding error of a tall input small.
class ColumnSums {
 public:
  static constexpr int64_t kRowsAtATime = 256;

  ColumnSums(bool wanted, int64_t parts, int64_t width)
      : width_(wanted ? width : 0),
        pitch_(divide_up(width_, 32) * 32),
        parts_(parts),
        sums_(2 * parts * pitch_) {}

  void start(int64_t part) const { std::fill_n(sums_.get() + 2 * part * pitch_, 2 * pitch_, 0.0f); }
  float* recent(int64_t part) const { return width_ ? sums_.get() + 2 * part * pitch_ : nullptr; }

  void flush(int64_t part) const {
    if (float* sums = recent(part)) {
      add_row(sums, sums + pitch_, sums + pitch_, width_);
      std::fill_n(sums, width_, 0.0f);
    }
  }

  Tensor total() const {
    Tensor result = empty({width_}, Dtype::Float);
    float* to = mutable_data<float>(result);
    std::fill_n(to, width_, 0.0f);
    for (int64_t part = 0; width_ && part < parts_; ++part) {
      add_row(to, recent(part) + pitch_, to, width_);
    }
    return result;
  }

 private:
  int64_t width_, pitch_, parts_;
  Scratch<float> sums_;
};

std::tuple<Tensor, Tensor, Tensor> norm_backward(Tensor grad_output, OptionalTensor grad_total,
                                                 Tensor input, Tensor mean, Tensor rstd,
                                                 OptionalTensor weight, int64_t wanted, bool rms) {
  check_floats(input, "x");
  const Rows x(input, "x");
  check_like(grad_output, input, "grad");
  if (grad_total) check_like(*grad_total, input, "grad_sum");
  weight = as_fp32(weight, x.width, "weight");
  for (Tensor* statistic : {&mean, &rstd}) {
    check_dtype(*statistic, Dtype::Float, "mean and rstd");
    check_shape(*statistic, leading(input.sizes()), "mean and rstd");
    *statistic = contiguous(*statistic);
  }
  const Rows grad(grad_output, "grad"), grad_sum(grad_total.value_or(grad.tensor), "grad_sum");

  const int64_t n = x.width, none = 0;
  const Tensor grad_x = empty(wanted & 1 ? input.sizes() : Shape(none), input.scalar_type());
  const int64_t parts = std::min(thread_count(), divide_up(x.count, grain_for(n)));
  const ColumnSums weight_sums(wanted & 2, parts, n), bias_sums(wanted & 4, parts, n);
  const float *means = data<float>(mean), *rstds = data<float>(rstd), *scale = data<float>(weight);

  with_float_type(input.scalar_type(), [&]<class T>(T) {
    const T *grads = grad.data<T>(), *xs = x.data<T>();
    const T* grad_sums = grad_total ? grad_sum.data<T>() : nullptr;
    T* grad_xs = wanted & 1 ? mutable_data<T>(grad_x) : nullptr;
    parallel_for(parts, 1, [&](int64_t first, int64_t last) {
      for (int64_t part = first; part < last; ++part) {
        weight_sums.start(part), bias_sums.start(part);
        const int64_t end = x.count * (part + 1) / parts;
        for (int64_t r = x.count * part / parts; r < end; ++r) {
          const int64_t next = std::min(r + 1, end - 1);
          backward_row<T>(
              {grads + r * grad.stride, grad_sums ? grad_sums + r * grad_sum.stride : nullptr,
               xs + r * x.stride, scale, grad_xs ? grad_xs + r * n : nullptr,
               weight_sums.recent(part), bias_sums.recent(part), grads + next * grad.stride,
               xs + next * x.stride},
              n, means[r], rstds[r], rms);
          if (r + 1 == end || (r + 1) % ColumnSums::kRowsAtATime == 0) {
            weight_sums.flush(part), bias_sums.flush(part);
          }
        }
      }
    });
  });
  return {grad_x, weight_sums.total(), bias_sums.total()};
}

}  // namespace
}  // namespace opdeck::norm

OPDECK_KERNELS(m) {
  using namespace opdeck::norm;
  m.impl("norm", TORCH_BOX(&norm));
  m.impl("add_norm", TORCH_BOX(&add_norm));
  m.impl("gated_norm", TORCH_BOX(&gated_norm));
  m.impl("norm_forward", TORCH_BOX(&norm_forward));
  m.impl("add_norm_forward", TORCH_BOX(&add_norm_forward));
  m.impl("norm_backward", TORCH_BOX(&norm_backward));
}
