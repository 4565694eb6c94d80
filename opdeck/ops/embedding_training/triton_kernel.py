"""Pooling and updating on a GPU: a program for each bag, and for each run of the sorted rows."""
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.op_builder.checks import require
from opdeck.ops import adagrad, adam
from opdeck.ops._triton import launch, load, power_of_two, program, store, warps_for
from opdeck.ops.adagrad import triton_kernel as adagrad_rule
from opdeck.ops.adam import triton_kernel as adam_rule

from .reference import NONE, RULES, Tensors, lookups_of
from .samples import pair


@triton.jit
def pool(like, about, tables, rows, places, factors, offsets, is_bad, result, BLOCK: tl.constexpr):
    """`about` has each table's width and its three addresses. A bag may be one index."""
    if offsets is None:
        start, end = program(), program() + 1
    else:
        start, end = tl.load(offsets + program()), tl.load(offsets + program() + 1)
    if (tl.load(is_bad) == 0) & (start < end):
        own = about + 4 * tl.load(tables + start)
        width, values, columns = tl.load(own), tl.load(own + 1).to(like.dtype), tl.arange(0, BLOCK)
        total, mask = tl.zeros((BLOCK,), tl.float32), columns < width
        for i in range(start, end):
            total += load(values + tl.load(rows + i) * width + columns, mask) * tl.load(factors + i)
        tl.store(result + tl.load(places + start) + columns, total, mask)


@triton.jit
def _rounded(values, chances, dtype: tl.constexpr):
    CUT: tl.constexpr = 13 if dtype == tl.float16 else 16
    size = tl.abs(values)
    lift = tl.where((size < 6.103515625e-05) & (CUT == 13), 6.103515625e-05, 0.0)  # for subnormals
    bits = (size + lift).to(tl.uint32, bitcast=True) + (chances.to(tl.uint32) >> (32 - CUT))
    size = (bits >> CUT << CUT).to(tl.float32, bitcast=True) - lift
    return tl.where(values == values, tl.where(values < 0, -size, size), values)


@triton.jit
def update(
    like, about, tables, rows, places, factors, order, firsts, is_bad, grad, steps, lr, numbers,
    RULE: tl.constexpr, ADVANCE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The `firsts` of a sorted index are the bounds of its run. Its first program does the work."""
    start, end = tl.load(firsts + 2 * program()), tl.load(firsts + 2 * program() + 1)
    if (tl.load(is_bad) == 0) & (start == program()):
        table, row = (
            tl.load(tables + tl.load(order + start)),
            tl.load(rows + tl.load(order + start)),
        )
        own, columns = about + 4 * table, tl.arange(0, BLOCK)
        width, step = tl.load(own), tl.load(steps)
        total, mask, at = tl.zeros((BLOCK,), tl.float32), columns < width, row * width + columns
        for i in range(start, end):
            use = tl.load(order + i)
            total += load(grad + tl.load(places + use) + columns, mask) * tl.load(factors + use)
        values = tl.load(own + 1).to(like.dtype) + at
        first = tl.load(own + 2).to(tl.pointer_type(tl.float32))
        second = tl.load(own + 3).to(tl.pointer_type(tl.float32))
        value = load(values, mask)
        if ADVANCE is None:
            eps, decay = numbers
            if decay != 0:
                total += decay * value
            if RULE == 2:
                squares = tl.load(first + row) + tl.sum(total * total) / width
                tl.debug_barrier()  # every thread must have read it
                tl.store(first + row, squares)
                total /= tl.sqrt_rn(squares) + eps
            value -= lr * total
        else:
            a = load(first + at, mask)
            b = load(second + at, mask) if RULE == 3 else a
            value, a, b, _ = ADVANCE(value, total, a, b, b, lr, step.to(tl.float32), numbers, 2)
            store(first + at, a, mask)
            if RULE == 3:
                store(second + at, b, mask)
        if like.dtype.element_ty != tl.float32:
            chances = tl.randint(step + (table << 32), at.to(tl.int32))
            value = _rounded(value, chances, like.dtype.element_ty)
        store(values, value, mask)


def _about(tables: Tensors, moments: Tensors) -> Tensor:
    rows = []
    for number, table in enumerate(tables):
        addresses = [t.data_ptr() for t in (table, *moments[number :: len(tables)], table, table)]
        require(all(addresses), "a table or a moment has no memory")
        signed = [a - (a >> 63 << 64) for a in addresses[:3]]  # Intel's have their top bit set
        rows.append([table.shape[1], *signed])
    return torch.tensor(rows, device=tables[0].device)


def _block(tables: Tensors) -> int:
    return power_of_two(max(table.shape[1] for table in tables))


def pool_rows(tables: Tensors, features: list[int], *request: Any) -> tuple[Tensor, Tensor]:
    found, (indices, offsets, _, pooling) = lookups_of(tables, features, *request), request
    result = found.factors.new_zeros(found.shape)
    bags, offsets = (len(indices), None) if pooling == NONE else (len(offsets) - 1, offsets.long())
    arrays = [t if t is None else t.contiguous() for t in (*found[:4], offsets)]
    args = (tables[0], _about(tables, ()), *arrays, found.is_bad.int(), result)
    launch(
        pool,
        result.device,
        bags if len(indices) else 0,
        *args,
        block := _block(tables),
        num_warps=warps_for(4 * block),
    )
    return result, found.is_bad


def update_rows_(
    tables: Tensors, moments: Tensors, steps: Tensor, grad: Tensor, *rest: Any
) -> None:
    found, (rule, lr, eps, decay, beta1, beta2) = lookups_of(tables, *rest[:5]), rest[5:]
    about = _about(tables, moments)
    bases = found.rows.new_tensor(list(accumulate(map(len, tables), initial=0)))
    keys, order = (bases[found.tables] + found.rows).sort(stable=True)
    firsts = torch.searchsorted(keys, torch.stack([keys, keys + 1], 1))
    advance = None
    numbers: tuple[float, ...] = (eps, decay)
    if RULES[rule] == "adam":
        settings = adam.Settings(lr, beta1, beta2, eps, decay, True, False, True)
        advance, numbers = adam_rule.advance, adam_rule.factors(settings)
    elif RULES[rule] == "adagrad":
        advance = adagrad_rule.advance
        numbers = adagrad_rule.factors(adagrad.Settings(lr, 0, eps, decay, False))
    steps.add_((~found.is_bad).long())
    arrays = (*(t.contiguous() for t in found[:4]), order, firsts, found.is_bad.int())
    args: tuple[Any, ...] = (tables[0], about, *arrays, grad.contiguous(), steps, float(lr))
    args += (tuple(map(float, numbers)), rule, advance)
    launch(
        update,
        grad.device,
        len(keys),
        *args,
        block := _block(tables),
        num_warps=warps_for(4 * block),
    )


def typical_calls() -> Iterator[Sample]:
    for rule, dtype in enumerate((torch.float32, torch.bfloat16, torch.float16, torch.float32)):
        yield from pair(torch.Generator(), [(100, 128)], [0], rule=rule, dtype=dtype)
