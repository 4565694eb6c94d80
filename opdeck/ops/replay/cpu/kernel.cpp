// The small operators that stand in for torch's in a graph, and the program's C interface.
#include "call.h"
#include "elementwise.h"

namespace opdeck::replay {
namespace {

void check_out(const Tensor& out) {
  OPDECK_CHECK(out.dim() <= Walk<1>::kMostDims, "out may have at most 8 dimensions");
}

// Calls body(T{}) with a type as large as one of the tensor's values.
template <class Body>
void with_bits_of(const Tensor& tensor, const Body& body) {
  switch (tensor.element_size()) {
    case 1: return body(uint8_t{});
    case 2: return body(uint16_t{});
    case 4: return body(uint32_t{});
    case 8: return body(uint64_t{});
    default: return body(std::array<uint64_t, 2>{});
  }
}

void copy(const Tensor& out, const Tensor& x, const int64_t* index, int64_t index_step) {
  const Walk<2> walk(x.sizes(), {out.strides(), x.strides()});
  with_bits_of(x, [&]<class T>(T) {
    launch_copy(walk, mutable_data<T>(out), data<T>(x), index, index_step);
  });
}

void check_numbers(const Tensor& tensor, const char* name) {
  check_dtype(tensor, tensor.scalar_type(), name);  // for its device
  OPDECK_CHECK(is_number(tensor.scalar_type()), name,
               " must be float32, bfloat16, float16, int64, int32 or bool, not ",
               tensor.scalar_type());
}

void elementwise_(Tensor out, Tensor x, Tensor y, int64_t function) {
  OPDECK_CHECK(kCopy <= function && function < kFunctions, "there is no function ", function);
  check_out(out);
  check_shape(x, out.sizes(), "x"), check_shape(y, out.sizes(), "y");
  if (function == kCopy) check_dtype(y, x.scalar_type(), "y");
  if (function == kCopy && x.scalar_type() == out.scalar_type()) {
    check_dtype(x, x.scalar_type(), "x");
    return copy(out, x, nullptr, 0);
  }
  check_numbers(out, "out"), check_numbers(x, "x"), check_numbers(y, "y");
  const bool floats = is_float(x.scalar_type()) || is_float(y.scalar_type());
  OPDECK_CHECK(function < kDivide || floats == (function < kAnd), "function ", function,
               " does not take x and y of these dtypes");
  OPDECK_CHECK(!floats || is_float(out.scalar_type()) || out.scalar_type() == Dtype::Bool,
               "out must be a float or a bool, since an input is a float");
  (floats ? launch_map<float> : launch_map<int64_t>)(Function(function), out, x, y);
}

void choose_(Tensor out, Tensor condition, Tensor x, Tensor y) {
  check_out(out);
  check_dtype(condition, Dtype::Bool, "condition"), check_shape(condition, out.sizes(), "condition");
  check_dtype(x, out.scalar_type(), "x"), check_shape(x, out.sizes(), "x");
  check_dtype(y, out.scalar_type(), "y"), check_shape(y, out.sizes(), "y");
  const Walk<4> walk(out.sizes(), {out.strides(), condition.strides(), x.strides(), y.strides()});
  with_bits_of(out, [&]<class T>(T) {
    launch_choice(walk, mutable_data<T>(out), data<uint8_t>(condition), data<T>(x), data<T>(y));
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
  m.impl("choose_", TORCH_BOX(&choose_));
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
