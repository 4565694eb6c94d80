// A state that a CPU kernel writes in place, and the activation that such layers use.
#pragma once

#include <opdeck/binding.h>
#include <opdeck/exp.h>

namespace opdeck::recurrent {

inline void check_writable(const Tensor& state) {
  const Shape sizes = state.sizes(), strides = state.strides();
  for (size_t d = 0; d < sizes.size(); ++d) {
    OPDECK_CHECK(sizes[d] <= 1 || strides[d] != 0 || state.numel() == 0,
                 "state is expanded, so it cannot be written in place");
  }
}

// Calls update(dense) on the state itself, or on a contiguous copy in `dtype` that then goes back.
template <class Update>
void update_in_place(const Tensor& state, Dtype dtype, const Update& update) {
  const Tensor dense = contiguous(state, dtype);
  update(dense);
  if (dense.get() != state.get()) copy_into(state, dense);
}

template <size_t kCount>
OPDECK_INLINE Several<kCount> silu(Several<kCount> x) {
  Several<kCount> powers;
  OPDECK_EACH(v, int{kCount}) powers[v] = -x[v];
  powers = exp(powers);
  OPDECK_EACH(v, int{kCount}) x[v] /= 1 + powers[v];
  return x;
}

}  // namespace opdeck::recurrent
