"""What `inject_model` makes of an `nn.EmbeddingBag`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opdeck._utils.patching import Need, install_patches
from opdeck._utils.pickles import Versioned
from opdeck.ops.embedding import dequantize_embedding_rows, quantize_embedding_rows
from opdeck.quantization.linked_copy import LinkedCopy

from .table_batched import TableBatchedEmbedding


class QuantizedEmbeddingBag(Versioned, nn.EmbeddingBag):
    """An `nn.EmbeddingBag` that `inject_model` has quantized. Do not construct it directly.

    It is called as before, and has no backward pass. A state dict with a float `weight` still
    loads, and is quantized.

    `weight` is dequantized at each access. A write to it or to a view of it quantizes the changed
    rows into the table, and raises for a NaN or for a change so small that rounding would lose it.
    Assigning another tensor to `weight` raises `TypeError`.

    `inject_model` leaves a bag in float if it is named in `exclude`, is tied or subclassed, or has
    `mode="max"`, `max_norm` or `padding_idx`. It also leaves all bags of a model that has
    `save_pretrained`, whose files have no place for a table.
    """

    table: TableBatchedEmbedding
    """Holds the quantized rows, as its only table."""

    @classmethod
    def convert(cls, bag: nn.EmbeddingBag, bits: int) -> None:
        """Quantize `bag` in place, and change its class to this one."""
        table = TableBatchedEmbedding.from_float([bag], bits, output_dtype=bag.weight.dtype)
        del bag._parameters["weight"]
        bag.__class__, bag.table = cls, table
        install_patches(Need.QUANTIZED_WEIGHT)

    def _derive(self) -> None:
        install_patches(Need.QUANTIZED_WEIGHT)

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        if name == "weight":
            if torch.compiler.is_compiling():
                return self._read()
            values = LinkedCopy.of(self._read().contiguous(), self._read, self._write)
            return nn.Parameter(values, requires_grad=False)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        if name == "weight":
            raise TypeError("a quantized bag's weight cannot be replaced: copy_ values into it")
        super().__setattr__(name, value)

    def _read(self) -> Tensor:
        return self.table.dequantize(0).to(self.table.output_dtype)

    def _write(self, values: Tensor, must_keep_change: bool) -> None:
        """Quantizes only the rows that changed, since requantizing the others might move them."""
        _, width, bits = self.table.tables[0]
        own, before = self.table.quantized_rows(0), self._read()
        values = values.to(own.device)
        changed = (values != before.to(values.dtype)).any(1)
        rows = quantize_embedding_rows(values, bits)[changed]
        if must_keep_change:
            old = before[changed].float()
            wanted = values[changed].float() - old
            kept = dequantize_embedding_rows(rows, width, bits) - old
            if (kept * wanted).sum() < wanted.square().sum() / 2:
                raise RuntimeError(
                    f"a quantized bag would round this change away: it is too small for int{bits}"
                )
        own[changed] = rows

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Take the same arguments as `nn.EmbeddingBag.forward`."""
        weights = per_sample_weights
        if weights is not None and weights.shape != input.shape:
            raise ValueError("per_sample_weights must have the shape of the input")
        if input.is_nested and offsets is None:
            offsets = input.offsets()  # type: ignore[attr-defined]
            return self.table(
                input.values(), offsets, None if weights is None else weights.values()
            )
        if input.dim() == 2 and offsets is None:
            offsets = torch.arange(len(input) + 1, device=input.device) * input.shape[1]
        elif input.dim() != 1 or offsets is None:
            raise ValueError("the input must be 2-D without offsets, or 1-D with them")
        elif not self.include_last_offset:
            offsets = F.pad(offsets, (0, 1), value=len(input))
        return self.table(
            input.flatten(), offsets, weights if weights is None else weights.flatten()
        )

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """The state dict of a float bag is quantized on the way in."""
        if (weight := state.pop(f"{prefix}weight", None)) is not None:
            bits, dtype = self.table.tables[0].bits, self.table.output_dtype
            table = TableBatchedEmbedding.from_float(
                [weight], bits, pooling=self.mode, output_dtype=dtype
            )
            state.update(table.state_dict(prefix=f"{prefix}table."))
        super()._load_from_state_dict(state, prefix, *rest)
