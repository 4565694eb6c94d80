// Names a library's kernels, and reports errors. For C++ and CUDA C++ alike.
//
//   OPDECK_KERNELS(m) { m.impl("my_operator", TORCH_BOX(&my_function)); }
//
// opdeck, not a static initialiser, decides when and where they are registered, so that a library
// can be checked before it takes any call.
#pragma once

#include <torch/csrc/stable/library.h>

#include <stdexcept>
#include <string>
#include <type_traits>

namespace opdeck {

using Library = torch::stable::detail::StableLibrary;

// The name that Python has for it.
inline std::string name_of(torch::headeronly::ScalarType dtype) {
  constexpr const char* kFirst[] = {"uint8", "int8",    "int16",   "int32",
                                    "int64", "float16", "float32", "float64"};
  const auto number = static_cast<size_t>(dtype);
  std::string name = number < std::size(kFirst) ? kFirst[number] : toString(dtype);
  for (char& letter : name) letter += 'A' <= letter && letter <= 'Z' ? 'a' - 'A' : 0;
  return name;
}

template <class Part>
std::string to_text(const Part& part) {
  if constexpr (std::is_arithmetic_v<Part>) {
    return std::to_string(part);
  } else if constexpr (std::is_same_v<Part, torch::headeronly::ScalarType>) {
    return name_of(part);
  } else {
    return part;
  }
}

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void throw_error(Parts... parts) {
  throw std::runtime_error((to_text(parts) + ...));
}

template <class... Parts>
[[noreturn]] void fail(Parts... parts) {
  throw_error("opdeck: ", parts...);
}

}  // namespace opdeck

// Refuses an argument with the joined parts, unless the condition holds.
#define OPDECK_CHECK(condition, ...)                                    \
  do {                                                                  \
    if (__builtin_expect(!(condition), 0)) ::opdeck::fail(__VA_ARGS__); \
  } while (false)

// The same for a failure that is no fault of the arguments.
#define OPDECK_ENSURE(condition, ...) \
  ((condition) ? void() : ::opdeck::throw_error("opdeck failed: ", __VA_ARGS__))

#define OPDECK_EXPORT extern "C" __attribute__((visibility("default")))

#define OPDECK_KERNELS(library)                                                              \
  static void opdeck_add_kernels(::opdeck::Library&);                                        \
  OPDECK_EXPORT void opdeck_unregister(void* handle) {                                       \
    delete static_cast<::opdeck::Library*>(handle);                                          \
  }                                                                                          \
  OPDECK_EXPORT void* opdeck_register(const char* space, const char* key) {                  \
    auto* added = new ::opdeck::Library(::opdeck::Library::Kind::IMPL, space, key, __FILE__, \
                                        __LINE__);                                           \
    try {                                                                                    \
      opdeck_add_kernels(*added);                                                            \
    } catch (const std::exception&) {                                                        \
      delete added;                                                                          \
      return nullptr;                                                                        \
    }                                                                                        \
    return added;                                                                            \
  }                                                                                          \
  static void opdeck_add_kernels(::opdeck::Library& library)
