// scaled_add on NVIDIA GPUs, 16 bytes at a time.
#include <opdeck/cuda.h>

#include <algorithm>
#include <string>

namespace example {

using namespace opdeck::cuda;

constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 20;  // beyond this, each thread takes several turns

template <class T>
__device__ T combine(T x, T y, float alpha) {
  return static_cast<T>(fmaf(static_cast<float>(y), alpha, static_cast<float>(x)));
}

// The first `packs` packs move whole, and the values after them one by one.
template <class T>
__global__ void scaled_add_kernel(const T* __restrict__ x, const T* __restrict__ y,
                                  T* __restrict__ result, float alpha, int64_t packs,
                                  int64_t count) {
  constexpr int kSize = Pack<T>::kSize;
  const int64_t thread = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  for (int64_t i = thread * kSize; i < packs * kSize; i += threads * kSize) {
    Pack<T> sums = load_pack(x + i);
    const Pack<T> ys = load_pack(y + i);
#pragma unroll
    for (int j = 0; j < kSize; ++j) sums.values[j] = combine(sums.values[j], ys.values[j], alpha);
    store_pack(result + i, sums);
  }
  for (int64_t i = packs * kSize + thread; i < count; i += threads) {
    result[i] = combine(x[i], y[i], alpha);
  }
}

std::string shape_of(const Tensor& tensor) {
  std::string text;
  for (int64_t size : tensor.sizes()) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

Tensor scaled_add(Tensor x, Tensor y, double alpha) {
  // The harness wants the words of the operator's `outputs`.
  const Dtype dtype = x.scalar_type();
  OPDECK_CHECK(dtype == Dtype::Float || dtype == Dtype::BFloat16 || dtype == Dtype::Half,
               "x must be float32, bfloat16 or float16, not ", dtype);
  OPDECK_CHECK(y.scalar_type() == dtype, "y must have dtype ", dtype, ", not ", y.scalar_type());
  OPDECK_CHECK(y.sizes().equals(x.sizes()), "y must have shape ", shape_of(x), ", not ",
               shape_of(y));
  OPDECK_CHECK(x.is_cuda(), "x must be on a GPU, like y");
  check_like(y, x, "y");
  const OnDevice device(x);
  x = torch::stable::contiguous(x), y = torch::stable::contiguous(y);
  Tensor result = torch::stable::empty_like(x);

  with_float_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    const int64_t count = x.numel();
    if (count == 0) return;
    const T* xs = static_cast<const T*>(x.const_data_ptr());
    const T* ys = static_cast<const T*>(y.const_data_ptr());
    T* results = static_cast<T*>(result.mutable_data_ptr());
    const int64_t packs = are_aligned(xs, ys, results) ? count / Pack<T>::kSize : 0;
    const int64_t blocks = std::min(((packs ? packs : count) - 1) / kThreads + 1, kMaxBlocks);
    scaled_add_kernel<<<blocks, kThreads, 0, device.stream()>>>(xs, ys, results, alpha, packs,
                                                                count);
    check_launch();
  });
  return result;
}

}  // namespace example

OPDECK_KERNELS(m) { m.impl("scaled_add", TORCH_BOX(&example::scaled_add)); }
