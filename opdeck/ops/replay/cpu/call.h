// A call of any torch operator through the dispatcher. opdeck.graphs writes its arguments.
#pragma once

#include <opdeck/binding.h>
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

#include "program.h"

namespace opdeck::replay {

class Call {
 public:
  static constexpr int64_t kMostValues = 32;

  Call(const char* name, const char* overload, const int64_t* code, int64_t length,
       const AtenTensorHandle* tensors, int64_t inputs, int64_t results)
      : name_(name), overload_(overload), code_(code, code + length), inputs_(inputs) {
    for (int64_t i = 0; i < inputs + results; ++i) {
      tensors_.push_back(tensors[i] ? OptionalTensor(shared(tensors[i])) : std::nullopt);
    }
    // The dispatcher's stable interface takes no Scalar, and these operators are in every layer.
    if (name_ == "aten::addmm") product_ = aoti_torch_cpu_addmm_out;
    if (name_ == "aten::baddbmm") product_ = aoti_torch_cpu_baddbmm_out;
  }

  void operator()() const {
    using torch::stable::detail::to;
    if (product_) {
      const auto at = [&](int i) { return tensors_[i]->get(); };
      double scales[2];
      std::memcpy(scales, code_.data(), sizeof scales);
      OPDECK_ENSURE(product_(at(3), at(0), at(1), at(2), scales[0], scales[1]) == 0, name_);
      return;
    }
    StableIValue stack[kMostValues], *top = stack;
    for (const int64_t* at = code_.data(); at < code_.data() + code_.size();) *top++ = boxed(at);
    const auto status =
        torch_call_dispatcher(name_.c_str(), overload_.c_str(), stack, TORCH_ABI_VERSION);
    OPDECK_ENSURE(status == 0, name_);
    std::vector<Tensor> results;
    for (size_t i = inputs_; i < tensors_.size(); ++i)
      results.push_back(to<Tensor>(stack[i - inputs_]));
    for (size_t i = 0; i < results.size(); ++i) {
      if (const OptionalTensor& output = tensors_[inputs_ + i]) {
        OPDECK_ENSURE(output->sizes().equals(results[i].sizes()), name_);
        copy_into(*output, results[i]);
      }
    }
  }

 private:
  enum Kind { kWord, kTensor, kPresent, kList, kText };

  // The dispatcher takes the value over, so each call needs new ones.
  StableIValue boxed(const int64_t*& at) const {
    using torch::stable::detail::from;
    const int64_t kind = *at++, value = *at++;
    if (kind == kWord) return value;
    if (kind == kTensor) return from(*tensors_[value]);
    if (kind == kPresent) return from(std::optional<StableIValue>(boxed(at)));
    if (kind == kText) return at += value, from(std::string(at - value, at));
    std::vector<StableIValue> items(value);
    for (StableIValue& item : items) item = boxed(at);
    return from(items);
  }

  std::string name_, overload_;
  std::vector<int64_t> code_;
  std::vector<OptionalTensor> tensors_;  // the arguments', and then where each result goes
  int64_t inputs_;
  decltype(&aoti_torch_cpu_addmm_out) product_ = nullptr;
};

}  // namespace opdeck::replay
