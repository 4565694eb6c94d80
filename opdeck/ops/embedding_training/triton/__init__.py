"""Pooling and updating on a GPU: a program for each bag, and for each run of the sorted rows."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.op_builder.checks import require
from opdeck.ops._common.transfers import integers_on
from opdeck.ops._common.triton import launch, power_of_two, warps_for
from opdeck.ops.adagrad import reference as adagrad
from opdeck.ops.adagrad import triton as adagrad_rule
from opdeck.ops.adagrad.triton.programs import advance as advance_adagrad
from opdeck.ops.adam import reference as adam
from opdeck.ops.adam import triton as adam_rule
from opdeck.ops.adam.triton.programs import advance as advance_adam
from opdeck.ops.embedding_training.reference import NONE, RULES, Tensors, lookups_of
from opdeck.ops.embedding_training.samples import pair

from . import programs


def _about(tables: Tensors, moments: Tensors) -> Tensor:
    numbers = []
    for number, table in enumerate(tables):
        addresses = [t.data_ptr() for t in (table, *moments[number :: len(tables)], table, table)]
        require(all(addresses), "a table or a moment has no memory")
        signed = [a - (a >> 63 << 64) for a in addresses[:3]]  # Intel's have their top bit set
        numbers += [table.shape[1], *signed]
    return integers_on(tables[0].device, numbers)


def _block(tables: Tensors) -> int:
    return power_of_two(max(table.shape[1] for table in tables))


def pool_rows(tables: Tensors, features: list[int], *request: Any) -> tuple[Tensor, Tensor]:
    found, (indices, offsets, _, pooling) = lookups_of(tables, features, *request), request
    result = found.factors.new_zeros(found.shape)
    bags, offsets = (len(indices), None) if pooling == NONE else (len(offsets) - 1, offsets.long())
    arrays = [t if t is None else t.contiguous() for t in (*found[:4], offsets)]
    args = (tables[0], _about(tables, ()), *arrays, found.is_bad.int(), result)
    launch(
        programs.pool,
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
    bases = integers_on(grad.device, list(accumulate(map(len, tables), initial=0)))
    keys, order = (bases[found.tables] + found.rows).sort(stable=True)
    firsts = torch.searchsorted(keys, torch.stack([keys, keys + 1], 1))
    advance = None
    numbers: tuple[float, ...] = (eps, decay)
    if RULES[rule] == "adam":
        settings = adam.Settings(lr, beta1, beta2, eps, decay, True, False, True)
        advance, numbers = advance_adam, adam_rule.factors(settings)
    elif RULES[rule] == "adagrad":
        advance = advance_adagrad
        numbers = adagrad_rule.factors(adagrad.Settings(lr, 0, eps, decay, False))
    steps.add_((~found.is_bad).long())
    arrays = (*(t.contiguous() for t in found[:4]), order, firsts, found.is_bad.int())
    args: tuple[Any, ...] = (tables[0], about, *arrays, grad.contiguous(), steps, float(lr))
    args += (tuple(map(float, numbers)), rule, advance)
    launch(
        programs.update,
        grad.device,
        len(keys),
        *args,
        block := _block(tables),
        num_warps=warps_for(4 * block),
    )


def typical_calls() -> Iterator[Sample]:
    for rule, dtype in enumerate((torch.float32, torch.bfloat16, torch.float16, torch.float32)):
        yield from pair(torch.Generator(), [(100, 128)], [0], rule=rule, dtype=dtype)
