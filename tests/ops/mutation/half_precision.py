"""Runs plain torch code as a kernel would that keeps its sums, or everything, in 16 bits."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opdeck._utils.tensors import tensors_in

aten = torch.ops.aten
MOST_ROUNDINGS = 32  # a longer sum is taken in this many blocks, and rounded after each


class HalfSums(TorchDispatchMode):
    """Each fp32 sum and matrix product keeps its running total in `dtype`."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype, self.has_summed = dtype, False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        summing = {
            aten.sum.default: self._sum,
            aten.sum.dim_IntList: self._sum,
            aten.mean.dim: self._mean,
            aten.mm.default: self._product,
            aten.bmm.default: self._product,
            aten.index_add.default: self._index_add,
            aten.index_add_.default: lambda total, *rest: total.copy_(
                self._index_add(total, *rest)
            ),
        }
        if function in summing and args[0].dtype is torch.float32 and args[0].numel():
            self.has_summed = True
            return summing[function](*args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))

    def _total(self, parts):
        total = 0
        for part in parts:
            total = (total + part).to(self.dtype).float()
        return total

    def _sum(self, x, dims=None, keepdim=False):
        dims = list(dims or range(x.dim()))
        if not dims:
            return x.clone()
        blocks = x.chunk(MOST_ROUNDINGS, dims[-1])
        return self._total(block.sum(dims, keepdim) for block in blocks)

    def _mean(self, x, dims, keepdim=False):
        total = self._sum(x, dims, keepdim)
        return total / (x.numel() // total.numel())

    def _product(self, left, right):
        blocks = zip(left.chunk(MOST_ROUNDINGS, -1), right.chunk(MOST_ROUNDINGS, -2), strict=True)
        return self._total(a @ b for a, b in blocks)

    def _index_add(self, total, dim, index, terms):
        return total.to(self.dtype).index_add(dim, index, terms.to(self.dtype)).float()


class HalfEverything(HalfSums):
    """Every fp32 result is rounded to `dtype` as well."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = super().__torch_dispatch__(function, types, args, kwargs)
        if not function.is_view:
            for result in tensors_in(results):
                if result.dtype is torch.float32:
                    result.copy_(result.to(self.dtype))
        return results
