// Names a library's kernels. For C++ and CUDA C++ alike.
//
//   OPDECK_KERNELS(m) { m.impl("my_operator", TORCH_BOX(&my_function)); }
//
// opdeck, not a static initialiser, decides when and where they are registered, so that a library
// can be checked before it takes any call.
#pragma once

#include <opdeck/errors.h>
#include <opdeck/recorder.h>
#include <opdeck/signature.h>
#include <torch/csrc/stable/library.h>

#include <memory>
#include <utility>

#if defined(__MINGW32__) && !defined(_UCRT)
#error "torch allocates arguments that a kernel frees, so the kernel must use the UCRT, not msvcrt"
#endif

namespace opdeck {

using BoxedKernel = void (*)(StableIValue* stack, uint64_t inputs, uint64_t outputs);

using SignatureReader = void (*)(const char* name, const char* signature);

// What TORCH_BOX gives: torch's boxed kernel, with the types that boxing would erase.
template <auto* kFunction>
struct TypedKernel {
  operator BoxedKernel() const { return &TORCH_BOX(kFunction); }
};

#undef TORCH_BOX
#define TORCH_BOX(function) (::opdeck::TypedKernel<(function)>{})

namespace guard {

// torch calls a bare function, with no context, so each kernel has a numbered entry of its own.
constexpr size_t kMostKernels = 256;
inline BoxedKernel kernels[kMostKernels];

// Null if the kernel returned.
__attribute__((noinline)) inline const char* error_of(BoxedKernel kernel, StableIValue* stack,
                                                      uint64_t inputs, uint64_t outputs) noexcept {
  try {
    kernel(stack, inputs, outputs);
    return nullptr;
  } catch (...) {
    return current_message();
  }
}

// torch throws the error itself. Its exception unwinds this frame and no other of ours, so this one
// must have no handler and nothing to destroy.
__attribute__((noinline)) inline void call(StableIValue* stack, uint64_t inputs, uint64_t outputs,
                                           BoxedKernel kernel) {
  if (const char* message = error_of(kernel, stack, inputs, outputs)) {
    aoti_torch_check(false, __func__, __FILE__, __LINE__, message);
  }
}

template <size_t kNumber>
void entry(StableIValue* stack, uint64_t inputs, uint64_t outputs) {
  call(stack, inputs, outputs, kernels[kNumber]);
}

template <size_t... kNumbers>
BoxedKernel entry_for(BoxedKernel kernel, std::index_sequence<kNumbers...>) {
  static constexpr BoxedKernel kEntries[] = {&entry<kNumbers>...};
  for (size_t number = 0; number < kMostKernels; ++number) {
    if (!kernels[number]) kernels[number] = kernel;
    if (kernels[number] == kernel) return kEntries[number];
  }
  throw std::length_error("the library has too many kernels");
}

}  // namespace guard

// A library's kernels stay registered with torch while this lives.
class Library {
 public:
  Library(const char* space, const char* dispatch_key)
      : library_(new Stable(Stable::Kind::IMPL, space, dispatch_key, __FILE__, __LINE__)) {}

  // This one registers nothing, and only tells `read` each kernel's signature.
  explicit Library(SignatureReader read) : read_(read) {}

  Library& impl(const char* name, BoxedKernel kernel) {
    constexpr auto kNumbers = std::make_index_sequence<guard::kMostKernels>{};
    if (library_) library_->impl(name, guard::entry_for(kernel, kNumbers));
    return *this;
  }

  template <auto* kFunction>
  Library& impl(const char* name, TypedKernel<kFunction> kernel) {
    if (read_) read_(name, signature::of(kFunction).c_str());
    return impl(name, static_cast<BoxedKernel>(kernel));
  }

 private:
  using Stable = torch::stable::detail::StableLibrary;
  std::unique_ptr<Stable> library_;
  SignatureReader read_ = nullptr;
};

// Null if torch refuses one of the kernels, and then none stays registered.
inline Library* register_kernels(const char* space, const char* dispatch_key,
                                 void (*add_kernels)(Library&)) {
  std::unique_ptr<Library> library;
  const bool added = succeeds([&] {
    library = std::make_unique<Library>(space, dispatch_key);
    add_kernels(*library);
  });
  return added ? library.release() : nullptr;
}

// An error here comes again, and is reported, when the kernels are registered.
inline void read_signatures(SignatureReader read, void (*add_kernels)(Library&)) {
  succeeds([&] {
    Library library(read);
    add_kernels(library);
  });
}

}  // namespace opdeck

#if defined(_WIN32)
#define OPDECK_EXPORT extern "C" __declspec(dllexport)
#else
#define OPDECK_EXPORT extern "C" __attribute__((visibility("default")))
#endif

#define OPDECK_KERNELS(library)                                             \
  static void opdeck_add_kernels(::opdeck::Library&);                       \
  OPDECK_EXPORT void* opdeck_register(const char* space, const char* key) { \
    return ::opdeck::register_kernels(space, key, opdeck_add_kernels);      \
  }                                                                         \
  OPDECK_EXPORT void opdeck_unregister(void* handle) {                      \
    delete static_cast<::opdeck::Library*>(handle);                         \
  }                                                                         \
  OPDECK_EXPORT void opdeck_signatures(::opdeck::SignatureReader read) {    \
    ::opdeck::read_signatures(read, opdeck_add_kernels);                    \
  }                                                                         \
  OPDECK_EXPORT void opdeck_record_into(::opdeck::Recorder* into) {         \
    ::opdeck::recorder = into;                                              \
  }                                                                         \
  static void opdeck_add_kernels(::opdeck::Library& library)
