// While a graph is planned, kernels hand their work to a recorder instead of doing it.
#pragma once

#include <opdeck/errors.h>
#include <torch/csrc/stable/c/shim.h>

#include <cstdint>

namespace opdeck {

// These cross from one library to another, so they hold nothing but C types, and report a failure
// as false or null.
struct Task {
  bool (*run)(int64_t begin, int64_t end, void* body) noexcept;
  void (*release)(void* body) noexcept;
  void* body;
  int64_t items, grain;
};

struct Recorder {
  bool (*add)(Recorder*, Task) noexcept;
  AtenTensorHandle (*result)(Recorder*) noexcept;  // the next result's planned memory, or null
  char* (*scratch)(Recorder*, int64_t bytes) noexcept;
};

inline thread_local Recorder* recorder = nullptr;

// Hands over a copy of `body`, which each replay calls as body(begin, end).
template <class Body>
void record(Recorder* into, int64_t items, int64_t grain, const Body& body) {
  const auto run = [](int64_t begin, int64_t end, void* at) noexcept {
    return succeeds([&] { (*static_cast<Body*>(at))(begin, end); });
  };
  const auto release = [](void* at) noexcept { delete static_cast<Body*>(at); };
  const Task task{run, release, new Body(body), items, grain};
  if (into->add(into, task)) return;
  release(task.body);
  throw std::bad_alloc();
}

}  // namespace opdeck
