"""The core of every optimizer op: one step for many tensors, with the update rule left open.

An optimizer's folder gives that rule three times: in torch, in C++ and in Triton. The core has the
rest: checks, dtypes and layouts, loss scaling, compensation, 8-bit moments, threads and launches.
"""
