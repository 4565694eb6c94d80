// The embedding operator on the CPU: checks, threads and errors around core.h.
#include <opdeck/binding.h>

#include <atomic>

#include "core.h"

namespace opdeck::embedding {
namespace {

constexpr int64_t kMaxWidth = 1 << 24;

void check_vector(const Tensor& tensor, const char* name) {
  OPDECK_CHECK(tensor.is_cpu(), name, " must be on the CPU, like the other tensors");
  OPDECK_CHECK(tensor.dim() == 1, name, " must be 1-D, not ", tensor.dim(), "-D");
}

// For what is too large to copy, or is written.
void check_in_place(const Tensor& tensor, Dtype dtype, const char* name) {
  check_vector(tensor, name);
  check_dtype(tensor, dtype, name);
  OPDECK_CHECK(tensor.is_contiguous(), name, " must be contiguous");
}

Integers integers(Tensor& tensor, const char* name) {
  check_vector(tensor, name);
  check_indices(tensor, name);
  tensor = contiguous(tensor);
  return {tensor.const_data_ptr(), tensor.scalar_type() == Dtype::Long};
}

bool lies_within(const Feature& f, int64_t weight_bytes, int64_t remap_size) {
  int64_t bytes;
  return f.start >= 0 && f.start % 4 == 0 && f.start <= weight_bytes && f.rows >= 0 &&
         !__builtin_mul_overflow(f.rows, row_bytes(f.width, f.bits), &bytes) &&
         bytes <= weight_bytes - f.start - kSlackBytes && f.limit >= 0 &&
         (f.remap_start == kNoRemapping
              ? f.limit == f.rows
              : f.remap_start >= 0 && f.remap_start <= remap_size - f.limit);
}

void check_layout(const Lookup& call, int64_t weight_bytes, int64_t remap_size) {
  int64_t column = 0;
  for (int64_t number = 0; number < call.feature_count; ++number) {
    const Feature& f = call.features[number];
    const bool known = f.bits == 2 || f.bits == 4 || f.bits == 8 || f.bits == 16 || f.bits == 32;
    OPDECK_CHECK(known && f.width > 0 && f.width <= call.max_width &&
                     (call.pooling == kNone ? f.width == call.width : f.column == column) &&
                     lies_within(f, weight_bytes, remap_size),
                 "the layout of feature ", number, " does not fit the tensors");
    column += f.width;
  }
  OPDECK_CHECK(call.pooling == kNone || column == call.width,
               "the layout's widths do not add up to width");
}

// The lookup only counts bad bags and indices. This finds the first, whichever thread met it.
[[noreturn]] void raise_first_fault(const Lookup& call) {
  for (int64_t bag = 0; bag < call.bag_count(); ++bag) {
    OPDECK_CHECK(call.is_bag(bag), "offsets ", call.offsets[bag], ", ", call.offsets[bag + 1],
                 " at position ", bag, " are invalid for table ",
                 call.features[bag / call.batch].table, " (feature ", bag / call.batch,
                 "): offsets must run from 0 to ", call.index_count,
                 ", the number of indices, and never decrease");
  }
  for (int64_t position = 0, number = 0; position < call.index_count; ++position) {
    while (number + 1 < call.feature_count && call.offsets[(number + 1) * call.batch] <= position) {
      ++number;
    }
    const Feature& feature = call.features[number];
    const int64_t index = call.indices[position];
    OPDECK_CHECK(call.find_row(feature, index) != kBad, "index ", index, " at position ", position,
                 index >= 0 && index < feature.limit ? " is remapped outside"
                                                     : " is out of range for",
                 " table ", feature.table, " (feature ", number, "), which takes indices in [0, ",
                 feature.limit, ")");
  }
  fail("indices or offsets changed during the lookup");
}

// Calls body(worker, begin, end) over [0, items). Threads take pieces as they come free, because
// features differ widely in bag length.
template <class Body>
Faults share_out(const Lookup& call, int64_t items, const Body& body) {
  constexpr double kValuesForAThread = 32768, kValuesInAPiece = 1 << 19;
  const double mean_width = call.pooling == kNone ? call.width : call.width / call.feature_count;
  const double values = std::max(call.index_count, items) * std::max(mean_width, 32.0);
  const int64_t threads = std::clamp<double>(values / kValuesForAThread, 1, thread_count());
  const int64_t each = std::clamp<double>(values / kValuesInAPiece / threads, 1, 64);
  const int64_t piece = divide_up(items, threads * each);
  std::atomic<int64_t> next = threads * piece, bad_indices = 0, bad_bags = 0;
  parallel_for(threads, 1, [&](int64_t first, int64_t last) {
    Worker worker(call);
    body(worker, std::min(first * piece, items), std::min(last * piece, items));
    for (int64_t begin; piece && (begin = next.fetch_add(piece)) < items;) {
      body(worker, begin, std::min(begin + piece, items));
    }
    bad_indices += worker.faults.indices, bad_bags += worker.faults.bags;
  });
  return {bad_indices, bad_bags};
}

Faults look_up_pooled(const Lookup& call) {
  return share_out(call, call.bag_count(), [](Worker& worker, int64_t begin, int64_t end) {
    worker.pool_bags(begin, end);
  });
}

Faults look_up_unpooled(const Lookup& call) {
  int64_t bad_bags = 0;
  for (int64_t bag = 0; bag < call.bag_count(); ++bag) bad_bags += !call.is_bag(bag);
  if (bad_bags) {  // no position's table is certain
    if (call.index_count) {
      std::memset(call.output, 0, call.index_count * call.width * call.output_size);
    }
    return {0, bad_bags};
  }
  return share_out(call, call.index_count, [&](Worker& worker, int64_t begin, int64_t end) {
    for (int64_t f = 0; f < call.feature_count; ++f) {
      worker.copy_rows(call.features[f], std::max(begin, call.offsets[f * call.batch]),
                       std::min(end, call.offsets[(f + 1) * call.batch]));
    }
  });
}

Tensor embedding_lookup(Tensor weights, Tensor layout, OptionalTensor remapping, Tensor indices,
                        Tensor offsets, OptionalTensor per_sample_weights, OptionalTensor status,
                        int64_t pooling, int64_t width, int64_t max_width, Dtype dtype) {
  check_in_place(weights, Dtype::Byte, "weights");
  if (remapping) check_in_place(*remapping, Dtype::Int, "remapping");
  if (status) {
    check_in_place(*status, Dtype::Long, "status");
    check_shape(*status, {2}, "status");
  }
  check_dtype(layout, Dtype::Long, "layout");
  OPDECK_CHECK(layout.dim() == 2 && layout.size(0) > 0 && layout.size(1) == 8,
               "layout must be [F, 8]");
  layout = contiguous(layout);
  OPDECK_CHECK(pooling >= kSum && pooling <= kNone, "pooling must be 0, 1 or 2");
  OPDECK_CHECK(max_width > 0 && max_width <= std::min(width, kMaxWidth),
               "max_width does not fit width");
  check_floats(dtype, "dtype");

  Lookup call{};
  call.weights = data<uint8_t>(weights), call.features = data<Feature>(layout);
  call.remapping = data<int32_t>(remapping);
  call.indices = integers(indices, "indices"), call.offsets = integers(offsets, "offsets");
  call.feature_count = layout.size(0), call.index_count = indices.numel();
  call.width = width, call.max_width = max_width, call.pooling = static_cast<Pooling>(pooling);
  const int64_t bags = offsets.numel() - 1;
  OPDECK_CHECK(bags >= 0 && bags % call.feature_count == 0,
               "offsets must have features * batch + 1 entries, but has ", bags + 1, " for ",
               call.feature_count, " features");
  OPDECK_CHECK(bags > 0 || call.index_count == 0,
               "there are indices, but offsets has no bag for them");
  call.batch = bags / call.feature_count;
  if (per_sample_weights) {
    check_vector(*per_sample_weights, "per_sample_weights");
    check_floats(*per_sample_weights, "per_sample_weights");
    OPDECK_CHECK(pooling != kNone, "per_sample_weights need sum or mean pooling");
    OPDECK_CHECK(per_sample_weights->numel() == call.index_count,
                 "per_sample_weights must have the shape of indices");
    per_sample_weights = contiguous(*per_sample_weights, Dtype::Float);
    call.per_sample_weights = data<float>(per_sample_weights);
  }
  check_layout(call, weights.numel(), remapping ? remapping->numel() : 0);

  Tensor output = empty({pooling == kNone ? call.index_count : call.batch, width}, dtype);
  call.output = mutable_data<char>(output);
  with_float_type(dtype, [&]<class T>(T) {
    call.output_size = sizeof(T), call.copy_out = copy_out<T>;
  });
  const Faults faults = pooling == kNone ? look_up_unpooled(call) : look_up_pooled(call);
  if (faults.indices || faults.bags) {
    if (!status) raise_first_fault(call);
    // Several serving threads may share one module.
    int64_t* counts = mutable_data<int64_t>(*status);
    __atomic_fetch_add(counts, faults.indices, __ATOMIC_RELAXED);
    __atomic_fetch_add(counts + 1, faults.bags, __ATOMIC_RELAXED);
  }
  return output;
}

}  // namespace
}  // namespace opdeck::embedding

OPDECK_KERNELS(m) { m.impl("embedding_lookup", TORCH_BOX(&opdeck::embedding::embedding_lookup)); }
