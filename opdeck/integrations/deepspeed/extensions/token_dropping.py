"""DeepSpeed's `random_ltd` extension: torch's own sort, gather and scatter, on any device."""

import torch
from torch import Tensor

__all__ = ["mask_gather_bert", "mask_gather_gpt", "token_gather", "token_scatter_", "token_sort_"]


def token_sort_(indices: Tensor, original_tokens: int) -> Tensor:
    return indices.copy_(indices.sort(-1).values)


def token_gather(activations: Tensor, indices: Tensor, batch_first: bool) -> Tensor:
    return activations.gather(int(batch_first), _expanded(indices, activations, batch_first))


def token_scatter_(whole: Tensor, part: Tensor, indices: Tensor, batch_first: bool) -> Tensor:
    return whole.scatter_(int(batch_first), _expanded(indices, whole, batch_first), part)


def mask_gather_bert(mask: Tensor, indices: Tensor) -> Tensor:
    """From a `[batch, 1, tokens, tokens]` mask, a `[layers, batch, 1, kept, kept]` one."""
    sequences, kept = torch.arange(len(mask), device=mask.device), indices.long()
    square = mask[:, 0].expand(-1, mask.shape[-1], -1)
    return square[sequences[:, None, None], kept[..., None], kept[..., None, :]].unsqueeze(2)


def mask_gather_gpt(mask: Tensor, kept: int) -> Tensor:
    return mask[:, :, :kept, :kept].clone()


def _expanded(indices: Tensor, activations: Tensor, batch_first: bool) -> Tensor:
    batch = activations.shape[0 if batch_first else 1]
    if indices.numel() != batch * indices.shape[-1]:
        raise ValueError(f"indices of shape {list(indices.shape)} are not for {batch} sequences")
    rows = indices.long().reshape(batch, -1)
    return (rows if batch_first else rows.T)[..., None].expand(-1, -1, activations.shape[2])
