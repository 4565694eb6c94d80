// While a graph is planned, kernels hand their work to a recorder instead of doing it.
#pragma once

#include <opdeck/register.h>
#include <torch/csrc/stable/c/shim.h>

#include <cstdint>

namespace opdeck {

// These cross from one library to another, so they hold nothing but C types.
struct Task {
  void (*run)(int64_t begin, int64_t end, void* body);
  void (*release)(void* body);
  void* body;
  int64_t items, grain;
};

struct Recorder {
  void (*add)(Recorder*, Task);
  AtenTensorHandle (*result)(Recorder*);  // the next result's planned memory, or null
  char* (*scratch)(Recorder*, int64_t bytes);
};

inline thread_local Recorder* recorder = nullptr;

template <class Body>
Task task_of(int64_t items, int64_t grain, const Body& body) {
  return {[](int64_t begin, int64_t end, void* at) { (*static_cast<Body*>(at))(begin, end); },
          [](void* at) { delete static_cast<Body*>(at); }, new Body(body), items, grain};
}

}  // namespace opdeck

OPDECK_EXPORT __attribute__((weak)) void opdeck_record_into(opdeck::Recorder* recorder) {
  opdeck::recorder = recorder;
}
