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
    // The dispatcher's stable interface takes no Scalar, and this operator is in every layer.
    is_addmm_ = name_ == "aten::addmm";
  }

  void operator()() const {
    using torch::stable::detail::to;
    if (is_addmm_) {
      const auto at = [&](int i) { return tensors_[i]->get(); };
      OPDECK_ENSURE(aoti_torch_cpu_addmm_out(at(3), at(0), at(1), at(2), 1, 1) == 0, "addmm");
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
  bool is_addmm_;
};

}  // namespace opdeck::replay
