"""Mixture-of-experts routing: gathers each expert's tokens, and scatters the products back.

`product(rows, pick)` multiplies one expert's rows, and `pick(stack)` is that expert's part of a
stack. `products(blocks, experts)` multiplies each block of rows by the expert of that number.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import torch
from torch import Tensor

from opdeck._utils.tensors import has_values
from opdeck.op_builder.checks import refusal

Product = Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]
Products = Callable[[Tensor, Tensor], Tensor]


def by_experts(x: Tensor, choices: Tensor, experts: int, width: int, product: Product) -> Tensor:
    """On the CPU, reading the choices needs no synchronization, so no row is padded."""
    if not (choices.is_cpu and has_values(choices) and choices.numel()):
        return in_blocks(x, choices, experts, width, product)
    flat, _ = checked_rows(choices, experts)
    order = flat.argsort(stable=True)
    runs = enumerate(_rows_of(x, choices, order).split(flat.bincount(minlength=experts).tolist()))
    y = torch.cat([product(run, itemgetter(expert)) for expert, run in runs if len(run)])
    return y[order.argsort()].view(*choices.shape, width)


def in_blocks(x: Tensor, choices: Tensor, experts: int, width: int, product: Product) -> Tensor:
    return in_batched_blocks(x, choices, experts, width, partial(_one_by_one, product))


def in_batched_blocks(
    x: Tensor, choices: Tensor, experts: int, width: int, products: Products
) -> Tensor:
    """No shape depends on the choices. Padding at most doubles the rows and the weights read."""
    flat, is_bad = checked_rows(choices, experts)
    if not (count := len(flat)):
        return x.new_empty(*choices.shape, width)
    order = flat.argsort(stable=True)
    height = -(-count // experts)
    expert, first, end = blocks_of(flat[order], experts, height).unbind(1)
    places = first[:, None] + torch.arange(height, device=x.device)
    is_used = places < end[:, None]
    blocks = _rows_of(x, choices, order[places.clamp(max=count - 1)])
    y = products(blocks, expert)
    used = (~is_used).flatten().int().argsort(stable=True)[:count]
    y = y[used[order.argsort()]].masked_fill(is_bad[:, None], torch.nan)
    return y.view(*choices.shape, width)


def blocks_of(ordered: Tensor, experts: int, height: int) -> Tensor:
    """For sorted choices: each block's expert, its first row, and its expert's end.

    There are as many as any choices could need, and the last ones may be empty.
    """
    counts = ordered.new_zeros(experts).index_add(0, ordered, torch.ones_like(ordered))
    needed = (counts[:, None] > torch.arange(0, len(ordered), height, device=counts.device)).sum(1)
    ends, later = counts.cumsum(0), needed.cumsum(0)
    block = torch.arange(min(len(ordered), len(ordered) // height + experts), device=ordered.device)
    expert = (later[:-1] <= block[:, None]).sum(1)
    first = (ends - counts)[expert] + (block - (later - needed)[expert]) * height
    return torch.stack([expert, first, ends[expert]], 1)


def checked_rows(indices: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The indices in a row, and which were out of range on a device that does not raise."""
    flat = indices.flatten()
    try:  # unlike indexing, this refuses a negative one
        rows = torch.arange(count, device=flat.device).index_select(0, flat)
    except IndexError:  # only the host raises it, so looking for the cause waits for nothing
        at = int(((flat < 0) | (flat >= count)).nonzero()[0])
        where = f"index {int(flat[at])} at position {at}"
        raise refusal(f"{where} is out of range for {count} rows") from None
    return rows, rows != flat


def _rows_of(x: Tensor, choices: Tensor, places: Tensor) -> Tensor:
    rows = torch.arange(x.shape[0] * x.shape[1], device=x.device)
    return x.flatten(0, 1)[rows.repeat_interleave(choices.shape[1] // x.shape[1])[places]]


def _one_by_one(product: Product, blocks: Tensor, experts: Tensor) -> Tensor:
    pairs = zip(blocks, experts[:, None], strict=True)
    return torch.cat([product(rows, partial(_pick, number)) for rows, number in pairs])


def _pick(number: Tensor, stack: Tensor) -> Tensor:
    return stack.index_select(0, number)[0]
