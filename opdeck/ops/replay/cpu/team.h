// Threads that stay awake from one task to the next.
//
// The leader publishes a task, and any thread claims its parts. Nobody waits for a thread that has
// not claimed one, so a run ends however few threads the system really gives it.
#pragma once

#include <opdeck/recorder.h>
#include <opdeck/simd.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

namespace opdeck::replay {

template <class Condition>
void spin_until(const Condition& condition) {
  // Yielding keeps a busy machine moving, where the awaited thread may need this core.
  for (int spins = 0; !condition(); ++spins) {
    if (spins >= 2000) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

class Team {
 public:
  explicit Team(int64_t threads) : threads_(threads), claims_(threads * kMostPartsEach) {}

  // Returns when all of it is done, and whether no part failed. A team's tasks lie in one array,
  // and come in its order.
  bool share(const Task& task) {
    expected_ += workers_for(task) * parts_each(task);
    current_.store(&task, std::memory_order_release);
    work_on(task, 0);
    spin_until([&] { return done_.load(std::memory_order_acquire) == expected_; });
    return !has_failed_.load(std::memory_order_relaxed);
  }

  void help(int64_t member) {
    const Task* last = nullptr;
    while (true) {
      spin_until([&] { return current_.load(std::memory_order_acquire) != last; });
      last = current_.load(std::memory_order_acquire);
      if (last == &kEnd) return;
      if (member < workers_for(*last)) work_on(*last, member);
    }
  }

  void dismiss() { current_.store(&kEnd, std::memory_order_release); }

 private:
  static constexpr int64_t kMostPartsEach = 8;
  static constexpr Task kEnd{};

  struct alignas(64) Claim {
    std::atomic<const Task*> by{nullptr};
  };

  int64_t workers_for(const Task& task) const {
    return std::min(threads_, divide_up(task.items, task.grain));
  }
  int64_t parts_each(const Task& task) const {
    return std::clamp<int64_t>(task.items / task.grain / threads_, 1, kMostPartsEach);
  }

  // Its own parts first, which are one stream through memory, and then others' from their ends.
  void work_on(const Task& task, int64_t member) {
    const int64_t workers = workers_for(task), each = parts_each(task), parts = workers * each;
    int64_t finished = 0;
    const auto take = [&](int64_t owner, int64_t index) {
      auto& claim = claims_[owner * kMostPartsEach + index].by;
      const Task* seen = claim.load(std::memory_order_relaxed);
      if (seen >= &task || !claim.compare_exchange_strong(seen, &task)) return false;
      const int64_t part = owner * each + index;
      if (!task.run(task.items * part / parts, task.items * (part + 1) / parts, task.body)) {
        has_failed_.store(true, std::memory_order_relaxed);
      }
      return ++finished, true;
    };
    for (int64_t index = 0; index < each; ++index) take(member, index);
    for (int64_t other = 1; other < workers; ++other) {
      for (int64_t index = each; index-- > 0 && take((member + other) % workers, index);) {}
    }
    if (finished) done_.fetch_add(finished, std::memory_order_release);
  }

  const int64_t threads_;
  std::vector<Claim> claims_;
  alignas(64) std::atomic<const Task*> current_{nullptr};
  alignas(64) std::atomic<int64_t> done_{0};
  std::atomic<bool> has_failed_{false};
  alignas(64) int64_t expected_ = 0;
};

}  // namespace opdeck::replay
