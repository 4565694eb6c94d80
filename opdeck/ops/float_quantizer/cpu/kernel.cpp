// Checks the arguments, and shares the groups out among the threads.
#include <opdeck/binding.h>

#include "core.h"

namespace opdeck::float_quantizer {
namespace {

Format checked_format(int64_t size, int64_t exponent_bits, int64_t mantissa_bits, double largest) {
  const bool is_small =
      0 <= exponent_bits && exponent_bits <= 5 && 1 <= mantissa_bits && mantissa_bits <= 10;
  const int64_t bits = is_small ? 1 + std::max<int64_t>(exponent_bits, 1) + mantissa_bits : 0;
  OPDECK_CHECK(exponent_bits != 1 &&
                   (bits == 8 || (exponent_bits && (bits == 4 || bits == 6 || bits == 12))),
               "no format has ", exponent_bits, " exponent bits and ", mantissa_bits,
               " mantissa bits");
  const int top = exponent_bits ? 1 << (exponent_bits - 1) : 0;
  OPDECK_CHECK(1 <= largest && largest <= std::ldexp(2 - std::ldexp(1.0, -mantissa_bits), top),
               "largest is out of range");
  OPDECK_CHECK(0 < size && size < int64_t{1} << 40 && size * bits % 8 == 0, "a group of ", size,
               " values of ", bits, " bits does not fill whole bytes");
  return Format(exponent_bits, mantissa_bits, largest);
}

// Calls body(T, bits, first, second), with the last three as constants.
template <class Body>
void with_constants(Dtype dtype, int bits, bool first, bool second, Body&& body) {
  const auto either = [](bool flag, auto&& then) {
    flag ? then(std::true_type{}) : then(std::false_type{});
  };
  with_float_type(dtype, [&](auto value) {
    const auto with = [&](auto count) {
      either(first, [&](auto a) { either(second, [&](auto b) { body(value, count, a, b); }); });
    };
    if (bits == 4) with(std::integral_constant<int, 4>{});
    if (bits == 6) with(std::integral_constant<int, 6>{});
    if (bits == 8) with(std::integral_constant<int, 8>{});
    if (bits == 12) with(std::integral_constant<int, 12>{});
  });
}

std::tuple<Tensor, Tensor> encode_floats(Tensor input, OptionalTensor noise, int64_t size,
                                         int64_t exponent_bits, int64_t mantissa_bits,
                                         double largest, bool shares_exponent) {
  check_floats(input, "x");
  OPDECK_CHECK(input.dim() > 0, "x must have at least one dimension");
  const Format f = checked_format(size, exponent_bits, mantissa_bits, largest);
  const int64_t width = input.sizes().back();
  OPDECK_CHECK(width % size == 0, "a row of ", width, " values is not groups of ", size);
  if (noise) {
    check_dtype(*noise, Dtype::Float, "noise");
    check_shape(*noise, input.sizes(), "noise");
    noise = contiguous(*noise);
  }
  const Tensor x = contiguous(input);
  Tensor codes = empty(with_last(x.sizes(), width / size * (size * f.bits / 8)), Dtype::Byte);
  Tensor scale =
      empty(with_last(x.sizes(), width / size), shares_exponent ? Dtype::Byte : Dtype::Float);
  uint8_t* const to = mutable_data<uint8_t>(codes);
  void* const scales = scale.mutable_data_ptr();
  const float* const noise_values = data<float>(noise);
  with_constants(
      x.scalar_type(), f.bits, shares_exponent, noise.has_value(),
      [&]<class T, class Bits, class Shared, class Stochastic>(T, Bits, Shared, Stochastic) {
        const T* const values = data<T>(x);
        parallel_for(scale.numel(), grain_for(size), [&](int64_t begin, int64_t end) {
          encode<Bits::value, Shared::value, Stochastic::value>(values, noise_values, size, begin,
                                                                end, f, to, scales);
        });
      });
  return {codes, scale};
}

Tensor decode_floats(Tensor given, Tensor given_scale, int64_t size, int64_t exponent_bits,
                     int64_t mantissa_bits, double largest, Dtype dtype) {
  check_dtype(given, Dtype::Byte, "codes");
  OPDECK_CHECK(given.dim() > 0, "codes must have at least one dimension");
  check_floats(dtype, "dtype");
  const Format f = checked_format(size, exponent_bits, mantissa_bits, largest);
  const int64_t each = size * f.bits / 8, width = given.sizes().back();
  OPDECK_CHECK(width % each == 0, "a row of ", width, " bytes is not groups of ", each);
  const bool is_shared = given_scale.scalar_type() == Dtype::Byte;
  check_dtype(given_scale, is_shared ? Dtype::Byte : Dtype::Float, "scale");
  check_shape(given_scale, with_last(given.sizes(), width / each), "scale");
  const Tensor codes = contiguous(given), scale = contiguous(given_scale);
  Tensor y = empty(with_last(codes.sizes(), width / each * size), dtype);
  const uint8_t* const from = data<uint8_t>(codes);
  const void* const scales = scale.const_data_ptr();
  with_constants(dtype, f.bits, is_shared, f.last_code + 1 < 1 << (f.bits - 1),
                 [&]<class T, class Bits, class Shared, class Specials>(T, Bits, Shared, Specials) {
                   T* const to = mutable_data<T>(y);
                   parallel_for(scale.numel(), grain_for(size), [&](int64_t begin, int64_t end) {
                     decode<Bits::value, Shared::value, Specials::value>(
                         from, scales, size, begin * size, end * size, f, to);
                   });
                 });
  return y;
}

}  // namespace
}  // namespace opdeck::float_quantizer

OPDECK_KERNELS(m) {
  m.impl("encode_floats", TORCH_BOX(&opdeck::float_quantizer::encode_floats));
  m.impl("decode_floats", TORCH_BOX(&opdeck::float_quantizer::decode_floats));
}
