// Asks for weights that come later, a little with each block, so that memory is never idle.
#pragma once

#include <opdeck/floats.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace opdeck::linear {

// Intel's first-level cache can wait for few lines at once, so its second is filled. AMD's can wait
// for many. Lines that pass through it alone come faster, and leave the rest of a step's data in
// the outer caches.
inline bool streams_into_first_cache() {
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
  bool fills_first_cache;

  OPDECK_INLINE void advance() {
    const auto line = [&](int at)
                          OPDECK_LAMBDA { return reinterpret_cast<const void*>(next + at); };
    if (fills_first_cache) {
      for (int at = 0; at < step; at += 64) prefetch<Cache::kOnce>(line(at));
    } else {
      for (int at = 0; at < step; at += 64) prefetch(line(at));
    }
    next += step;
  }
};

}  // namespace opdeck::linear
