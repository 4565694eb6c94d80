// test_native_errors.py says what each way must raise.
#include <opdeck/binding.h>

namespace {

using namespace opdeck;

// Its threads refuse a negative value.
Tensor copy_positive(Tensor x, int64_t scratch) {
  check_dtype(x, Dtype::Float, "x");
  x = contiguous(x);
  Tensor result = empty(x.sizes(), Dtype::Float);
  *static_cast<volatile char*>(Scratch<char>(scratch).get()) = 0;
  const float* from = data<float>(x);
  float* to = mutable_data<float>(result);
  launch(x.numel(), 16, [=](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      OPDECK_CHECK(!(from[i] < 0), "value ", i, " is negative");
      to[i] = from[i];
    }
  });
  return result;
}

Tensor fail_in_a_way(Tensor x, OptionalTensor, std::vector<Tensor>, int64_t way) {
  OPDECK_CHECK(way != 1, "größe ", way, " is refused");
  OPDECK_ENSURE(way != 2, "no fault of yours");
  STD_TORCH_CHECK(way != 3, "torch's own macro, way ", way);
  if (way == 4) throw std::length_error(std::string(100'000, 'x'));
  if (way == 5) throw way;
  return copy_positive(x, way == 6 ? int64_t{1} << 60 : 0);
}

void boxed_by_hand(StableIValue* stack, uint64_t, uint64_t) {
  using torch::stable::detail::from, torch::stable::detail::to;
  stack[0] = from(copy_positive(to<Tensor>(stack[0]), 0));
}

bool has_bad_name = false;

}  // namespace

OPDECK_EXPORT void set_bad_name(int on) { has_bad_name = on; }

OPDECK_KERNELS(m) {
  m.impl("fail", TORCH_BOX(&fail_in_a_way)).impl("boxed_by_hand", &boxed_by_hand);
  m.impl("copy_positive", TORCH_BOX(&copy_positive));
  if (has_bad_name) m.impl("another_namespace::fail", &boxed_by_hand);
}
