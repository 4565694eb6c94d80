// Prefetches later weights, a little with each block, so that the memory bus is never idle.
#pragma once

#include <opdeck/floats.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace opdeck::linear {

// Intel's L1 allows few outstanding misses, so weights are prefetched into L2. AMD's allows many.
// There, lines that pass through L1 alone arrive faster, and leave the rest of a step's data in the
// outer caches.
inline bool prefetches_into_l1() {
#if defined(__x86_64__)
  static const bool is_amd = [] {
    unsigned highest, vendor, second, third;
    return __get_cpuid(0, &highest, &vendor, &second, &third) && vendor == signature_AMD_ebx;
  }();
  return is_amd;
#else
  return false;
#endif
}

struct Prefetcher {
  uintptr_t next;
  int32_t step;
  bool into_l1;

  OPDECK_INLINE void advance() {
    const auto line = [&](int at)
                          OPDECK_LAMBDA { return reinterpret_cast<const void*>(next + at); };
    if (into_l1) {
      for (int at = 0; at < step; at += 64) prefetch<Cache::kOnce>(line(at));
    } else {
      for (int at = 0; at < step; at += 64) prefetch(line(at));
    }
    next += step;
  }
};

}  // namespace opdeck::linear
