// The small operators that stand in for torch's in a graph, and the program's C interface.
#include "call.h"
#include "elementwise.h"

namespace opdeck::replay {
namespace {

enum Function { kCopy, kAdd, kSubtract, kMultiply, kDivide, kAtLeast };

void check_out(const Tensor& out) {
  OPDECK_CHECK(out.dim() <= Walk::kMostDims, "out may have at most 8 dimensions");
}

void copy(const Tensor& out, const Tensor& x, const int64_t* index, int64_t index_step) {
  const Walk walk(x.sizes(), out.strides(), x.strides(), x.strides());
  const auto as = [&]<class T>(T) {
    launch_copy(walk, mutable_data<T>(out), data<T>(x), index, index_step);
  };
  switch (x.element_size()) {
    case 1: return as(uint8_t{});
    case 2: return as(uint16_t{});
    case 4: return as(uint32_t{});
    case 8: return as(uint64_t{});
    default: return as(std::array<uint64_t, 2>{});
  }
}

void elementwise_(Tensor out, Tensor x, Tensor y, int64_t function) {
  OPDECK_CHECK(kCopy <= function && function <= kAtLeast, "there is no function ", function);
  check_out(out);
  check_shape(x, out.sizes(), "x"), check_shape(y, out.sizes(), "y");
  check_dtype(y, x.scalar_type(), "y");
  if (function == kCopy && x.scalar_type() == out.scalar_type()) return copy(out, x, nullptr, 0);
  check_floats(out, "out"), check_floats(x, "x");
  if (function != kCopy) check_dtype(x, out.scalar_type(), "x");
  const Walk walk(out.sizes(), out.strides(), x.strides(), y.strides());
  with_float_type(x.scalar_type(), [&]<class T>(T) {
    const auto map = [&]<class Out>(Out, auto formula) {
      launch_map(walk, mutable_data<Out>(out), data<T>(x), data<T>(y), formula);
    };
    switch (function) {
      case kAdd: return map(T{}, [](Floats a, Floats b) { return a + b; });
      case kSubtract: return map(T{}, [](Floats a, Floats b) { return a - b; });
      case kMultiply: return map(T{}, [](Floats a, Floats b) { return a * b; });
      case kDivide: return map(T{}, [](Floats a, Floats b) { return a / b; });
      case kAtLeast: return map(T{}, [](Floats a, Floats b) { return max(b, a); });
    }
    with_float_type(out.scalar_type(),
                    [&](auto to) { map(to, [](Floats a, Floats) { return a; }); });
  });
}

void place_(Tensor out, int64_t dim, Tensor index, Tensor x) {
  check_out(out);
  OPDECK_CHECK(0 <= dim && dim < out.dim(), "out has no dimension ", dim);
  check_dtype(index, Dtype::Long, "the index"), check_shape(index, {1}, "the index");
  std::vector<int64_t> slice(out.sizes().begin(), out.sizes().end());
  slice[dim] = 1;
  check_dtype(x, out.scalar_type(), "x"), check_shape(x, slice, "x");
  // A copy is checked and then used, so no write can change it in between.
  const Scratch<int64_t> memory(1);
  int64_t* checked = memory.get();
  launch([at = data<int64_t>(index), size = out.size(dim), checked] {
    *checked = *at;
    OPDECK_CHECK(0 <= *checked && *checked < size, "index ", *checked, " is out of range for ",
                 size);
  });
  copy(out, x, checked, out.stride(dim));
}

}  // namespace
}  // namespace opdeck::replay

using namespace opdeck::replay;
using opdeck::succeeds;

OPDECK_KERNELS(m) {
  m.impl("elementwise_", TORCH_BOX(&elementwise_));
  m.impl("place_", TORCH_BOX(&place_));
}

// Those that build a program give null or false when memory runs out.
OPDECK_EXPORT Program* opdeck_new_program() {
  Program* program = nullptr;
  succeeds([&] { program = new Program; });
  return program;
}

OPDECK_EXPORT bool opdeck_begin_step(Program* program, const AtenTensorHandle* results,
                                     int64_t count, int64_t alone) {
  return succeeds([&] { program->begin_step(results, count, alone); });
}

OPDECK_EXPORT bool opdeck_leave_step(Program* program) {
  return succeeds([&] { program->leave_step_to_caller(); });
}

OPDECK_EXPORT bool opdeck_watch(Program* program, const AtenTensorHandle* tensors, int64_t count) {
  return succeeds([&] {
    for (int64_t i = 0; i < count; ++i) program->watch(shared(tensors[i]));
  });
}

OPDECK_EXPORT bool opdeck_add_call(Program* program, const char* name, const char* overload,
                                   const int64_t* code, int64_t length,
                                   const AtenTensorHandle* tensors, int64_t inputs,
                                   int64_t results) {
  return succeeds([&] {
    const Call call(name, overload, code, length, tensors, inputs, results);
    opdeck::record(program, 1, 1, [call](int64_t, int64_t) { call(); });
  });
}

OPDECK_EXPORT int64_t opdeck_run(Program* program, int64_t step) { return program->run(step); }
OPDECK_EXPORT void opdeck_delete_program(Program* program) { delete program; }
