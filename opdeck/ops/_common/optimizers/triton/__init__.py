"""An optimizer step on a GPU, which updates all tensors of the same dtypes in one launch.

A launch takes up to 256 tensors, and a small one before it counts their steps. A tensor that is not
16-byte aligned gets a launch of its own, as every tensor does during a graph capture.
"""

import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from functools import lru_cache
from operator import add, gt
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import JITFunction

from opdeck.op_builder import Sample
from opdeck.op_builder.checks import refusal
from opdeck.ops._common.optimizers.multi_tensor import CallCache, KernelWithCache
from opdeck.ops._common.optimizers.rule import FIRST_PASS, SECOND_PASS, Call, Rule
from opdeck.ops._common.optimizers.samples import Sampler
from opdeck.ops._common.triton import divide_up, is_capturing, launch, warps_for

from . import programs

_BLOCK = 2048
_MOST_IN_A_LAUNCH = programs.MOST.value

_Factors = tuple[float | tuple[float, ...], ...]
Arrays = Sequence[Tensor]  # one parameter's, in the order of the kernels' `arrays`


class _Batch(NamedTuple):
    """Parameters of the same dtypes that share a launch, and the first three rows of its table."""

    members: list[int]
    head: "array[int]"
    blocks: int


class _Grouping(NamedTuple):
    """The parameters that share launches, those that get one each, and every parameter's size."""

    batches: list[_Batch]
    singles: list[int]
    nbytes: tuple[int, ...]


class _Pass(NamedTuple):
    """The trailing arguments of `one_tensor` and `many_tensors`. programs.py describes them."""

    scalars: tuple[Tensor | None, ...]
    factors: _Factors
    advance: JITFunction
    direction: JITFunction | None
    flags: tuple[int, ...]
    block: int = _BLOCK

    @property
    def is_first(self) -> bool:
        return not self.flags[5]

    @property
    def is_coded(self) -> bool:
        return bool(self.flags[3])

    @property
    def squares(self) -> Tensor | None:
        return self.scalars[3]

    @property
    def found_inf(self) -> Tensor | None:
        return self.scalars[2]


def kernels_for(
    rule: Rule,
    factors: Callable[..., Sequence[float]],
    advance: JITFunction,
    direction: JITFunction | None = None,
) -> tuple[KernelWithCache, KernelWithCache]:
    """The kernel functions of the two multi-tensor operators, for float and for 8-bit moments.

    `factors(settings)` returns the numbers that `advance` and `direction` take.
    """

    def passes_of(call: Call) -> Iterator[_Pass]:
        s = call.settings
        scalars = (call.lr_scale, call.grad_scale, call.found_inf, s.squares if direction else None)
        bounds = (s.min_ratio, s.max_ratio) if direction else (0, 0)
        shared = map(float, (s.lr, -1 if s.maximize else 1, *bounds))
        numbers: _Factors = (*shared, tuple(map(float, factors(s))))
        signed = sum(moment.is_signed << n for n, moment in enumerate(rule.moments))
        flags = (sum(map(bool, call.moments)), bool(call.compensations), call.unscale_grads)
        coded = (len(rule.moments), signed) if call.offsets else (0, 0)
        for bit in (FIRST_PASS, SECOND_PASS):
            if bit & (s.passes if direction else FIRST_PASS):
                yield _Pass(
                    scalars, numbers, advance, direction, (*flags, *coded, bit == SECOND_PASS)
                )

    def kernel(has_offsets: bool, *args: Any, cache: CallCache | None = None) -> None:
        if (call := rule.parsed(args, has_offsets=has_offsets)).params:
            _take_step(rule, call, list(passes_of(call)), cache or {})

    return KernelWithCache(kernel, False), KernelWithCache(kernel, True)


def logarithm(beta: float, is_corrected: bool) -> float:
    """log(beta), for `one_minus_exp(step * log)`. -1e3 makes that 1, which is no correction."""
    return math.log(beta) if beta and is_corrected else -1e3


def _take_step(rule: Rule, call: Call, passes: list[_Pass], cache: CallCache) -> None:
    params, missing = call.params, [()] * (3 - len(call.moments))
    lists = [params, call.grads, *call.moments, *missing, call.compensations, call.offsets]
    given, is_coded = [tensors for tensors in lists[:-1] if tensors], bool(call.offsets)
    grouping = cache.get(_Grouping) or cache.setdefault(_Grouping, _group(given, is_coded))
    addresses = [list(map(Tensor.data_ptr, tensors)) for tensors in (call.steps, *lists)]
    names = [*rule.list_names[: 2 + len(call.moments)], *missing, "compensations", "offsets"]
    for name, row in zip(names, addresses[1:], strict=True):
        # Sharding libraries free a storage and keep its shape.
        if not all(row):
            for i, address in enumerate(row):
                if grouping.nbytes[i] and not address:
                    raise refusal(f"{name}[{i}] has no memory")

    # The parameter is a placeholder for each missing array, which the kernels never touch.
    arrays = [tensors or params for tensors in lists]
    present = [row for row in addresses[1:-1] if row]
    addresses = [row or addresses[1] for row in addresses]
    # A table is copied from the host, which a graph could not do again when it is replayed.
    if is_capturing(params[0].device) or _overlap(tuple(addresses[1]), grouping.nbytes):
        grouping = grouping._replace(batches=[], singles=list(range(len(params))))
    elif math.gcd(*itertools.chain(*present)) % 16:
        columns = enumerate(zip(*present, strict=True))
        grouping = _group(given, is_coded, {i for i, column in columns if math.gcd(*column) % 16})
    for batch in grouping.batches:
        _update_many([each[batch.members[0]] for each in arrays], addresses, batch, passes)
    for each_pass in passes:
        for i in grouping.singles:
            _update_one([each[i] for each in arrays], call.steps[i], i, each_pass)


def _group(
    lists: Sequence[Sequence[Tensor]], is_coded: bool, unaligned: Container[int] = ()
) -> _Grouping:
    alike: dict[tuple[torch.dtype, ...] | None, list[int]] = defaultdict(list)
    for i, arrays in enumerate(zip(*lists, strict=True)):
        shares = arrays[0].numel() and i not in unaligned and _is_flat(arrays, is_coded)
        alike[tuple(tensor.dtype for tensor in arrays) if shares else None].append(i)
    singles, batches = alike.pop(None, []), []
    for indices in alike.values():
        if len(indices) == 1:
            singles += indices
            continue
        for start in range(0, len(indices), _MOST_IN_A_LAUNCH):
            members = indices[start : start + _MOST_IN_A_LAUNCH]
            sizes = [lists[0][i].numel() for i in members]
            *firsts, blocks = itertools.accumulate((divide_up(n, _BLOCK) for n in sizes), initial=0)
            batches.append(_Batch(members, array("Q", firsts + sizes + members), blocks))
    return _Grouping(batches, singles, tuple(param.nbytes for param in lists[0]))


def _is_flat(arrays: Arrays, is_coded: bool) -> bool:
    """Whether each fills one block of memory, and all with the same layout.

    8-bit moments must be contiguous, since their blocks follow the logical order.
    """
    if (is_contiguous := all(map(Tensor.is_contiguous, arrays))) or is_coded:
        return is_contiguous
    dims = sorted(range(arrays[0].dim()), key=arrays[0].stride, reverse=True)
    return all(tensor.permute(dims).is_contiguous() for tensor in arrays)


@lru_cache(64)
def _overlap(addresses: tuple[int, ...], sizes: tuple[int, ...]) -> bool:
    """Whether two parameters share memory, as tied weights listed twice do."""
    spans = sorted(span for span in zip(addresses, sizes, strict=True) if span[1])
    return any(map(gt, itertools.starmap(add, spans), (start for start, _ in spans[1:])))


def _partials(each_pass: _Pass, like: Tensor, blocks: int) -> Tensor | None:
    is_needed = each_pass.direction is not None and each_pass.is_first
    return like.new_empty(2 * blocks + 2, dtype=torch.float32) if is_needed else None


def _add_squares(partials: Tensor | None, each_pass: _Pass, count: int, *where: Any) -> None:
    if partials is not None:
        args = (partials, each_pass.squares, each_pass.found_inf, *where, _BLOCK)
        launch(programs.add_squares, partials.device, count, *args)


def _update_one(arrays: Arrays, step: Tensor, index: int, each_pass: _Pass) -> None:
    moments, compensated, unscales, *_ = each_pass.flags
    found_inf, size = each_pass.found_inf, arrays[0].numel()
    copies = {}
    if not _is_flat(arrays[:-1], each_pass.is_coded):
        copies = {id(tensor): tensor.contiguous() for tensor in arrays}
    flat = tuple(copies.get(id(tensor), tensor) for tensor in arrays)
    if each_pass.is_first:  # programs run in any order, so none of them can count the step
        if each_pass.is_coded:
            launch(programs.count_coded_step, step.device, 1, step, found_inf, num_warps=1)
        else:
            step.add_(1 if found_inf is None else found_inf.reshape(()) == 0)
    partials = _partials(each_pass, step, blocks := divide_up(size, _BLOCK))
    args = (flat, step, size, index, partials, *each_pass)
    launch(programs.one_tensor, step.device, blocks, *args, num_warps=warps_for(_BLOCK))
    _add_squares(partials, each_pass, 1, None, 1, size, index)
    written = (True, unscales, *(n < moments for n in range(3)), compensated)
    for tensor, copy in itertools.compress(zip(arrays, flat, strict=True), written):
        if copy is not tensor:
            tensor.copy_(copy)


def _update_many(
    like: Arrays, addresses: list[list[int]], batch: _Batch, passes: list[_Pass]
) -> None:
    device, members, values = like[0].device, batch.members, batch.head[:]
    is_run = members[-1] - members[0] < len(members)
    for row in addresses:  # unsigned, since addresses on Intel's GPUs have their top bit set
        values.fromlist(row[members[0] : members[-1] + 1] if is_run else [row[i] for i in members])
    table = torch.frombuffer(values, dtype=torch.int64)
    if device.type != "cpu":  # from pinned memory, the host does not wait for the copy
        table = table.pin_memory().to(device, non_blocking=True)
    for each_pass in passes:
        if each_pass.is_first:
            counted = (table, len(members), each_pass.found_inf, each_pass.is_coded)
            launch(programs.count_steps, device, 1, *counted)
        partials = _partials(each_pass, table, batch.blocks)
        args = (tuple(like), table, len(members), partials, *each_pass)
        launch(programs.many_tensors, device, batch.blocks, *args, num_warps=warps_for(_BLOCK))
        _add_squares(partials, each_pass, len(members), table, len(members), 0, 0)


def typical_calls_of(sampler: Sampler) -> Iterator[Sample]:
    generator, f32 = torch.Generator(), torch.float32
    for count, label in ((1, "one tensor"), (2, "many tensors")):
        fp32, bf16 = (
            [torch.zeros(5000, dtype=t) for _ in range(count)] for t in (f32, torch.bfloat16)
        )
        everything = {"compensated": True, "state": f32, **sampler.everything}
        yield sampler.sample(generator, f"fp32, {label}", fp32)
        yield sampler.sample(generator, f"bf16 with every option, {label}", bf16, **everything)
        yield sampler.sample(generator, f"8 bits, {label}", fp32, state=torch.uint8)
