"""Compiles native kernels, and keeps them in a cache.

`recipe` takes any `Technology` from sources to a loaded kernel, through `cache`. `cpp`, `cuda` and
`modules` define opdeck's own technologies.

The C++ kernels and the headers in `include/` follow these decisions:

- They use libtorch's stable ABI as of 2.10. It builds in about a third of the time of
  `TORCH_LIBRARY`, costs the same for a call, and imports only C symbols, so a library survives an
  upgrade of torch. On torch 2.8 and 2.9 the references run. Threads are torch's own.
- No exception leaves the library that threw it, since torch and each other op may have another C++
  runtime: MSVC's, libstdc++, or zig's static libc++. A kernel's entry point catches everything, and
  has torch's `aoti_torch_check` raise the message. So a function that is exported with
  `OPDECK_EXPORT` must not throw.
- They use the compiler's vector extensions and not `at::vec`. One source serves SSE2, AVX2, AVX-512
  and NEON, and the quantized kernels need integer operations that `at::vec` lacks.
- They are built for named instruction-set levels and never with `-march=native`, so that a cache
  can be shared between machines.
- The compiler fuses no multiply-add by itself, so the quantizer gives the same bits everywhere. The
  one exception is that `avx512_bf16` stores bf16 values under 2**-126 as zero.
"""
