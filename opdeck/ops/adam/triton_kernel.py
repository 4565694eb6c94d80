"""Adam on a GPU: updates the tensors of like dtypes in one launch."""

import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import add, gt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.op_builder.checks import refusal
from opdeck.ops._triton import divide_up, is_capturing, launch, warps_for

from . import _triton_programs as programs
from ._operators import LISTS
from .reference import Options

_BLOCK = 2048
_MOST_IN_A_LAUNCH = programs.MOST.value

Arrays = Sequence[Tensor]  # one parameter's, in the operator's order


class _Batch(NamedTuple):
    """Parameters of like dtypes that share a launch, with the first two rows of its table."""

    members: list[int]
    head: "array[int]"
    blocks: int


class _Order(NamedTuple):
    batches: list[_Batch]
    loners: list[int]
    nbytes: tuple[int, ...]


def adam_(*args: Any, notes: Any = None) -> None:
    *lists, steps = args[: len(LISTS)]
    params, options = lists[0], Options(*args[len(LISTS) :])
    if not params:
        return
    given = [tensors for tensors in lists if tensors]
    notes = notes or {}
    order = notes.get(_Order) or notes.setdefault(_Order, _order(given))
    addresses = [list(map(Tensor.data_ptr, tensors)) for tensors in (steps, *lists)]
    for name, row in zip(LISTS, addresses[1:], strict=False):
        # Sharding libraries free a storage and keep its shape.
        if not all(row) and (freed := [i for i, a in enumerate(row) if order.nbytes[i] and not a]):
            raise refusal(f"{name}[{freed[0]}] has no memory")

    settings, device = _settings(options, lists), params[0].device
    # The parameter stands in for an absent array, which the programs then leave alone.
    arrays = [tensors or params for tensors in lists]
    addresses = [row or addresses[1] for row in addresses]
    # A table is copied from the host, which a graph could not do again when it is replayed.
    if is_capturing(device) or _overlap(tuple(addresses[1]), order.nbytes):
        order = order._replace(batches=[], loners=list(range(len(params))))
    elif math.gcd(*itertools.chain(*addresses[1:])) % 16:
        columns = enumerate(zip(*addresses[1:], strict=True))
        order = _order(given, unaligned={i for i, column in columns if math.gcd(*column) % 16})
    for batch in order.batches:
        _update_many([each[batch.members[0]] for each in arrays], addresses, batch, settings)
    for i in order.loners:
        _update_one([each[i] for each in arrays], steps[i], settings)


adam_.takes_notes = True  # type: ignore[attr-defined]


def _settings(o: Options, lists: Sequence[Any]) -> tuple[Any, ...]:
    decays = (0, o.weight_decay) if o.decoupled else (o.weight_decay, 0)
    betas = (o.beta1, 1 - o.beta1, o.beta2, 1 - o.beta2)
    # e**-1e3 is 0, which corrects nothing.
    logs = (math.log(b) if b and o.bias_correction else -1e3 for b in (o.beta1, o.beta2))
    factors = (o.lr, -1 if o.maximize else 1, *decays, *betas, *logs, o.eps)
    flags = (*map(bool, lists[4:]), o.unscale_grads and o.grad_scale is not None)
    return (o.lr_scale, o.grad_scale, o.found_inf), tuple(map(float, factors)), flags, _BLOCK


def _order(lists: Sequence[Sequence[Tensor]], unaligned: Any = ()) -> _Order:
    alike: dict[Any, list[int]] = defaultdict(list)
    for i, arrays in enumerate(zip(*lists, strict=True)):
        shares = arrays[0].numel() and i not in unaligned and _is_flat(arrays)
        alike[tuple(tensor.dtype for tensor in arrays) if shares else None].append(i)
    loners, batches = alike.pop(None, []), []
    for indices in alike.values():
        if len(indices) == 1:
            loners += indices
            continue
        for start in range(0, len(indices), _MOST_IN_A_LAUNCH):
            members = indices[start : start + _MOST_IN_A_LAUNCH]
            sizes = [lists[0][i].numel() for i in members]
            *firsts, blocks = itertools.accumulate((divide_up(n, _BLOCK) for n in sizes), initial=0)
            batches.append(_Batch(members, array("Q", firsts + sizes), blocks))
    return _Order(batches, loners, tuple(param.nbytes for param in lists[0]))


def _is_flat(arrays: Arrays) -> bool:
    """Whether each fills one block of memory, and all in the same order."""
    if all(map(Tensor.is_contiguous, arrays)):
        return True
    order = sorted(range(arrays[0].dim()), key=arrays[0].stride, reverse=True)
    return all(tensor.permute(order).is_contiguous() for tensor in arrays)


@lru_cache(64)
def _overlap(addresses: tuple[int, ...], sizes: tuple[int, ...]) -> bool:
    """Whether two parameters share memory, as tied weights listed twice do."""
    spans = sorted(span for span in zip(addresses, sizes, strict=True) if span[1])
    return any(map(gt, itertools.starmap(add, spans), (start for start, _ in spans[1:])))


def _update_one(arrays: Arrays, step: Tensor, settings: tuple[Any, ...]) -> None:
    (*_, found_inf), _, (amsgrad, compensated, unscales), _ = settings
    copies = {id(t): t.contiguous() for t in arrays} if not _is_flat(arrays) else {}
    flat, size = tuple(copies.get(id(tensor), tensor) for tensor in arrays), arrays[0].numel()
    # A launch has no order among its programs, so none of them can be the one that counts.
    step.add_(1 if found_inf is None else found_inf.reshape(()) == 0)
    args, blocks = (flat, step, size, *settings), divide_up(size, _BLOCK)
    launch(programs.one_tensor, step.device, blocks, *args, num_warps=warps_for(_BLOCK))
    written = (True, unscales, True, True, amsgrad, compensated)
    for tensor, copy in itertools.compress(zip(arrays, flat, strict=True), written):
        if copy is not tensor:
            tensor.copy_(copy)


def _update_many(like: Arrays, addresses: list[list[int]], batch: _Batch, settings: Any) -> None:
    device, members, values = like[0].device, batch.members, batch.head[:]
    is_run = members[-1] - members[0] < len(members)
    for row in addresses:  # unsigned, because Intel's have their top bit set
        values.fromlist(row[members[0] : members[-1] + 1] if is_run else [row[i] for i in members])
    table = torch.frombuffer(values, dtype=torch.int64)
    if device.type != "cpu":  # from pinned memory, the host does not wait for the copy
        table = table.pin_memory().to(device, non_blocking=True)
    launch(programs.count_steps, device, 1, table, len(members), settings[0][2])
    args = (tuple(like), table, len(members), *settings)
    launch(programs.many_tensors, device, batch.blocks, *args, num_warps=warps_for(_BLOCK))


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
