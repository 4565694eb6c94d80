// Spells a kernel's C++ types as a schema would, for signatures.py to compare. torch only counts
// the arguments, and a kernel that reads a number as a tensor would crash the process.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

namespace opdeck::signature {

template <class T>
struct Type {
  static std::string name() {
    if constexpr (std::is_same_v<T, torch::stable::Tensor>) return "Tensor";
    if constexpr (std::is_same_v<T, bool>) return "bool";
    if constexpr (std::is_integral_v<T>) return "int";
    if constexpr (std::is_same_v<T, double>) return "float";
    if constexpr (std::is_same_v<T, float>) return "float32";
    if constexpr (std::is_void_v<T>) return "";
    return "Any";
  }
};

template <class... Ts>
std::string names() {
  std::string text;
  ((text += Type<std::decay_t<Ts>>::name() + " "), ...);
  return text;
}

template <class T>
struct Type<std::optional<T>> {
  static std::string name() { return Type<T>::name() + "?"; }
};

template <class T>
struct Type<std::vector<T>> {
  static std::string name() { return Type<T>::name() + "[]"; }
};

template <class T>
struct Type<torch::headeronly::HeaderOnlyArrayRef<T>> : Type<std::vector<T>> {};

template <class... Ts>
struct Type<std::tuple<Ts...>> {
  static std::string name() { return names<Ts...>(); }
};

// Such as "Tensor Tensor? float -> Tensor".
template <class Result, class... Parameters>
std::string of(Result (*)(Parameters...)) {
  return names<Parameters...>() + "-> " + names<Result>();
}

}  // namespace opdeck::signature
