// What a CPU kernel needs from torch, through its stable ABI: checks, outputs and threads.
#pragma once

#include <opdeck/floats.h>
#include <opdeck/pages.h>
#include <opdeck/recorder.h>
#include <opdeck/register.h>
#include <torch/csrc/stable/c/shim.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <atomic>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace opdeck {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Dtype = torch::headeronly::ScalarType;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

template <class T>
const T* data(const Tensor& tensor) {
  return static_cast<const T*>(tensor.const_data_ptr());
}
template <class T>
const T* data(const OptionalTensor& tensor) {
  return tensor ? data<T>(*tensor) : nullptr;
}
template <class T>
T* mutable_data(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

inline std::string describe(Shape shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

inline bool is_float(Dtype dtype) {
  return dtype == Dtype::Float || dtype == Dtype::BFloat16 || dtype == Dtype::Half;
}

inline void check_floats(Dtype dtype, const char* name) {
  OPDECK_CHECK(is_float(dtype), name, " must be float32, bfloat16 or float16, not ", dtype);
}

inline void check_floats(const Tensor& tensor, const char* name) {
  OPDECK_CHECK(tensor.is_cpu(), name, " must be on the CPU, like the other tensors");
  check_floats(tensor.scalar_type(), name);
}

inline void check_indices(const Tensor& tensor, const char* name) {
  const Dtype dtype = tensor.scalar_type();
  OPDECK_CHECK(tensor.is_cpu(), name, " must be on the CPU, like the other tensors");
  OPDECK_CHECK(dtype == Dtype::Int || dtype == Dtype::Long, name,
               " must have dtype int32 or int64, not ", dtype);
}

inline void check_dtype(const Tensor& tensor, Dtype dtype, const char* name) {
  OPDECK_CHECK(tensor.is_cpu(), name, " must be on the CPU, like the other tensors");
  OPDECK_CHECK(tensor.scalar_type() == dtype, name, " must have dtype ", dtype, ", not ",
               tensor.scalar_type());
}

inline void check_shape(const Tensor& tensor, Shape shape, const char* name) {
  OPDECK_CHECK(tensor.sizes().equals(shape), name, " must have shape ", describe(shape), ", not ",
               describe(tensor.sizes()));
}

// Calls body(T{}) with T as float, BFloat16 or Half.
template <class Body>
void with_float_type(Dtype dtype, Body&& body) {
  if (dtype == Dtype::Float) return body(float{});
  if (dtype == Dtype::BFloat16) return body(BFloat16{});
  check_floats(dtype, "dtype");
  body(Half{});
}

inline int64_t thread_count() {
  uint32_t threads = 1;
  torch_get_num_threads(&threads);
  return threads;
}

// Calls body(begin, end) on torch's threads, with at least `grain` items each. If it throws,
// the first error's message is thrown again here, once every thread has ended.
template <class Body>
void parallel_for(int64_t items, int64_t grain, const Body& body) {
  if (items <= 0) return;
  if (items <= grain) return body(int64_t{0}, items);
  struct Work {
    const Body& body;
    std::atomic<bool> has_failed{false};
    std::string error{};  // exception_ptr's functions would be linked from torch's own copy
  } work{body};
  const auto run = [](int64_t begin, int64_t end, void* context) noexcept {
    Work& shared = *static_cast<Work*>(context);
    try {
      shared.body(begin, end);
    } catch (...) {
      const char* message = current_message();
      if (!shared.has_failed.exchange(true)) succeeds([&] { shared.error = message; });
    }
  };
  const auto status = torch_parallel_for(0, items, grain, run, &work);
  if (!work.error.empty()) throw std::runtime_error(work.error);
  OPDECK_ENSURE(status == 0 && !work.has_failed, "a worker thread failed");
}

inline Tensor allocate(Shape shape, Dtype dtype) {
  constexpr size_t kMaxDims = 64;
  OPDECK_CHECK(shape.size() <= kMaxDims, "a tensor may have at most 64 dimensions");
  int64_t strides[kMaxDims], span = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    strides[i] = span;
    OPDECK_CHECK(!__builtin_mul_overflow(span, std::max<int64_t>(shape[i], 1), &span),
                 "shape ", describe(shape), " is too large");
  }
  using torch::stable::detail::from, torch::stable::detail::to;
  AtenTensorHandle handle;
  const auto status = aoti_torch_empty_strided(shape.size(), shape.data(), strides,
                                               to<int32_t>(from(dtype)),
                                               aoti_torch_device_type_cpu(), 0, &handle);
  OPDECK_ENSURE(status == 0, "cannot allocate a tensor of shape ", describe(shape));
  Tensor tensor(handle);
  if (span >= int64_t{1} << 20) {
    pages::prepare(tensor.mutable_data_ptr(), tensor.numel() * tensor.element_size(),
                   [](int64_t items, const auto& body) { parallel_for(items, 4, body); });
  }
  return tensor;
}

// A new contiguous CPU tensor. A replayable kernel makes its results with it, in their order.
inline Tensor empty(Shape shape, Dtype dtype) {
  const AtenTensorHandle handle = recorder ? recorder->result(recorder) : nullptr;
  if (!handle) return allocate(shape, dtype);
  Tensor planned(handle);
  const bool fits = planned.sizes().equals(shape) && planned.scalar_type() == dtype;
  OPDECK_ENSURE(fits && planned.is_contiguous(), "a result differs from its plan");
  return planned;
}

// Calls body() now, or at each replay of the graph that is being planned. It may throw.
template <class Body>
void launch(const Body& body) {
  if (!recorder) return body();
  record(recorder, 1, 1, [body](int64_t, int64_t) { body(); });
}

inline void copy_into(const Tensor& to, const Tensor& from) {
  launch([to, from] {
    OPDECK_ENSURE(aoti_torch_copy_(to.get(), from.get(), 0) == 0, "cannot copy a tensor of shape ",
                  describe(from.sizes()));
  });
}

// The tensor itself if it is contiguous and of that dtype, and otherwise such a copy.
inline Tensor contiguous(const Tensor& tensor, Dtype dtype) {
  if (tensor.is_contiguous() && tensor.scalar_type() == dtype) return tensor;
  Tensor copy = allocate(tensor.sizes(), dtype);
  copy_into(copy, tensor);
  return copy;
}
inline Tensor contiguous(const Tensor& tensor) { return contiguous(tensor, tensor.scalar_type()); }

inline Shape leading(Shape shape) { return Shape(shape.data(), shape.size() - 1); }

inline std::vector<int64_t> with_last(Shape shape, int64_t size) {
  std::vector<int64_t> changed(shape.begin(), shape.end());
  changed.back() = size;
  return changed;
}

// A tensor seen as evenly spaced rows along its last dimension. It is copied only if it is not.
struct Rows {
  Tensor tensor;
  int64_t count = 1, width, stride;

  Rows(const Tensor& source, const char* name) : tensor(source) {
    const Shape sizes = source.sizes(), strides = source.strides();
    OPDECK_CHECK(!sizes.empty(), name, " must have at least one dimension");
    stride = width = sizes.back();
    bool even = width <= 1 || strides.back() == 1;
    for (size_t i = sizes.size() - 1; i-- > 0;) {
      if (sizes[i] == 1) continue;
      if (count == 1) stride = strides[i];
      even = even && strides[i] == stride * count;
      count *= sizes[i];
    }
    if (!even) {
      tensor = contiguous(source);
      stride = width;
    }
    if (width == 0) stride = 0;  // its data is null, and adding to null is undefined
  }

  template <class T>
  const T* data() const {
    return opdeck::data<T>(tensor);
  }
};

// parallel_for, now or at each replay of a graph. So `body` must capture by value.
template <class Body>
void launch(int64_t items, int64_t grain, const Body& body) {
  if (!recorder) return parallel_for(items, grain, body);
  if (items > 0) record(recorder, items, grain, body);
}

// As launch, with work stealing, which a graph always has. Cores differ in speed, on a shared host
// and in a processor with performance and efficiency cores.
template <class Body>
void launch_balanced(int64_t items, int64_t grain, const Body& body) {
  const int64_t threads = std::min(thread_count(), items / (4 * grain));
  if (recorder || threads < 2) return launch(items, grain, body);
  struct alignas(64) Progress {
    std::atomic<int64_t> taken{0};
  };
  std::vector<Progress> shares(threads);
  const int64_t step = std::max(grain, items / threads / 32);
  parallel_for(threads, 1, [&](int64_t own, int64_t) {
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t share = (own + turn) % threads;
      const int64_t first = items * share / threads, end = items * (share + 1) / threads;
      for (int64_t at; (at = first + shares[share].taken.fetch_add(step)) < end;) {
        body(at, std::min(end, at + step));
      }
    }
  });
}

// The least number of items, of `values` values each, that is worth another thread. It is lower in
// a graph, whose threads are already awake.
inline int64_t grain_for(int64_t values) {
  return divide_up(recorder ? 4096 : 32768, std::max<int64_t>(values, 1));
}

// Uninitialised working memory that starts on a cache line.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) {
    const int64_t bytes = count * sizeof(T) + 64;
    if (!recorder) own_.reset(new char[bytes]);
    start_ = reinterpret_cast<uintptr_t>(own_ ? own_.get() : recorder->scratch(recorder, bytes));
    if (!start_) throw std::bad_alloc();
  }
  T* get() const { return reinterpret_cast<T*>((start_ + 63) & ~uintptr_t{63}); }

 private:
  std::unique_ptr<char[]> own_;
  uintptr_t start_;
};

}  // namespace opdeck
