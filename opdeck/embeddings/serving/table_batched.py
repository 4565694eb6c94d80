"""TableBatchedEmbedding: the ways to build it, and the lookup."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from opdeck._utils.files import atomic_write
from opdeck.embeddings.files import fbgemm, safetensors_file, state_dict
from opdeck.embeddings.files.memory import allocate
from opdeck.embeddings.files.safetensors_file import FilePath
from opdeck.embeddings.plan import Remappings, make_plan, naming_table
from opdeck.ops.embedding.operators import lookup, lookup_or_raise

from .sources import (
    SUM_UNLESS_MODULES_SAY,
    FloatTable,
    QuantizedTable,
    Source,
    float_sources,
    listed,
    pooling_for,
    quantized_sources,
    weights_in_pieces,
)
from .storage import Tables

if TYPE_CHECKING:
    from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
        IntNBitTableBatchedEmbeddingBagsCodegen,
    )

_Self = TypeVar("_Self", bound="TableBatchedEmbedding")


class TableBatchedEmbedding(Tables):
    """Many embedding tables, quantized or not, looked up in one call. For inference.

    `tables` has each table's `(rows, width, bits)`; they start as zeros. `pooling` is "sum",
    "mean" or "none". Feature `f` looks up table `feature_table_map[f]`. `index_remapping` has, for
    each table, None or a map from index to row in which -1 marks a pruned row. With
    `on_bad_index="skip"`, bad indices and offsets are counted instead of raised.
    """

    def __init__(
        self,
        tables: Iterable[Sequence[int]],
        *,
        pooling: str | None = "sum",
        feature_table_map: Iterable[int] | None = None,
        index_remapping: Remappings | None = None,
        output_dtype: torch.dtype = torch.float32,
        on_bad_index: str = "raise",
        device: torch.device | str | None = None,
    ) -> None:
        plan, remapping = make_plan(tables, pooling, feature_table_map, index_remapping)
        weights = allocate(plan.weight_bytes, device)
        super().__init__(plan, weights, remapping, output_dtype, on_bad_index)

    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Bag `b` of feature `f` is `indices[offsets[f * B + b] : offsets[f * B + b + 1]]`.

        Returns `[B, the sum of the features' widths]`, or `[len(indices), width]` without pooling.
        """
        if per_sample_weights is not None:
            if per_sample_weights.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(
                    "TableBatchedEmbedding has no backward, but per_sample_weights require a "
                    "gradient: detach them or use torch.no_grad()"
                )
            if per_sample_weights.dtype is torch.float64:  # which would take the reference
                per_sample_weights = per_sample_weights.float()
        buffers = self._buffers  # Module.__getattr__ would take a twentieth of a small call
        remapping = buffers["remapping"] if self._is_pruned else None
        tables = (buffers["weights"], buffers["_layout"], remapping)
        request = (indices, offsets, per_sample_weights)
        if not self._skips and torch.compiler.is_compiling():
            return lookup_or_raise(*tables, *request, *self._sizes, self.output_dtype)
        status = buffers["_status"] if self._skips else None
        return lookup(*tables, *request, status, *self._sizes, self.output_dtype)

    @classmethod
    def from_float(
        cls: type[_Self],
        tables: Iterable[FloatTable],
        bits: int | Sequence[int] = 8,
        *,
        pooling: str | None = SUM_UNLESS_MODULES_SAY,
        feature_table_map: Iterable[int] | None = None,
        output_dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> _Self:
        """Quantize float tensors `[rows, width]` or `nn.EmbeddingBag`s, a few rows at a time.

        `bits` is one value or one for each table. Unless `pooling` is given, modules keep their
        mode. `options` are the constructor's, and `path`: the tables are then written straight to
        that file, as by `save`, and the module maps it.
        """
        tables = listed(tables)
        return cls._from_sources(
            float_sources(tables, bits),
            pooling=pooling_for(tables, pooling),
            feature_table_map=feature_table_map,
            output_dtype=output_dtype,
            **options,
        )

    @classmethod
    def from_quantized(
        cls: type[_Self],
        tables: Iterable[QuantizedTable],
        bits: int | Sequence[int] = 8,
        widths: int | Sequence[int] | None = None,
        **options: Any,
    ) -> _Self:
        """Copy rows in FBGEMM's format: whole uint8 rows, or `(values, scale_bias)` pairs.

        `widths` is needed only for padded rows and for a last byte that is not full. `options` are
        as for `from_float`.
        """
        sources = quantized_sources(listed(tables), bits, widths)
        return cls._from_sources(sources, **options)

    @classmethod
    def from_fbgemm(
        cls: type[_Self], module: "IntNBitTableBatchedEmbeddingBagsCodegen", **options: Any
    ) -> _Self:
        """Copy an `IntNBitTableBatchedEmbeddingBagsCodegen`. `options` override its settings."""
        return cls.from_quantized(**fbgemm.serving_arguments(module) | options)

    def save(self, path: FilePath) -> None:
        """Write the state dict as a safetensors file. An existing one is replaced atomically."""
        if self.weights.is_meta:
            raise ValueError("a module on the meta device has no tables to save")
        with atomic_write(path) as partial, partial.open("r+b") as file:
            safetensors_file.write(file, self._packed())

    @classmethod
    def load(
        cls: type[_Self],
        path: FilePath,
        *,
        mmap: bool = False,
        verify: bool | None = None,
        on_bad_index: str = "raise",
    ) -> _Self:
        """The module in a file from `save`, on the CPU.

        With `mmap`, rows are read when they are first used, and processes share them. `verify`
        compares the tables with their checksum, which reads them all; it defaults to `not mmap`.
        """
        try:
            state = safetensors_file.read(path, mmap)
            plan, dtype = state_dict.unpack(state, not mmap if verify is None else verify)
        except ValueError as error:
            raise ValueError(f"cannot load {path}: {error}") from None
        module = cls.__new__(cls)  # the constructor would allocate the buffers
        Tables.__init__(module, plan, state["weights"], state["remapping"], dtype, on_bad_index)
        return module

    @classmethod
    def _from_sources(
        cls: type[_Self], sources: list[Source], path: FilePath | None = None, **options: Any
    ) -> _Self:
        shapes = [source.shape for source in sources]
        if path is None:
            options.setdefault("device", sources[0].device if sources else None)
            return cls(shapes, **options)._filled(sources)
        if torch.device(options.pop("device", "cpu")).type != "cpu":
            raise ValueError("tables that are mapped from a path are on the CPU")
        meta_copy = cls(shapes, **options, device="meta")
        _, remapping = make_plan(shapes, "sum", None, options.get("index_remapping"))
        state = state_dict.pack(
            meta_copy._plan, meta_copy.output_dtype, remapping, meta_copy.weights
        )
        with atomic_write(path) as partial, partial.open("r+b") as file:
            pieces = state_dict.adding_to_checksum(state, weights_in_pieces(sources))
            safetensors_file.write_last(file, state, pieces)
            safetensors_file.write(file, state, skip="weights")
        return cls.load(path, mmap=True, on_bad_index=meta_copy.on_bad_index)

    def _filled(self: _Self, sources: list[Source]) -> _Self:
        for number, source in enumerate(sources):
            with naming_table(number):
                source.write(self.quantized_rows(number), 0)
        return self
