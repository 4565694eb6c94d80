"""Replays a graph on the CPU in one native call, with the same bits as eager code.

Each step runs in one of three ways:

- A kernel that opdeck marks as replayable runs on raw pointers, with no check and no allocation.
  `passes/lowering.py` rewrites torch's copies, casts, `cat`, arithmetic, comparisons, `clamp` and
  `where` as such kernels.
- Most other operators of torch's go through the dispatcher from C++. Those are the ones whose last
  bits or ties only torch can give, such as `exp`, sums and `topk`.
- Python calls the rest: operators with a `Scalar` argument, which the stable ABI cannot pass, those
  of other libraries, and those on tensor subclasses.

torch's threads stay awake from one kernel to the next. Without the native kernels every step
replays from Python, and models do not use graphs.
"""
