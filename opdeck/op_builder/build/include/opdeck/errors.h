// How a kernel reports an error.
//
// No exception leaves the library that threw it. torch, and each other op's library, may have
// another C++ runtime, which can neither catch it nor clean up behind it.
#pragma once

#include <torch/headeronly/core/ScalarType.h>

#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace opdeck {

// The dtype's name in Python.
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

// Whether body() returned. For a function that is called from outside the library.
template <class Body>
bool succeeds(const Body& body) noexcept {
  try {
    body();
    return true;
  } catch (...) {
    return false;
  }
}

// The message of the exception that is being handled. It lasts until this thread asks again.
inline const char* current_message() noexcept {
  constexpr const char* kNoMemory = "opdeck failed: there is not enough memory";
  static thread_local std::string message;
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return kNoMemory;
  } catch (const std::exception& error) {
    return succeeds([&] { message = error.what(); }) ? message.c_str() : kNoMemory;
  } catch (...) {
    return "opdeck failed: a kernel threw something that is not a std::exception";
  }
}

}  // namespace opdeck

// Raises ArgumentError with the joined parts as its message, unless the condition holds.
#define OPDECK_CHECK(condition, ...)                                    \
  do {                                                                  \
    if (__builtin_expect(!(condition), 0)) ::opdeck::fail(__VA_ARGS__); \
  } while (false)

// Raises RuntimeError instead, for a failure that the arguments did not cause.
#define OPDECK_ENSURE(condition, ...) \
  ((condition) ? void() : ::opdeck::throw_error("opdeck failed: ", __VA_ARGS__))
