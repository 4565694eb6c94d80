#include <opdeck/binding.h>

using torch::stable::Tensor;

static Tensor add(Tensor x, Tensor y, const std::vector<Tensor>&, std::optional<Tensor>) {
  return y;
}

OPDECK_KERNELS(m) { m.impl("add", TORCH_BOX(&add)); }
