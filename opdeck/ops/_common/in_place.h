// Tensors that a CPU kernel writes in place: a recurrent state, or the pages of a KV cache.
#pragma once

#include <opdeck/binding.h>

namespace opdeck {

inline void check_writable(const Tensor& tensor, const char* name) {
  const Shape sizes = tensor.sizes(), strides = tensor.strides();
  for (size_t d = 0; d < sizes.size(); ++d) {
    OPDECK_CHECK(sizes[d] <= 1 || strides[d] != 0 || tensor.numel() == 0, name,
                 " is expanded, so it cannot be written in place");
  }
}

// Calls update(dense) on the state itself, or on a contiguous copy in `dtype` that is copied back.
template <class Update>
void update_in_place(const Tensor& state, Dtype dtype, const Update& update) {
  const Tensor dense = contiguous(state, dtype);
  update(dense);
  if (dense.get() != state.get()) copy_into(state, dense);
}

}  // namespace opdeck
