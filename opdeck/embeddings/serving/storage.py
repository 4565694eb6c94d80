"""The part of TableBatchedEmbedding that holds tables: buffers, devices and the state dict."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from opdeck._utils.pickles import Versioned
from opdeck._utils.tensors import FLOAT_TYPES, on_huge_pages
from opdeck.embeddings.files import state_dict
from opdeck.embeddings.plan import POOLINGS, Plan, check_output_dtype
from opdeck.ops.embedding.functions import dequantize_embedding_rows, fill_random_embedding_rows
from opdeck.ops.embedding.layout import (
    BAD_BAGS,
    BAD_INDICES,
    NO_REMAPPING,
    EmbeddingTable,
    table_rows,
    table_starts,
)

_Lookup = TypeVar("_Lookup", bound="LookupModule")
_Tables = TypeVar("_Tables", bound="Tables")


class LookupModule(Versioned, nn.Module):
    """The settings and counters that the whole and the sharded inference module share."""

    _status: Tensor

    def __init__(
        self, plan: Plan, output_dtype: torch.dtype, on_bad_index: str, device: torch.device
    ) -> None:
        super().__init__()
        self._plan = plan
        self.output_dtype = check_output_dtype(output_dtype)
        self.on_bad_index = on_bad_index
        self.register_buffer("_status", _new_status(device), persistent=False)

    @property
    def tables(self) -> tuple[EmbeddingTable, ...]:
        """Each table's `(rows, width, bits)`."""
        return self._plan.tables

    @property
    def feature_table_map(self) -> tuple[int, ...]:
        """The number of the table that each feature looks up."""
        return self._plan.feature_table_map

    @property
    def pooling(self) -> str:
        """One of "sum", "mean" and "none"."""
        return self._plan.pooling

    @property
    def on_bad_index(self) -> str:
        """Either "raise" or "skip". It may be set at any time."""
        return "skip" if self._skips else "raise"

    @on_bad_index.setter
    def on_bad_index(self, action: str) -> None:
        if action not in ("raise", "skip"):
            raise ValueError(f"on_bad_index must be 'raise' or 'skip', not {action!r}")
        self._skips = action == "skip"

    @property
    def bad_indices(self) -> int:
        """The number of bad indices that were skipped. Reading it waits for the device."""
        return int(self._status[BAD_INDICES])

    @property
    def bad_bags(self) -> int:
        """The number of bags that gave zeros because their offsets were bad."""
        return int(self._status[BAD_BAGS])

    def reset_counts(self) -> None:
        """Set `bad_indices` and `bad_bags` to zero."""
        self._status.zero_()

    def extra_repr(self) -> str:
        return (
            f"tables={len(self.tables)}, features={len(self.feature_table_map)}, "
            f"bits={sorted({table.bits for table in self.tables})}, pooling={self.pooling!r}, "
            f"output_dtype={self.output_dtype}, on_bad_index={self.on_bad_index!r}"
        )

    def _apply(self: _Lookup, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Lookup:
        """A cast changes the output's dtype, as it does for torch's embeddings, and no table."""
        probe = fn(self._status.new_empty(0, dtype=self.output_dtype))
        casts_integers = fn(self._status.new_empty(0)).dtype != torch.int64  # Module.type does
        status = self._status
        super()._apply((lambda t: t.to(probe.device)) if casts_integers else fn, recurse)
        if probe.is_floating_point():
            self.output_dtype = probe.dtype if probe.dtype in FLOAT_TYPES else torch.float32
        self._status = status
        self._move_derived(probe.device)
        return self

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_plan": dataclasses.asdict(self._plan)}

    def __setstate__(self, state: dict[str, object]) -> None:
        if isinstance(fields := state["_plan"], dict):  # a subclass's `__getstate__` may skip ours
            state = {**state, "_plan": Plan(**fields)}
        super().__setstate__(state)

    def _move_derived(self, device: torch.device) -> None:
        """Move what is not in the state dict to `device`, with its values even after `to_empty`."""
        self._status = _new_status(device) if self._status.is_meta else self._status.to(device)


def _new_status(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(2, dtype=torch.int64, device=device)


class Tables(LookupModule):
    """All tables in one buffer of bytes."""

    weights: Tensor
    """The uint8 buffer that holds the rows of all tables."""
    remapping: Tensor
    _layout: Tensor  # a row for each feature, as the operator takes it

    _DERIVED = ("_starts", "_sizes", "_is_pruned")

    def __init__(
        self,
        plan: Plan,
        weights: Tensor,
        remapping: Tensor,
        output_dtype: torch.dtype,
        on_bad_index: str,
    ) -> None:
        super().__init__(plan, output_dtype, on_bad_index, weights.device)
        self.register_buffer("weights", weights)
        self.register_buffer("remapping", remapping.to(weights.device))
        self._derive()

    def _derive(self) -> None:
        plan = self._plan
        self.register_buffer("_layout", None, persistent=False)
        self._move_derived(self.weights.device)
        self._starts = table_starts(plan.tables)
        self._sizes = (POOLINGS.index(plan.pooling), plan.output_width, max(plan.widths))
        self._is_pruned = any(size != NO_REMAPPING for size in plan.remap_sizes)

    def quantized_rows(self, table: int) -> Tensor:
        """A writable uint8 view of a table, `[rows, row_bytes]`, in FBGEMM's format."""
        return table_rows(self.weights, self._starts[self._number(table)], self.tables[table])

    def index_remapping(self, table: int) -> Tensor | None:
        """A writable view of the table's map from index to row, or None if it has none."""
        if self._plan.remap_sizes[self._number(table)] == NO_REMAPPING:
            return None
        return self.remapping.split(self._plan.remap_lengths)[table]

    def dequantize(self, table: int) -> Tensor:
        """The stored rows of the table with this number, as fp32 `[rows, width]`."""
        return dequantize_embedding_rows(self.quantized_rows(table), *self.tables[table][1:])

    def fill_random(self: _Tables, seed: int = 0) -> _Tables:
        """Fill every table as `opdeck.ops.fill_random_embedding_rows` does, and return `self`."""
        generator = torch.Generator("cpu").manual_seed(seed)
        for number, (_, width, bits) in enumerate(self.tables):
            fill_random_embedding_rows(self.quantized_rows(number), width, bits, generator)
        return self

    def _number(self, table: int) -> int:
        if not -len(self.tables) <= table < len(self.tables):
            raise IndexError(f"there is no table {table} among {len(self.tables)}")
        return table % len(self.tables)

    def _move_derived(self, device: torch.device) -> None:
        super()._move_derived(device)
        self._layout = self._status.new_tensor(self._plan.features())

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_buffers": {**self._buffers, "_layout": None}}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        on_huge_pages(self.weights, is_empty=False)

    def _packed(self) -> dict[str, Tensor]:
        return state_dict.pack(self._plan, self.output_dtype, self.remapping, self.weights)

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        for name, tensor in self._packed().items():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()

    def _load_from_state_dict(
        self,
        entries: dict[str, Tensor],
        prefix: str,
        local_metadata: Mapping[str, object],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """All or nothing: a part of the state is of no use without the rest."""
        reports = (missing_keys, unexpected_keys, error_msgs)
        for hook in self._load_state_dict_pre_hooks.values():
            hook(entries, prefix, local_metadata, strict, *reports)
        state = {k.removeprefix(prefix): v for k, v in entries.items() if k.startswith(prefix)}
        missing_keys += [prefix + name for name in state_dict.ENTRIES if name not in state]
        unexpected_keys += [prefix + name for name in state if name not in state_dict.ENTRIES]
        if not state.keys() & state_dict.ENTRIES.keys():
            return
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            state_dict.require_same(state_dict.unpack(state)[0], self._plan)
            if self.weights.is_meta and not assign:
                raise ValueError("the module is on the meta device: pass assign=True")
        except ValueError as error:
            error_msgs.append(f"cannot load the embedding state at {prefix!r}: {error}")
            return
        if assign:
            self.weights = state["weights"].contiguous()
            self.remapping = state["remapping"].to(self.weights.device).contiguous()
            self._move_derived(self.weights.device)
        else:
            for name in ("weights", "remapping"):
                with torch.inference_mode((own := getattr(self, name)).is_inference()):
                    own.copy_(state[name])
