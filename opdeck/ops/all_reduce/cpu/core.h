// Ranks meeting in shared memory, on raw pointers. layout.py describes the segment.
#pragma once

#include <opdeck/floats.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <thread>

#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace opdeck::all_reduce {

using Clock = std::chrono::steady_clock;

struct Note {
  int64_t tag, kind, rows, row_bytes;
};

struct Header {
  std::atomic<uint32_t> step, sleepers;
  char padding[56];
  Note notes[2];
};
static_assert(sizeof(Header) == 128 && std::atomic<uint32_t>::is_always_lock_free);

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// How long a rank offers its core to the others before it sleeps. On Windows nothing wakes a
// sleeper before the clock's next tick, 16 ms on. The others must outwait that, or from then on
// the ranks would sleep in turns, at every step.
#if defined(_WIN32)
constexpr double kYieldSeconds = 50e-3;
#else
constexpr double kYieldSeconds = 2e-3;
#endif

// Sleeps while the header's step is `stale`, for a second at most. It may return early.
inline void sleep_on(Header& header, uint32_t stale, double seconds) {
#if defined(__linux__)
  const timespec limit{0, static_cast<long>(std::min(seconds, 0.999) * 1e9)};
  header.sleepers.fetch_add(1);
  syscall(SYS_futex, &header.step, FUTEX_WAIT, stale, &limit, nullptr, 0);
  header.sleepers.fetch_sub(1);
#else
  std::this_thread::sleep_for(std::chrono::microseconds(50));
#endif
}

inline void announce(Header& header, uint32_t step) {
  header.step.store(step);
#if defined(__linux__)
  if (header.sleepers.load()) {
    syscall(SYS_futex, &header.step, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
#endif
}

// Whether the header's rank reached `step` within `timeout` seconds of `began`. Waking a sleeper
// costs more than most waits last, so it spins first, then offers its core to the other ranks.
inline bool await(Header& header, uint32_t step, Clock::time_point began, double timeout) {
  constexpr double kSpinSeconds = 5e-6;
  const uint32_t stale = step - 1;
  while (header.step.load(std::memory_order_acquire) == stale) {
    const double waited = std::chrono::duration<double>(Clock::now() - began).count();
    if (waited >= timeout) return false;
    if (waited < kSpinSeconds) {
      relax();
    } else if (waited < kYieldSeconds) {
      std::this_thread::yield();
    } else {
      sleep_on(header, stale, timeout - waited);
    }
  }
  return true;
}

// Adds in the order of the ranks, so that every rank gets the same bits.
template <class T>
void sum_slots(const char* first, int64_t pitch, int64_t ranks, T* out, int64_t n) {
  for_each_vector(n, [&](int64_t i, auto count) OPDECK_LAMBDA {
    Floats total = load(reinterpret_cast<const T*>(first) + i, count);
    for (int64_t rank = 1; rank < ranks; ++rank) {
      total += load(reinterpret_cast<const T*>(first + rank * pitch) + i, count);
    }
    store(out + i, total, count);
  });
}

}  // namespace opdeck::all_reduce
