// What a CUDA C++ kernel needs from torch, through its stable ABI: checks, the stream, and packs
// of 16 bytes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <opdeck/register.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdint>

namespace opdeck::cuda {

using torch::stable::Tensor;
using Dtype = torch::headeronly::ScalarType;

inline void check_like(const Tensor& tensor, const Tensor& model, const char* name) {
  OPDECK_CHECK(tensor.is_cuda() && tensor.get_device_index() == model.get_device_index(), name,
               " must be on the same GPU as the other tensors");
  OPDECK_CHECK(tensor.scalar_type() == model.scalar_type(), name, " must have dtype ",
               toString(model.scalar_type()), ", not ", toString(tensor.scalar_type()));
  OPDECK_CHECK(tensor.sizes().equals(model.sizes()), name,
               " must have the same shape as the other tensors");
}

// Calls body(T{}) with T as float, __nv_bfloat16 or __half.
template <class Body>
void with_float_type(Dtype dtype, Body&& body) {
  if (dtype == Dtype::Half) return body(__half{});
  if (dtype == Dtype::BFloat16) return body(__nv_bfloat16{});
  OPDECK_CHECK(dtype == Dtype::Float, "expected float32, bfloat16 or float16, not ",
               toString(dtype));
  body(float{});
}

// Makes the tensor's GPU the current one while it lives, and holds that GPU's current stream.
class OnDevice {
 public:
  explicit OnDevice(const Tensor& tensor) : guard_(tensor.get_device_index()) {
    const auto status = aoti_torch_get_current_cuda_stream(tensor.get_device_index(), &stream_);
    OPDECK_ENSURE(status == 0, "the current CUDA stream is not available");
  }

  cudaStream_t stream() const { return static_cast<cudaStream_t>(stream_); }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  void* stream_ = nullptr;
};

// Raises if the last launch was refused, say for want of code for this GPU. It does not wait.
inline void check_launch() {
  const cudaError_t status = cudaGetLastError();
  OPDECK_ENSURE(status == cudaSuccess, "a CUDA kernel did not start: ", cudaGetErrorString(status));
}

// The values that one 16-byte load or store moves.
template <class T>
struct alignas(16) Pack {
  static constexpr int kSize = 16 / sizeof(T);
  T values[kSize];
};

// Through uint4, since nvcc would copy a pack of halves a value at a time.
template <class T>
__device__ Pack<T> load_pack(const T* from) {
  Pack<T> pack;
  *reinterpret_cast<uint4*>(&pack) = *reinterpret_cast<const uint4*>(from);
  return pack;
}

template <class T>
__device__ void store_pack(T* to, const Pack<T>& pack) {
  *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(&pack);
}

// Whether packs may be moved at all these addresses. A slice of a tensor can start anywhere.
template <class... Pointers>
bool are_aligned(Pointers... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) % 16 == 0) && ...);
}

}  // namespace opdeck::cuda
