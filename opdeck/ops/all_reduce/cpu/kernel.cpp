// One step of a collective in shared memory: checks around core.h.
#include <opdeck/binding.h>

#include "core.h"

namespace opdeck::all_reduce {
namespace {

constexpr int64_t kGather = 0;

int64_t kind_of_sum(Dtype dtype) {
  return dtype == Dtype::Float ? 1 : dtype == Dtype::BFloat16 ? 2 : 3;
}

class Step {
 public:
  int64_t ranks, pitch, capacity;

  Step(const Tensor& segment, int64_t rank, int64_t step) : rank_(rank), step_(step) {
    check_dtype(segment, Dtype::Byte, "segment");
    OPDECK_CHECK(segment.dim() == 2 && segment.is_contiguous(),
                 "segment must be contiguous, with one row for each rank");
    ranks = segment.size(0), pitch = segment.size(1);
    capacity = (pitch - static_cast<int64_t>(sizeof(Header))) / 2;
    base_ = mutable_data<char>(segment);
    OPDECK_CHECK(capacity > 0 && pitch % 128 == 0 && reinterpret_cast<uintptr_t>(base_) % 8 == 0,
                 "a row of segment must be aligned, and hold a header and two slots");
    OPDECK_CHECK(0 <= rank && rank < ranks, "rank ", rank, " is not one of ", ranks);
  }

  Note& note(int64_t rank) const { return header(rank).notes[step_ % 2]; }
  char* slot(int64_t rank) const {
    return base_ + rank * pitch + sizeof(Header) + step_ % 2 * capacity;
  }

  // Posts x, and returns once every rank has posted its own.
  void meet(const Tensor& x, const Note& mine, double timeout) const {
    const int64_t bytes = mine.rows * mine.row_bytes;
    OPDECK_CHECK(bytes <= capacity, "x has ", bytes, " bytes, and a slot holds ", capacity);
    OPDECK_CHECK(timeout >= 0, "timeout must not be negative");
    const uint32_t last = header(rank_).step.load();
    if (last != step_) {
      OPDECK_CHECK(last + 1 == step_, "step ", step_, " does not follow step ", last);
      if (bytes) std::memcpy(slot(rank_), x.const_data_ptr(), bytes);
      note(rank_) = mine;
      announce(header(rank_), step_);
    }
    const auto began = Clock::now();
    for (int64_t other = 0; other < ranks; ++other) {
      OPDECK_ENSURE(await(header(other), step_, began, timeout), "rank ", other, " did not arrive");
      const Note& theirs = note(other);
      OPDECK_CHECK(theirs.tag == mine.tag && theirs.kind == mine.kind && theirs.rows == mine.rows &&
                       (mine.kind == kGather || theirs.row_bytes == mine.row_bytes),
                   "rank ", other, " is in another collective than rank ", rank_,
                   ": all ranks must make the same calls, with the same shapes and dtypes");
    }
  }

 private:
  Header& header(int64_t rank) const { return *reinterpret_cast<Header*>(base_ + rank * pitch); }

  char* base_;
  int64_t rank_;
  uint32_t step_;
};

void check_pair(const Tensor& out, const Tensor& x) {
  OPDECK_CHECK(x.is_cpu(), "x must be on the CPU");
  check_dtype(out, x.scalar_type(), "out");
  OPDECK_CHECK(x.is_contiguous() && out.is_contiguous(), "x and out must be contiguous");
}

void shared_sum(Tensor out, Tensor x, Tensor segment, int64_t rank, int64_t number, int64_t tag,
                double timeout) {
  check_floats(x, "x");
  check_pair(out, x);
  check_shape(out, x.sizes(), "out");
  const Step step(segment, rank, number);
  const int64_t n = x.numel(), size = x.element_size();
  step.meet(x, {tag, kind_of_sum(x.scalar_type()), 1, n * size}, timeout);
  with_float_type(x.scalar_type(), [&]<class T>(T) {
    sum_slots(step.slot(0), step.pitch, step.ranks, mutable_data<T>(out), n);
  });
}

void shared_gather(Tensor out, Tensor x, Tensor segment, int64_t rank, int64_t number, int64_t tag,
                   double timeout) {
  check_pair(out, x);
  const Rows source(x, "x"), target(out, "out");
  check_shape(out, with_last(x.sizes(), target.width), "out");
  const Step step(segment, rank, number);
  const int64_t rows = source.count, size = x.element_size(), pitch = target.width * size;
  step.meet(x, {tag, kGather, rows, source.width * size}, timeout);

  std::vector<int64_t> widths(step.ranks);
  int64_t total = 0;
  for (int64_t other = 0; rows && other < step.ranks; ++other) {
    total += widths[other] = step.note(other).row_bytes;
    OPDECK_CHECK(0 <= widths[other] && widths[other] <= step.capacity / rows, "rank ", other,
                 " posted more than a slot holds");
  }
  OPDECK_CHECK(!rows || total == pitch, "the ranks posted rows of ", total,
               " bytes in all, and out has rows of ", pitch);
  char* to = mutable_data<char>(out);
  for (int64_t row = 0; pitch && row < rows; ++row) {
    for (int64_t other = 0; other < step.ranks; to += widths[other++]) {
      std::memcpy(to, step.slot(other) + row * widths[other], widths[other]);
    }
  }
}

}  // namespace
}  // namespace opdeck::all_reduce

OPDECK_KERNELS(m) {
  using namespace opdeck::all_reduce;
  m.impl("shared_sum", TORCH_BOX(&shared_sum));
  m.impl("shared_gather", TORCH_BOX(&shared_gather));
}
