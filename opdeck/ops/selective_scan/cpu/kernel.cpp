// The selective scan on the CPU: its checks, and its two passes.
#include "../../_common/in_place.h"
#include "core.h"

namespace opdeck::selective_scan {
namespace {

// Replaces the tensor by a copy if it has gaps along its last dimension.
Values values_of(Tensor& tensor) {
  if (tensor.sizes().back() > 1 && tensor.strides().back() != 1) tensor = contiguous(tensor);
  const int64_t item_size = tensor.element_size();
  Values values{data<char>(tensor), tensor.scalar_type(), item_size};
  for (int64_t d = 0; d + 1 < tensor.dim(); ++d) values.strides[d] = tensor.stride(d) * item_size;
  return values;
}
Values values_of(OptionalTensor& tensor) { return tensor ? values_of(*tensor) : Values{}; }

Tensor selective_scan_(Tensor x, Tensor dt, Tensor A, Tensor B, Tensor C, OptionalTensor D,
                       OptionalTensor gate, OptionalTensor dt_bias, bool dt_softplus, double dt_min,
                       double dt_max, Tensor state) {
  check_floats(x, "x"), check_floats(dt, "dt"), check_floats(A, "A");
  check_floats(B, "B"), check_floats(C, "C");
  if (D) check_floats(*D, "D");
  if (gate) check_floats(*gate, "gate");
  if (dt_bias) check_floats(*dt_bias, "dt_bias");
  check_floats(state, "state");
  OPDECK_CHECK(x.dim() == 3 && dt.dim() == 3, "x and dt must have three dimensions, not ",
               describe(x.sizes()), " and ", describe(dt.sizes()));
  OPDECK_CHECK(B.dim() == 4, "B must have four dimensions, not ", describe(B.sizes()));
  const int64_t batch = x.size(0), tokens = x.size(1), channels = x.size(2), heads = dt.size(2);
  const int64_t groups = B.size(2), size = B.size(3);
  OPDECK_CHECK(heads > 0 && channels % heads == 0, "dt's ", heads, " heads must divide x's ",
               channels, " channels");
  OPDECK_CHECK(groups > 0 && heads % groups == 0, "B's ", groups, " groups must divide dt's ",
               heads, " heads");
  const bool is_mamba_1 = A.dim() == 2;
  check_shape(dt, {batch, tokens, is_mamba_1 ? channels : heads}, "dt");
  is_mamba_1 ? check_shape(A, {heads, size}, "A") : check_shape(A, Shape(heads), "A");
  check_shape(B, {batch, tokens, groups, size}, "B");
  check_shape(C, B.sizes(), "C");
  if (D) check_shape(*D, Shape(heads), "D");
  if (gate) check_shape(*gate, x.sizes(), "gate");
  if (dt_bias) check_shape(*dt_bias, Shape(heads), "dt_bias");
  OPDECK_CHECK(dt_min <= dt_max, "dt's limits must be in order");
  check_shape(state, {batch, channels, size}, "state");
  check_writable(state, "state");

  Tensor y = empty(x.sizes(), x.scalar_type());
  if (y.numel() == 0) return y;
  const int64_t rows = batch * tokens, step_count = rows * Scan::padded(heads);
  const Scratch<float> steps(step_count), decays(is_mamba_1 ? 0 : step_count);
  const Scratch<float> projections(rows * groups * 2 * Scan::padded(size));
  update_in_place(state, Dtype::Float, [&](const Tensor& dense) {
    const Scan scan{values_of(x),
                    values_of(dt),
                    values_of(A),
                    values_of(B),
                    values_of(C),
                    values_of(D),
                    values_of(gate),
                    values_of(dt_bias),
                    dt_softplus,
                    is_mamba_1,
                    static_cast<float>(dt_min),
                    static_cast<float>(dt_max),
                    tokens,
                    channels,
                    heads,
                    groups,
                    size,
                    mutable_data<float>(dense),
                    mutable_data<char>(y),
                    steps.get(),
                    decays.get(),
                    projections.get()};
    launch(rows, grain_for(8 * heads + 2 * groups * size), [=](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) scan.prepare(row);
    });
    const int64_t blocks = batch * scan.runs() * scan.blocks_in_run();
    launch(blocks, grain_for(tokens * kLanes * size), [=](int64_t begin, int64_t end) {
      for (int64_t token = 0; token < tokens; token += kSpan) {
        for (int64_t block = begin; block < end; ++block) {
          scan.run(block, token, std::min(tokens, token + kSpan));
        }
      }
    });
  });
  return y;
}

}  // namespace
}  // namespace opdeck::selective_scan

OPDECK_KERNELS(m) {
  m.impl("selective_scan_", TORCH_BOX(&opdeck::selective_scan::selective_scan_));
}
