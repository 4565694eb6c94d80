"""Adam on a GPU: updates the tensors of like dtypes in one launch."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck._torch_internals import foreach_add_
from opdeck.op_builder import Sample
from opdeck.op_builder.checks import refusal
from opdeck.ops._triton import divide_up, is_capturing, launch, warps_for

from . import _triton_programs as programs
from ._operators import LISTS
from .reference import Options

_BLOCK = 2048
_MOST_IN_A_LAUNCH = programs.MOST.value


class _Job(NamedTuple):
    arrays: tuple[Tensor, ...]
    step: Tensor
    addresses: list[int]
    size: int


def adam_(*args: Any) -> None:
    *lists, steps = args[: len(LISTS)]
    params, o = lists[0], Options(*args[len(LISTS) :])
    if not params:
        return
    # The parameter stands in for an absent array, which the programs then leave alone.
    rows = zip(*(tensors or params for tensors in lists), strict=True)
    jobs = [_checked_job(i, arrays, steps[i]) for i, arrays in enumerate(rows)]

    decays = (0, o.weight_decay) if o.decoupled else (o.weight_decay, 0)
    betas = (o.beta1, 1 - o.beta1, o.beta2, 1 - o.beta2)
    # e**-1e3 is 0, which corrects nothing.
    logs = (math.log(b) if b and o.bias_correction else -1e3 for b in (o.beta1, o.beta2))
    factors = (o.lr, -1 if o.maximize else 1, *decays, *betas, *logs, o.eps)
    flags = (*map(bool, lists[4:]), o.unscale_grads and o.grad_scale is not None)
    settings = ((o.lr_scale, o.grad_scale, o.found_inf), tuple(map(float, factors)), flags, _BLOCK)
    written = (True, flags[2], True, True, *flags[:2])

    for batch in [[job] for job in jobs] if _params_overlap(jobs) else [jobs]:
        # A launch has no order among its programs, so none of them can be the one that counts.
        counts = [job.step for job in batch]
        if o.found_inf is None:
            foreach_add_(counts, 1)
        else:
            foreach_add_(counts, [(o.found_inf.reshape(()) == 0).float()] * len(counts))
        _update(batch, settings, written)


def _checked_job(index: int, arrays: tuple[Tensor, ...], step: Tensor) -> _Job:
    job = _Job(arrays, step, [array.data_ptr() for array in arrays], arrays[0].numel())
    if job.size and 0 in job.addresses:  # sharding libraries free a storage and keep its shape
        raise refusal(f"{LISTS[job.addresses.index(0)]}[{index}] has no memory")
    return job


def _params_overlap(jobs: list[_Job]) -> bool:
    """Whether two parameters share memory, as tied weights listed twice do."""
    spans = sorted((j.addresses[0], j.size * j.arrays[0].element_size()) for j in jobs if j.size)
    return any(start + size > after for (start, size), (after, _) in itertools.pairwise(spans))


def _update(jobs: list[_Job], settings: tuple[Any, ...], written: tuple[bool, ...]) -> None:
    # A table is copied from the host, which a graph could not do again when it is replayed.
    may_share = not is_capturing(jobs[0].step.device)
    alike: dict[tuple[torch.dtype, ...], list[_Job]] = defaultdict(list)
    for job in jobs:
        if job.size == 0:
            continue
        if not _is_flat(job.arrays):
            _update_copies(job, settings, written)
        elif may_share and math.gcd(*job.addresses) % 16 == 0:
            alike[tuple(array.dtype for array in job.arrays[:3])].append(job)
        else:
            _update_one(job, settings)
    for batch in alike.values():
        for start in range(0, len(batch), _MOST_IN_A_LAUNCH):
            _update_many(batch[start : start + _MOST_IN_A_LAUNCH], settings)


def _is_flat(arrays: tuple[Tensor, ...]) -> bool:
    """Whether each fills one block of memory, and all in the same order."""
    if all(map(Tensor.is_contiguous, arrays)):
        return True
    order = sorted(range(arrays[0].dim()), key=arrays[0].stride, reverse=True)
    return all(array.permute(order).is_contiguous() for array in arrays)


def _update_copies(job: _Job, settings: tuple[Any, ...], written: tuple[bool, ...]) -> None:
    copies = {id(array): array.contiguous() for array in job.arrays}
    _update_one(job._replace(arrays=tuple(copies[id(array)] for array in job.arrays)), settings)
    for array in itertools.compress(job.arrays, written):
        if not array.is_contiguous():
            array.copy_(copies[id(array)])


def _update_one(job: _Job, settings: tuple[Any, ...]) -> None:
    args = (job.arrays, job.step, job.size, *settings)
    blocks = divide_up(job.size, _BLOCK)
    launch(programs.one_tensor, job.step.device, blocks, *args, num_warps=warps_for(_BLOCK))


def _update_many(jobs: list[_Job], settings: tuple[Any, ...]) -> None:
    if len(jobs) == 1:
        return _update_one(jobs[0], settings)
    device = jobs[0].step.device
    *firsts, blocks = itertools.accumulate((divide_up(j.size, _BLOCK) for j in jobs), initial=0)
    rows = [firsts, [job.size for job in jobs], [job.step.data_ptr() for job in jobs]]
    addresses = zip(*(job.addresses for job in jobs), strict=True)
    # From pinned memory, the copy is queued and the host does not wait for the device.
    # Unsigned, because Intel's addresses have their top bit set.
    pinned = device.type != "cpu"
    table = torch.tensor([*rows, *addresses], dtype=torch.uint64, device="cpu", pin_memory=pinned)
    table = table.view(torch.int64).to(device, non_blocking=True)
    args = (jobs[0].arrays, table, len(jobs), *settings)
    launch(programs.many_tensors, device, blocks, *args, num_warps=warps_for(_BLOCK))


def typical_calls() -> Iterator[Sample]:
    def tensors(count: int, dtype: torch.dtype = torch.float32, size: int = 5000) -> list[Tensor]:
        return [torch.zeros(size, dtype=dtype) for _ in range(count)]

    options = (1e-3, 0.9, 0.999, 1e-8, 1e-2, True, False, True, True)
    for count, label in ((1, "one tensor"), (2, "many tensors")):
        fp32, bf16, steps = tensors(count), tensors(count, torch.bfloat16), tensors(count, size=1)
        plain: tuple[Any, ...] = (fp32, fp32, fp32, fp32, [], [], steps, None, None, None)
        yield Sample("adam_", (*plain, *options), f"fp32, {label}")
        everything = (bf16, bf16, fp32, fp32, fp32, bf16, steps, *tensors(3, size=1))
        yield Sample("adam_", (*everything, *options), f"bf16 with every option, {label}")
