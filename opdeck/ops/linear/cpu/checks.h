// The checks of a product's arguments, for each packing.
#pragma once

#include <opdeck/binding.h>

#include "format.h"

namespace opdeck::linear {

// A matrix or a stack of them, whose shape has been checked.
struct Weight {
  Tensor tensor;  // contiguous
  int64_t out_features;
  Format format;

  int64_t tiles() const { return divide_up(out_features, kTile); }
};

inline void check_sizes(int64_t out_features, int64_t in_features, int64_t group_size) {
  OPDECK_CHECK(0 < group_size && group_size <= in_features && in_features < int64_t{1} << 40,
               "group_size must be from 1 to in_features (", in_features, "), not ", group_size);
  OPDECK_CHECK(out_features > 0, "out_features must be positive, not ", out_features);
}

// `tile` is the shape that the packing gives a tile.
inline Weight checked_weight(const Tensor& weight, int64_t out_features, const Format& format,
                             std::initializer_list<int64_t> tile, bool is_stack) {
  check_dtype(weight, Dtype::Byte, "weight");
  int64_t shape[4];
  size_t rank = 0;
  if (is_stack) shape[rank++] = weight.dim() ? weight.size(0) : 0;
  shape[rank++] = divide_up(out_features, kTile);
  for (int64_t size : tile) shape[rank++] = size;
  check_shape(weight, Shape(shape, rank), "weight");
  return {contiguous(weight), out_features, format};
}

// In layout.py's tiles. The shape of `like` says whether their headers are wide.
inline Weight in_tiles(const Tensor& weight, const Tensor& like, int64_t out_features,
                       int64_t in_features, int64_t bits, int64_t group_size,
                       bool is_stack = false) {
  OPDECK_CHECK(bits == 4 || bits == 8, "bits must be 4 or 8, not ", bits);
  check_sizes(out_features, in_features, group_size);
  const Format wide = Format::of_tiles(in_features, bits, group_size, true);
  const Shape sizes = like.sizes();
  const bool is_wide = !sizes.empty() && sizes.back() == wide.group_bytes();
  const Format format = Format::of_tiles(in_features, bits, group_size, is_wide);
  return checked_weight(weight, out_features, format,
                        {divide_up(in_features, group_size), format.group_bytes()}, is_stack);
}

inline Weight in_compact(const Tensor& weight, int64_t out_features, int64_t in_features,
                         int64_t bits, int64_t group_size, int64_t levels, int64_t scales,
                         bool is_stack = false) {
  const bool is_known = 0 <= levels && levels <= int(Levels::kFp4) && 0 <= scales &&
                        scales <= int(Scales::kMultiples) &&
                        !(Levels(levels) == Levels::kOffsets && Scales(scales) == Scales::kPowers);
  OPDECK_CHECK(is_known, "no scheme has levels ", levels, " and scales ", scales);
  check_sizes(out_features, in_features, group_size);
  OPDECK_CHECK((4 <= bits && bits <= 6) || bits == 8, "bits must be 4, 5, 6 or 8, not ", bits);
  const auto format =
      Format::of_compact(in_features, bits, group_size, Levels(levels), Scales(scales));
  OPDECK_CHECK(!format.table() || bits == 4, "bits must be 4 for a table of levels, not ", bits);
  OPDECK_CHECK(group_size % kBlock == 0 || format.has_halves || group_size == in_features,
               "group_size must be 16, a multiple of 32 or in_features, not ", group_size);
  OPDECK_CHECK(!format.unit_bytes() || kUnitBlocks % format.blocks_in_group == 0,
               "group_size must divide 256 for scales that are multiples, not ", group_size);
  return checked_weight(weight, out_features, format, {format.tile_bytes()}, is_stack);
}

inline Rows checked_input(const Tensor& input, int64_t width, const char* name) {
  check_floats(input, name);
  const Rows rows(input, name);
  OPDECK_CHECK(rows.width == width, name, " must end in ", width, " features, not ",
               describe(input.sizes()));
  return rows;
}

// In fp32, and contiguous.
inline OptionalTensor checked_bias(const OptionalTensor& bias, int64_t out_features) {
  if (!bias) return bias;
  check_floats(*bias, "bias");
  check_shape(*bias, {out_features}, "bias");
  return contiguous(*bias, Dtype::Float);
}

inline void check_counts(size_t weights, size_t biases, size_t out_features) {
  OPDECK_CHECK(weights > 0 && out_features == weights && (biases == 0 || biases == weights),
               "each of one or more weights needs its out_features, and a bias if any has one");
}

inline void check_range(const int64_t* indices, int64_t count, int64_t rows) {
  for (int64_t i = 0; i < count; ++i) {
    OPDECK_CHECK(0 <= indices[i] && indices[i] < rows, "index ", indices[i], " at position ", i,
                 " is out of range for ", rows, " rows");
  }
}

}  // namespace opdeck::linear
