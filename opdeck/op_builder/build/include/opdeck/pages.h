// Pre-faults large new allocations, since page faults and not arithmetic bound a kernel that fills
// one.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace opdeck::pages {

#if defined(MADV_HUGEPAGE)

constexpr uintptr_t kHuge = 2 << 20;
constexpr int kPopulate = 23;  // MADV_POPULATE_WRITE, which old headers lack and old kernels refuse

inline void advise(uintptr_t first, uintptr_t end, int advice) {
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, advice);
}

// Makes it a huge page, and says whether that was quicker than 512 small ones. It mostly is, by
// ten times. But Linux may first have to compact its memory, and a virtual machine may have given
// its free huge pages back to its host.
inline bool take_huge_page(uintptr_t page) {
  using Clock = std::chrono::steady_clock;
  advise(page, page + kHuge, MADV_HUGEPAGE);
  const auto start = Clock::now();
  *reinterpret_cast<volatile char*>(page) = 0;
  return Clock::now() - start < std::chrono::milliseconds(1);
}

// A huge page that was slow to fault in is fast the next time, if it is freed and soon reused. So a
// loop gains by paying that cost once. That is tried at the 3rd, 9th and 27th slow allocation in a
// row, and so on.
class SlowStreak {
 public:
  bool is_worth_waiting() const {
    uint64_t count = length_ + 1;
    while (count > 3 && count % 3 == 0) count /= 3;
    return count == 3;
  }

  void add(uintptr_t bytes, bool was_slow) {
    if (was_slow) {
      ++length_, bytes_ = bytes;
    } else if (bytes >= bytes_) {
      length_ = 0;
    }
  }

 private:
  std::atomic<uint64_t> length_{0}, bytes_{0};
};

// The memory's values are lost. share(items, body) calls body(begin, end) on several threads.
template <class Share>
void prepare(void* memory, uintptr_t bytes, const Share& share) {
  static std::atomic<bool> has_met_slow_page;
  static SlowStreak streak;
  const auto start = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t first = (start + kHuge - 1) & ~(kHuge - 1), end = (start + bytes) & ~(kHuge - 1);
  if (first >= end) return;
  if (!has_met_slow_page && take_huge_page(first)) return advise(first, end, MADV_HUGEPAGE);
  has_met_slow_page = true;
  const bool waits = streak.is_worth_waiting();
  std::atomic<bool> was_slow{false};
  // Linux hands out the pages that were freed last, so the quick ones come first.
  share((end - first) / kHuge, [&](int64_t begin, int64_t stop) {
    for (uintptr_t page = first + begin * kHuge; page < first + stop * kHuge; page += kHuge) {
      if (was_slow && !waits) {
        advise(page, page + kHuge, kPopulate);
      } else if (!take_huge_page(page)) {
        was_slow = true;
      }
    }
  });
  streak.add(bytes, was_slow);
}

#else

template <class Share>
void prepare(void*, uintptr_t, const Share&) {}

#endif

}  // namespace opdeck::pages
