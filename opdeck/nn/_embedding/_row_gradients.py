"""The backward pass of trainable tables: an update in place, or sparse gradients."""

from typing import Any

import torch
from torch import Tensor

from opdeck.op_builder.checks import refusal, require
from opdeck.ops.embedding_training import pool, reference


class Lookup(torch.autograd.Function):
    """After the request come the tables, or an empty tensor that makes autograd call `backward`."""

    @staticmethod
    def forward(ctx: Any, module: Any, *tensors: Any) -> Tensor:
        indices, offsets, scales, *_ = tensors
        ctx.module, ctx.tables = module, module._tables()
        result, is_bad = pool(ctx.tables, *module._request(indices, offsets, scales))
        if is_bad:
            check_request(module, indices.cpu(), offsets.cpu())
            raise refusal("indices or offsets changed during the lookup")
        # Another lookup's backward pass may change the rows before this one's needs them.
        rows = _rows(module, indices, offsets) if ctx.needs_input_grad[3] else None
        ctx.save_for_backward(indices, offsets, scales, rows)
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        module, (indices, offsets, scales, rows) = ctx.module, ctx.saved_tensors
        for_scales, for_tables = None, [torch.zeros_like(module.updates)]
        if rows is not None:
            found = reference.lookups_of(ctx.tables, *module._request(indices, offsets, None))
            parts = _parts(module, grad, found, offsets)
            pairs = zip(parts, rows.split([part.numel() for part in parts]), strict=True)
            sums = [(part * own.view(part.shape)).sum(1) for part, own in pairs]
            for_scales = torch.cat(sums).to(scales.dtype)
        if module.optimizer is not None:
            if ctx.needs_input_grad[4]:
                module._update(ctx.tables, grad, indices, offsets, scales)
        else:
            for_tables = _sparse(module, grad, indices, offsets, scales)
        return None, None, None, for_scales, *for_tables


def by_feature(module: Any, values: Tensor, offsets: Tensor) -> Any:
    """Each feature's table, and its share of `values`, which has an entry for each index."""
    batch = (len(offsets) - 1) // len(module.feature_table_map)
    counts = offsets[::batch].diff().tolist() if batch else [0] * len(module.feature_table_map)
    return zip(module.feature_table_map, values.split(counts), strict=True)


def _rows(module: Any, indices: Tensor, offsets: Tensor) -> Tensor:
    owned = by_feature(module, indices, offsets)
    return torch.cat([module.weights[table][own].flatten() for table, own in owned])


def _parts(module: Any, grad: Tensor, found: reference.Lookups, offsets: Tensor) -> list[Tensor]:
    """For each feature, the gradient of each of its lookups."""
    flat, parts = grad.flatten(), []
    pairs = (by_feature(module, values, offsets) for values in (found.places, found.factors))
    for (table, places), (_, factors) in zip(*pairs, strict=True):
        columns = torch.arange(module.weights[table].shape[1], device=grad.device)
        parts.append(flat[places[:, None] + columns] * factors[:, None])
    return parts


def _sparse(module: Any, grad: Tensor, indices: Tensor, offsets: Tensor, scales: Any) -> list[Any]:
    found = reference.lookups_of(module._tables(), *module._request(indices, offsets, scales))
    grads: list[Any] = [None] * len(module.weights)
    owned = by_feature(module, indices.long(), offsets)
    for (table, own), part in zip(owned, _parts(module, grad, found, offsets), strict=True):
        weight = module.weights[table]
        part = part.to(weight.dtype)
        more = torch.sparse_coo_tensor(
            own[None].clone(), part, weight.shape, check_invariants=False
        )
        grads[table] = more if grads[table] is None else grads[table] + more
    return grads


def check_request(module: Any, indices: Tensor, offsets: Tensor) -> None:
    is_rising = (
        offsets[0] == 0 and offsets[-1] == len(indices) and (offsets[1:] >= offsets[:-1]).all()
    )
    require(
        is_rising,
        "offsets must run from 0 to ",
        len(indices),
        ", the number of indices, and never fall",
    )
    start = 0
    for feature, (table, own) in enumerate(by_feature(module, indices, offsets)):
        rows = len(module.weights[table])
        for at in ((own < 0) | (own >= rows)).nonzero()[:1, 0].tolist():
            raise refusal(
                f"index {int(own[at])} at position {start + at} is out of range for table {table} "
                f"(feature {feature}), which takes indices in [0, {rows})"
            )
        start += len(own)
