// The C functions of libtorch's stable ABI that the kernels call, without libtorch.
// A kernel that starts to use another one fails to load, with the function's name.
#pragma once

#include <torch/csrc/stable/c/shim.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#define DTYPES(X)                                                                              \
  X(uint8, 1) X(int8, 1) X(int16, 2) X(int32, 4) X(int64, 8) X(uint16, 2) X(uint32, 4)         \
  X(uint64, 8) X(float16, 2) X(bfloat16, 2) X(float32, 4) X(float64, 8) X(bool, 1)             \
  X(complex32, 4) X(complex64, 8) X(complex128, 16) X(float8_e5m2, 1) X(float8_e4m3fn, 1)      \
  X(float8_e5m2fnuz, 1) X(float8_e4m3fnuz, 1)
#define CODE(name, size) k_##name,
#define NAME(name, size) #name,
#define SIZE(name, size) size,
enum Dtype : int32_t { DTYPES(CODE) };
inline const std::vector<std::string> kDtypeNames = {DTYPES(NAME)};
constexpr int64_t kDtypeSizes[] = {DTYPES(SIZE)};

constexpr int64_t kThreads = 3;  // odd, so that most ranges split unevenly
constexpr int64_t kLargestTensor = 1 << 28;

struct Array {
  Dtype dtype;
  std::vector<int64_t> sizes, strides;
  int64_t offset = 0, bytes = 0;
  char* storage = nullptr;

  ~Array() { std::free(storage); }

  // Exactly this many bytes, all set, so that a value left unwritten is a NaN.
  void allocate(int64_t count) {
    if (!(bytes = count)) return;
    if (posix_memalign(reinterpret_cast<void**>(&storage), 64, bytes)) std::abort();
    std::memset(storage, 0xff, bytes);
  }
  int64_t item() const { return kDtypeSizes[dtype]; }
  int64_t numel() const {
    int64_t count = 1;
    for (int64_t size : sizes) count *= size;
    return count;
  }
  char* data() const { return numel() ? at(0) : nullptr; }  // null if empty, as in torch
  char* at(int64_t position) const {
    int64_t index = offset;
    for (size_t i = sizes.size(); i-- > 0; position /= sizes[i]) {
      index += position % sizes[i] * strides[i];
    }
    return storage + index * item();
  }
  bool is_contiguous() const {
    int64_t span = 1;
    for (size_t i = sizes.size(); numel() && i-- > 0; span *= sizes[i]) {
      if (sizes[i] != 1 && strides[i] != span) return false;
    }
    return true;
  }
};

struct TorchError {
  std::string message;
};

using Shared = std::shared_ptr<Array>;
using List = std::vector<StableIValue>;
using BoxedKernel = void (*)(StableIValue*, uint64_t, uint64_t);
inline std::map<std::string, BoxedKernel> kernels;

inline Shared& shared(AtenTensorHandle handle) { return *reinterpret_cast<Shared*>(handle); }
inline List& list(StableListHandle handle) { return *reinterpret_cast<List*>(handle); }
inline AtenTensorHandle new_handle(Shared array) {
  return reinterpret_cast<AtenTensorHandle>(new Shared(std::move(array)));
}

// A kernel would catch an exception, and report it as a refusal of its own.
[[noreturn]] inline void give_up(const std::string& reason) {
  std::fprintf(stderr, "the stand-in %s\n", reason.c_str());
  std::abort();
}

template <class Body>
void with_value(const Array& array, int64_t position, Body body) {
  char* at = array.at(position);
  switch (array.dtype) {
    case k_float16: return body(*reinterpret_cast<c10::Half*>(at));
    case k_bfloat16: return body(*reinterpret_cast<c10::BFloat16*>(at));
    case k_float32: return body(*reinterpret_cast<float*>(at));
    case k_float64: return body(*reinterpret_cast<double*>(at));
    case k_int32: return body(*reinterpret_cast<int32_t*>(at));
    case k_int64: return body(*reinterpret_cast<int64_t*>(at));
    default: give_up("cannot convert " + kDtypeNames[array.dtype]);
  }
}

template <class To, class From>
AOTITorchError answer(To* result, From value) {
  *result = value;
  return 0;
}

extern "C" {

#define GETTER(name, size) \
  int32_t aoti_torch_dtype_##name() { return k_##name; }
DTYPES(GETTER)
size_t aoti_torch_dtype_element_size(int32_t dtype) { return kDtypeSizes[dtype]; }
int32_t aoti_torch_device_type_cpu() { return 0; }
uint64_t aoti_torch_abi_version() { return TORCH_TARGET_VERSION; }

#define PROPERTY(function, Result, value)                              \
  AOTITorchError function(AtenTensorHandle tensor, Result* result) {   \
    [[maybe_unused]] Array& array = *shared(tensor);                   \
    return answer(result, value);                                      \
  }
PROPERTY(aoti_torch_get_device_type, int32_t, aoti_torch_device_type_cpu())
PROPERTY(aoti_torch_get_dim, int64_t, array.sizes.size())
PROPERTY(aoti_torch_get_dtype, int32_t, array.dtype)
PROPERTY(aoti_torch_get_numel, int64_t, array.numel())
PROPERTY(aoti_torch_get_sizes, int64_t*, array.sizes.data())
PROPERTY(aoti_torch_get_strides, int64_t*, array.strides.data())
PROPERTY(aoti_torch_get_storage_offset, int64_t, array.offset)
PROPERTY(aoti_torch_get_storage_size, int64_t, array.bytes)
PROPERTY(aoti_torch_is_contiguous, bool, array.is_contiguous())
PROPERTY(aoti_torch_new_tensor_handle, AtenTensorHandle, new_handle(shared(tensor)))
PROPERTY(torch_get_const_data_ptr, const void*, array.data())
PROPERTY(torch_get_mutable_data_ptr, void*, array.data())

static int64_t along(const std::vector<int64_t>& values, int64_t dim) {
  const size_t index = dim < 0 ? dim + values.size() : dim;
  if (index >= values.size()) give_up("was asked for a dimension that the tensor lacks");
  return values[index];
}
AOTITorchError aoti_torch_get_size(AtenTensorHandle tensor, int64_t dim, int64_t* result) {
  return answer(result, along(shared(tensor)->sizes, dim));
}
AOTITorchError aoti_torch_get_stride(AtenTensorHandle tensor, int64_t dim, int64_t* result) {
  return answer(result, along(shared(tensor)->strides, dim));
}
AOTITorchError aoti_torch_delete_tensor_object(AtenTensorHandle tensor) {
  delete reinterpret_cast<Shared*>(tensor);
  return 0;
}

AOTITorchError aoti_torch_empty_strided(int64_t dims, const int64_t* sizes, const int64_t* strides,
                                        int32_t dtype, int32_t, int32_t, AtenTensorHandle* result) {
  double count = 1;
  for (int64_t i = 0; i < dims; ++i) {
    if (sizes[i] < 0) return 1;
    count *= sizes[i];
  }
  if (count > kLargestTensor) return 1;
  const Shared array(new Array{Dtype(dtype), {sizes, sizes + dims}, {strides, strides + dims}});
  array->allocate(count * array->item());
  return answer(result, new_handle(array));
}

AOTITorchError aoti_torch_copy_(AtenTensorHandle target, AtenTensorHandle source, int32_t) {
  const Array &to = *shared(target), &from = *shared(source);
  if (to.sizes != from.sizes) give_up("does not broadcast");
  for (int64_t i = 0, count = to.numel(); i < count; ++i) {
    if (to.dtype == from.dtype) {
      std::memcpy(to.at(i), from.at(i), to.item());
    } else {
      with_value(from, i, [&](auto value) {
        with_value(to, i, [&](auto& slot) { slot = +value; });  // + widens 16-bit floats
      });
    }
  }
  return 0;
}

AOTITorchError torch_list_size(StableListHandle items, size_t* size) {
  return answer(size, list(items).size());
}
AOTITorchError torch_list_get_item(StableListHandle items, size_t index, StableIValue* item) {
  return answer(item, list(items).at(index));
}
AOTITorchError torch_delete_list(StableListHandle items) {
  delete &list(items);
  return 0;
}

// A graph calls torch's own operators through these, and there are none here.
AOTITorchError torch_call_dispatcher(const char*, const char*, StableIValue*, uint64_t) { return 1; }
AOTITorchError torch_new_list_reserve_size(size_t, StableListHandle*) { return 1; }
AOTITorchError torch_list_push_back(StableListHandle, StableIValue) { return 1; }
AOTITorchError torch_new_string_handle(const char*, size_t, StringHandle*) { return 1; }
AOTITorchError aoti_torch_cpu_addmm_out(AtenTensorHandle, AtenTensorHandle, AtenTensorHandle,
                                        AtenTensorHandle, double, double) {
  return 1;
}
AOTITorchError aoti_torch_cpu_baddbmm_out(AtenTensorHandle, AtenTensorHandle, AtenTensorHandle,
                                          AtenTensorHandle, double, double) {
  return 1;
}

AOTITorchError torch_get_num_threads(uint32_t* count) { return answer(count, kThreads); }
AOTITorchError torch_parallel_for(int64_t begin, int64_t end, int64_t grain, ParallelFunc body,
                                  void* context) {
  const int64_t items = end - begin;
  if (items <= 0) return 0;
  const int64_t parts = std::min(kThreads, (items - 1) / std::max<int64_t>(grain, 1) + 1);
  const int64_t each = (items - 1) / parts + 1;
  std::vector<std::jthread> threads;
  for (int64_t first = begin; first < end; first += each) {
    threads.emplace_back(body, first, std::min(first + each, end), context);
  }
  return 0;
}

// As in torch, this throws. No other type of exception may reach the host.
void aoti_torch_check(bool condition, const char*, const char*, uint32_t, const char* message) {
  if (!condition) throw TorchError{message};
}

AOTITorchError aoti_torch_library_init_impl(const char*, const char*, const char*, uint32_t,
                                            TorchLibraryHandle* library) {
  return answer(library, nullptr);
}
AOTITorchError aoti_torch_delete_library_object(TorchLibraryHandle) { return 0; }
AOTITorchError torch_library_impl(TorchLibraryHandle, const char* name, BoxedKernel kernel,
                                  uint64_t) {
  return answer(&kernels[name], kernel);
}

}  // extern "C"
