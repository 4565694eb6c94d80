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
    DEFAULT_POOLING,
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
    """Many embedding tables, quantized or not, that are looked up in one call. For inference.

    It replaces FBGEMM's `IntNBitTableBatchedEmbeddingBagsCodegen`. The constructor fills the tables
    with zeros; the `from_*` methods and `load` give them values. `.to(device)` moves the tables. A
    cast such as `.half()` only sets `output_dtype`.

    The state dict has only integer tensors: a format version, the tables' shapes, the features, the
    settings, the rows, the remappings and two CRC-32 checksums. Making or loading one reads every
    row. `load_state_dict` refuses a state that is damaged or incomplete, has unknown entries, or is
    for other tables, features or pooling, even with `strict=False`. The module is then unchanged.

    Args:
        tables: Each table's `(rows, width, bits)`, as in `opdeck.ops.EmbeddingTable`.
        pooling: "sum", "mean", or "none" (also None). A mean divides the weighted sum by the bag's
            length, which includes pruned and skipped indices. Without pooling, all tables need the
            same width.
        feature_table_map: The table that each feature looks up. Features may share a table. By
            default, there is one feature for each table.
        index_remapping: For each table, None or an integer tensor that maps an index to a row. The
            value -1 marks a pruned row, which adds nothing. A table with a remapping may have at
            most `2**31` rows.
        output_dtype: float32, float16 or bfloat16. Sums are always accumulated in float32.
        on_bad_index: With "raise", a bad index or offset raises `ArgumentError`, which waits for
            the device. With "skip", a bad index adds nothing, a bag with bad offsets gives zeros,
            and `bad_indices` and `bad_bags` count them on the device. Without pooling, one bad bag
            makes the whole result zeros, since no index's table is then certain. If bad offsets
            make good bags overlap, a device with no kernel also skips and counts the bags that
            exceed the number of indices.
        device: The device for the tables.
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
        """Look up `B` bags for each of `F` features. All tensors are on the module's device.

        The inputs are never changed. On the CPU, a bag's rows are added in the order of its
        indices, so the result does not depend on the number of threads.

        Args:
            indices: The indices of all bags, as a 1-D tensor of int32 or int64.
            offsets: `F * B + 1` integers that run from 0 to `len(indices)`. Bag `b` of feature `f`
                is `indices[offsets[f * B + b] : offsets[f * B + b + 1]]`.
            per_sample_weights: A float factor for each index. It needs sum or mean pooling, and
                must not need a gradient.

        Returns:
            `[B, sum of the features' widths]`, in which an empty bag gives zeros. Without pooling,
            it is `[len(indices), width]`.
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
        pooling: str | None = DEFAULT_POOLING,
        feature_table_map: Iterable[int] | None = None,
        output_dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> _Self:
        """Quantize float tables, a few rows at a time.

        Args:
            tables: Tensors `[rows, width]`, which may be memory-mapped, or `nn.EmbeddingBag` or
                `nn.Embedding` modules. `max_norm` is not supported, and a bag's `padding_idx` only
                if the bag sums and that row is zero.
            bits: 2, 4, 8, 16 or 32, as one value or one for each table.
            pooling: As for the constructor. By default, bags keep their `mode`, which must be the
                same for all and cannot be "max".
            feature_table_map: As for the constructor.
            output_dtype: As for the constructor.
            **options: The constructor's other options; `device` defaults to that of the first
                table. With `path`, the rows are written straight to that file in the format of
                `save`, and the module maps it, so the tables need not fit in memory.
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
        """Copy rows that are already in FBGEMM's format.

        Args:
            tables: For each table, its uint8 rows, or a pair `(values, scale_bias)` as FBGEMM's
                `split_embedding_weights()` returns it.
            bits: One value, or one for each table.
            widths: One value, or one for each table. It is needed only if the rows are padded to 16
                bytes or their last byte is not full.
            **options: As for `from_float`.
        """
        sources = quantized_sources(listed(tables), bits, widths)
        return cls._from_sources(sources, **options)

    @classmethod
    def from_fbgemm(
        cls: type[_Self], module: "IntNBitTableBatchedEmbeddingBagsCodegen", **options: Any
    ) -> _Self:
        """Copy an `IntNBitTableBatchedEmbeddingBagsCodegen`, with its settings and remappings.

        FBGEMM applies its n-th remapping to the n-th feature, while here a remapping belongs to a
        table. The results are the same, but two different remappings for one table are refused. So
        are fp8 rows, quantized outputs, fp32 scales and `reverse_qparam`.

        Args:
            module: FBGEMM's module, with its weights initialized.
            **options: As for `from_float`. They override the module's own settings.
        """
        return cls.from_quantized(**fbgemm.serving_arguments(module) | options)

    def save(self, path: FilePath) -> None:
        """Write the state dict as a safetensors file. An existing file is replaced atomically.

        Windows cannot replace a file that a module maps. There, this raises `PermissionError` and
        changes nothing, so give each version of the tables its own file name.
        """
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
        """Load a file that `save` wrote, on the CPU.

        Args:
            path: The file.
            mmap: Map the file, so that rows are read when they are first used and processes share
                its pages. Writes to the module stay in the process, and `deepcopy` and `pickle`
                make a copy in memory. Replace a mapped file only with `save` or a rename:
                overwriting it in place changes or crashes its readers.
            verify: Compare the rows with their checksum, which reads them all. The default is
                `not mmap`. The file's size and description are always checked.
            on_bad_index: As for the constructor.

        Raises:
            ValueError: The file is damaged, or is not one of embedding tables.
            OSError: The system refuses the mapping. Windows counts a mapped file against its paging
                file, once for each process.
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
        cls: type[_Self],
        sources: list[Source],
        path: FilePath | None = None,
        device: torch.device | str | None = None,
        **options: Any,
    ) -> _Self:
        shapes = [source.shape for source in sources]
        if path is None:
            if device is None and sources:
                device = sources[0].device
            return cls(shapes, **options, device=device)._filled(sources)
        if device is not None and torch.device(device).type != "cpu":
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
