// The quantizer's operators on the CPU: checks, outputs and threads around core.h.
#include <opdeck/binding.h>

#include "core.h"

namespace opdeck::quantizer {
namespace {

// How rows divide into groups and bytes, and into spans that threads can take independently.
struct Layout {
  Shape shape;
  int64_t rows, width, bits, group_size, groups, row_bytes;

  Layout(Shape shape, int64_t rows, int64_t width, int64_t bits, int64_t size)
      : shape(shape), rows(rows), width(width), bits(bits) {
    OPDECK_CHECK(bits == 2 || bits == 4 || bits == 8, "bits must be 2, 4 or 8, not ", bits);
    OPDECK_CHECK(size > 0, "group_size must be positive, not ", size);
    OPDECK_CHECK(width >= 0, "width must not be negative, but is ", width);
    group_size = std::clamp<int64_t>(width, 1, size);
    groups = divide_up(width, group_size);
    row_bytes = divide_up(width, 8 / bits);
  }

  Tensor new_codes() const { return empty(with_last(shape, row_bytes), Dtype::Byte); }
  Tensor new_per_group() const { return empty(with_last(shape, groups), Dtype::Float); }

  Tensor checked_per_group(const Tensor& tensor, const char* name) const {
    check_dtype(tensor, Dtype::Float, name);
    check_shape(tensor, with_last(shape, groups), name);
    return contiguous(tensor);
  }

  // Calls body(row, span), in parallel.
  template <class Body>
  void for_each_span(const Body& body) const {
    if (width == 0) return;
    const int64_t to_fill_bytes = group_size % (8 / bits) ? 4 : 1;
    const int64_t span_groups =
        divide_up(divide_up(kBlock, group_size), to_fill_bytes) * to_fill_bytes;
    const int64_t length = std::min(width, span_groups * group_size);
    const int64_t spans = divide_up(width, length);
    parallel_for(rows * spans, grain_for(length), [&](int64_t first, int64_t last) {
      int64_t row = first / spans, span = first % spans;
      for (int64_t task = first; task < last; ++task) {
        const int64_t begin = span * length;
        body(row, Span{begin, std::min(width, begin + length), group_size, span * span_groups});
        if (++span == spans) span = 0, ++row;
      }
    });
  }
};

Rows float_rows(const Tensor& x) {
  check_floats(x, "x");
  return Rows(x, "x");
}

Rounding rounding_between(int64_t low, int64_t high, const OptionalTensor& seed) {
  Rounding rounding{static_cast<float>(low), static_cast<float>(high), seed.has_value(), {}};
  if (seed) {
    check_dtype(*seed, Dtype::Long, "seed");
    check_shape(*seed, {2}, "seed");
    for (int i : {0, 1}) rounding.seed[i] = data<int64_t>(*seed)[i * seed->stride(0)];
  }
  return rounding;
}

Rounding rounding_for(const Layout& layout, bool symmetric, const OptionalTensor& seed) {
  const int64_t top = (1 << (layout.bits - symmetric)) - 1;
  return rounding_between(symmetric ? -top : 0, top, seed);
}

// Calls body(values, count, index) for each group, in parallel.
template <class Body>
void for_each_group(const Rows& x, const Layout& layout, const Body& body) {
  with_float_type(x.tensor.scalar_type(), [&]<class T>(T) {
    const T* xs = x.data<T>();
    layout.for_each_span([&](int64_t row, Span span) {
      span.for_each_group(span.begin, span.end, [&](int64_t group, int64_t start, int64_t n) {
        body(xs + row * x.stride + start, n, row * layout.groups + group);
      });
    });
  });
}

std::tuple<Tensor, Tensor> group_range(Tensor input, int64_t group_size) {
  const Rows x = float_rows(input);
  const Layout layout(input.sizes(), x.count, x.width, 8, group_size);
  const Tensor least = layout.new_per_group(), greatest = layout.new_per_group();
  float *lows = mutable_data<float>(least), *highs = mutable_data<float>(greatest);
  for_each_group(x, layout, [&](const auto* values, int64_t n, int64_t index) {
    const Range range = range_of(values, n);
    lows[index] = range.least[0], highs[index] = range.greatest[0];
  });
  return {least, greatest};
}

// If `find_grids` is set, each span's steps and offsets are written just before they are used.
Tensor encode_rows(const Rows& x, const Layout& layout, float* step, float* offset,
                   const Rounding& rounding, bool find_grids) {
  Tensor codes = layout.new_codes();
  uint8_t* packed = mutable_data<uint8_t>(codes);
  with_float_type(x.tensor.scalar_type(), [&]<class T>(T) {
    const T* xs = x.data<T>();
    layout.for_each_span([&](int64_t row, Span span) {
      const T* values = xs + row * x.stride;
      float *steps = step + row * layout.groups;
      float *offsets = offset ? offset + row * layout.groups : nullptr;
      if (find_grids) {
        span.for_each_group(span.begin, span.end, [&](int64_t group, int64_t start, int64_t n) {
          const Grid grid = grid_of(values + start, n, rounding);
          steps[group] = grid.step[0], offsets[group] = grid.offset[0];
        });
      }
      encode_span(values, steps, offsets, packed + row * layout.row_bytes, span, row * x.width,
                  layout.bits, rounding);
    });
  });
  return codes;
}

Tensor encode(Tensor input, Tensor step, OptionalTensor offset, OptionalTensor seed, int64_t bits,
              int64_t group_size, int64_t low, int64_t high) {
  const Rows x = float_rows(input);
  const Layout layout(input.sizes(), x.count, x.width, bits, group_size);
  OPDECK_CHECK(low <= high && low >= -(1 << (bits - 1)) && high < 1 << (bits - (low < 0)),
               "codes from ", low, " to ", high, " do not fit ", bits, " bits");
  step = layout.checked_per_group(step, "step");
  if (offset) offset = layout.checked_per_group(*offset, "offset");
  return encode_rows(x, layout, const_cast<float*>(data<float>(step)),
                     const_cast<float*>(data<float>(offset)), rounding_between(low, high, seed),
                     false);
}

std::tuple<Tensor, Tensor, Tensor> quantize(Tensor input, OptionalTensor seed, int64_t bits,
                                            int64_t group_size, bool symmetric) {
  const Rows x = float_rows(input);
  const Layout layout(input.sizes(), x.count, x.width, bits, group_size);
  const Tensor step = layout.new_per_group(), offset = layout.new_per_group();
  const Tensor codes =
      encode_rows(x, layout, mutable_data<float>(step), mutable_data<float>(offset),
                  rounding_for(layout, symmetric, seed), true);
  return {codes, step, offset};
}

Tensor dequantize(Tensor codes, Tensor step, OptionalTensor offset, int64_t bits,
                  int64_t group_size, int64_t width, bool is_signed, Dtype dtype) {
  check_dtype(codes, Dtype::Byte, "codes");
  const Rows packed(codes, "codes");
  const Layout layout(codes.sizes(), packed.count, width, bits, group_size);
  check_shape(codes, with_last(codes.sizes(), layout.row_bytes), "codes");
  step = layout.checked_per_group(step, "step");
  if (offset) offset = layout.checked_per_group(*offset, "offset");
  Tensor y = empty(with_last(codes.sizes(), width), dtype);
  const uint8_t* bytes = packed.data<uint8_t>();
  const float *steps = data<float>(step), *offsets = data<float>(offset);
  with_float_type(dtype, [&]<class T>(T) {
    T* ys = mutable_data<T>(y);
    layout.for_each_span([&](int64_t row, Span span) {
      const int64_t first = row * layout.groups;
      dequantize_span(bytes + row * packed.stride, steps + first,
                      offsets ? offsets + first : nullptr, ys + row * width, span, bits, is_signed);
    });
  });
  return y;
}

void fake_quantize_into(const Rows& x, const Tensor& y, int64_t y_stride,
                        const OptionalTensor& seed, int64_t bits, int64_t group_size,
                        bool symmetric) {
  const Layout layout(y.sizes(), x.count, x.width, bits, group_size);
  const Rounding rounding = rounding_for(layout, symmetric, seed);
  with_float_type(y.scalar_type(), [&]<class T>(T) {
    T* ys = mutable_data<T>(y);  // first, as it may give a copy-on-write tensor new memory
    const T* xs = x.data<T>();
    layout.for_each_span([&](int64_t row, Span span) {
      fake_quantize_span(xs + row * x.stride, ys + row * y_stride, span, row * x.width, rounding);
    });
  });
}

Tensor fake_quantize(Tensor input, OptionalTensor seed, int64_t bits, int64_t group_size,
                     bool symmetric) {
  const Rows x = float_rows(input);
  Tensor y = empty(input.sizes(), input.scalar_type());
  fake_quantize_into(x, y, x.width, seed, bits, group_size, symmetric);
  return y;
}

void fake_quantize_(Tensor input, OptionalTensor seed, int64_t bits, int64_t group_size,
                    bool symmetric) {
  const Rows x = float_rows(input);
  const Shape sizes = input.sizes(), strides = input.strides();
  const int64_t least = strides.back() == 1 ? x.width : 1;
  bool overlaps = x.width > 1 && strides.back() == 0;
  for (size_t i = 0; i + 1 < sizes.size(); ++i) overlaps |= sizes[i] > 1 && strides[i] < least;
  OPDECK_CHECK(!overlaps || input.numel() == 0,
               "x cannot be written in place, since some of its elements share memory");
  fake_quantize_into(x, x.tensor, x.stride, seed, bits, group_size, symmetric);
  if (x.tensor.get() != input.get()) copy_into(input, x.tensor);
}

}  // namespace
}  // namespace opdeck::quantizer

OPDECK_KERNELS(m) {
  using namespace opdeck::quantizer;
  m.impl("quantize", TORCH_BOX(&quantize));
  m.impl("fake_quantize", TORCH_BOX(&fake_quantize));
  m.impl("fake_quantize_", TORCH_BOX(&fake_quantize_));
  m.impl("dequantize", TORCH_BOX(&dequantize));
  m.impl("group_range", TORCH_BOX(&group_range));
  m.impl("encode", TORCH_BOX(&encode));
}
