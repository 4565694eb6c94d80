"""Pooling and updating on a GPU: a program for each bag, and for each run of the sorted rows."""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor

from opdeck.op_builder import Sample
from opdeck.op_builder.checks import require
from opdeck.ops._common.transfers import integers_on
from opdeck.ops._common.triton import launch, power_of_two, warps_for
from opdeck.ops.adagrad import triton as adagrad_rule
from opdeck.ops.adagrad.triton.programs import advance as advance_adagrad
from opdeck.ops.adam import triton as adam_rule
from opdeck.ops.adam.triton.programs import advance as advance_adam
from opdeck.ops.embedding.layout import NONE
from opdeck.ops.embedding_training.reference import RULES, Lookups, Settings, Tensors, lookups_of
from opdeck.ops.embedding_training.samples import pair

from . import programs


def _descriptors(tables: Tensors, moments: Tensors) -> Tensor:
    """Four integers for each table: its width, its address, and those of its two moments.

    A moment that the optimizer lacks gets the table's address, and is never read.
    """
    numbers = []
    for number, table in enumerate(tables):
        addresses = [t.data_ptr() for t in (table, *moments[number :: len(tables)], table, table)]
        require(all(addresses), "a table or a moment has no memory")
        signed = [a - (a >> 63 << 64) for a in addresses[:3]]  # Intel's have their top bit set
        numbers += [table.shape[1], *signed]
    return integers_on(tables[0].device, numbers)


def _block(tables: Tensors) -> int:
    return power_of_two(max(table.shape[1] for table in tables))


def _per_index(found: Lookups) -> list[Tensor]:
    return [each.contiguous() for each in (found.tables, found.rows, found.places, found.factors)]


def pool_rows(
    tables: Tensors,
    features: list[int],
    indices: Tensor,
    offsets: Tensor,
    scales: Tensor | None,
    pooling: int,
) -> tuple[Tensor, Tensor]:
    found = lookups_of(tables, features, indices, offsets, scales, pooling)
    result = found.factors.new_zeros(found.shape)
    if pooling == NONE:  # each index is a bag
        bags, bag_offsets = len(indices), None
    else:
        bags, bag_offsets = len(offsets) - 1, offsets.long().contiguous()
    block = _block(tables)
    launch(
        programs.pool,
        result.device,
        bags if len(indices) else 0,
        tables[0],
        _descriptors(tables, ()),
        *_per_index(found),
        bag_offsets,
        found.is_bad.int(),
        result,
        block,
        num_warps=warps_for(4 * block),
    )
    return result, found.is_bad


def update_rows_(
    tables: Tensors,
    moments: Tensors,
    steps: Tensor,
    grad: Tensor,
    features: list[int],
    indices: Tensor,
    offsets: Tensor,
    scales: Tensor | None,
    pooling: int,
    rule: int,
    *numbers: float,
) -> None:
    found = lookups_of(tables, features, indices, offsets, scales, pooling)
    settings, descriptors = Settings(*numbers), _descriptors(tables, moments)
    # Number the rows of all tables in one sequence, and sort, so that a row's uses form a run.
    bases = integers_on(grad.device, list(accumulate(map(len, tables), initial=0)))
    keys, order = (bases[found.tables] + found.rows).sort(stable=True)
    runs = torch.searchsorted(keys, torch.stack([keys, keys + 1], 1))
    advance = None
    factors: tuple[float, ...] = (settings.eps, settings.decay)
    if RULES[rule] == "adam":
        advance, factors = advance_adam, adam_rule.factors(settings.for_adam())
    elif RULES[rule] == "adagrad":
        advance, factors = advance_adagrad, adagrad_rule.factors(settings.for_adagrad())
    steps.add_((~found.is_bad).long())
    block = _block(tables)
    launch(
        programs.update,
        grad.device,
        len(keys),
        tables[0],
        descriptors,
        *_per_index(found),
        order,
        runs,
        found.is_bad.int(),
        grad.contiguous(),
        steps,
        float(settings.lr),
        tuple(map(float, factors)),
        rule,
        advance,
        block,
        num_warps=warps_for(4 * block),
    )


def typical_calls() -> Iterator[Sample]:
    for rule, dtype in enumerate((torch.float32, torch.bfloat16, torch.float16, torch.float32)):
        yield from pair(torch.Generator(), [(100, 128)], [0], rule=rule, dtype=dtype)
