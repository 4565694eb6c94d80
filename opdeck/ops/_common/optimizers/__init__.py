"""The core of every optimizer op: one step for many tensors, for any update rule.

An optimizer's folder gives its rule three times: in torch, in C++ and in Triton. `ops/lion` is the
shortest example. The core has the rest: argument checks, dtypes and layouts, loss scaling, Kahan
compensation, 8-bit moments, threads and launches.
"""
