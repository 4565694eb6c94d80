"""Follows the dimensions that have unused slots, as a preallocated KV cache does, through a step.

A model's own tensors end at the last token, but a graph's are padded to a fixed size. An operator
gives the same result on both only if it treats each slot on its own, or is an attention whose mask
hides the unused ones.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.devices import has_strided_memory, is_functionalized
from opdeck._utils.schemas import is_view
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import Args, OpOverload, as_dispatched

# Like the pointwise operators, these treat each slot on its own, if the dimension keeps its size.
_BY_SLOT = {
    *("clone", "_to_copy", "copy", "fill", "cat", "stack", "repeat", "masked_fill", "embedding"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
}
_UNRELATED = {"new_empty", "new_zeros", "new_ones", "new_full"}  # they take only a dtype and device
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_SOFTMAXES = {"_softmax", "_safe_softmax"}


class PaddedDim(NamedTuple):
    """A dimension of `size` slots, of which only the first few hold tokens."""

    size: int
    filled: Callable[[], int]  # its size in the model's own next step
    starts_at_zero: bool = True  # false for a sliding window, whose tokens start at a later slot
    before: Callable[[], int] | None = None  # its size until the step writes to it, if it does


_Dims = dict[int, PaddedDim]


class PaddedDims:
    """The padded dimensions of each tensor in a step.

    They start as `padded_tensors`, which are `(tensor, dim, padding)`. `mask` is the attention
    mask, which is true in its unused slots.

    On a functionalized (lazy) device, operators get the tensors inside the functional wrappers,
    with copies for views and writes. Those inner tensors are the ones that are followed.
    """

    def __init__(
        self, padded_tensors: Iterable[tuple[Tensor, int, PaddedDim]], mask: Tensor
    ) -> None:
        self._mask, self.is_functionalized = mask, is_functionalized(mask.device)
        self._id: Callable[[object], int] = _dispatched_id if self.is_functionalized else id
        self._dims: dict[int, _Dims] = {}  # by the tensor's id
        self._held: list[Tensor] = []
        self._slot_indices: set[int] = set()
        self._is_written: dict[int, bool] = {}  # for a cache's own tensors
        for tensor, dim, padded in padded_tensors:
            self.add(tensor, dim, padded)
            if padded.before is not None:
                self._is_written[self._id(tensor)] = False

    def is_written(self, tensor: Tensor) -> bool | None:
        """Whether the step has written to this cache tensor yet. None for any other tensor."""
        return self._is_written.get(self._id(tensor))

    def of(self, tensor: object) -> _Dims:
        return self._dims.get(self._id(tensor), {})

    def among(self, tensors: list[Tensor]) -> list[Tensor]:
        """Those of the tensors that have a padded dimension."""
        return [tensor for tensor in tensors if id(tensor) in self._dims]

    def add(self, tensor: Tensor, dim: int, padded: PaddedDim) -> None:
        self._dims.setdefault(self._id(tensor), {})[dim] = padded
        self._held.append(as_dispatched(tensor))

    def add_slot_indices(self, tensor: Tensor) -> None:
        """Notes an `arange` over a window's slots, which are no positions until they are offset.

        Only trusted code, which adds that offset, may use it.
        """
        self._slot_indices.add(self._id(tensor))

    def follow(
        self,
        operator: OpOverload,
        args: Args,
        padded_tensors: list[Tensor],
        result: object,
        trusted: bool,
    ) -> bool:
        """Notes the result's padded dimensions. False if unused slots may have changed the result.

        `trusted` code is written for padded tensors. Even so, torch sums a longer dimension in
        another order, which changes the last bits, and on the CPU those must stay the same.
        """
        name, outputs = operator.overloadpacket.__name__.removesuffix("_"), tensors_in(result)
        if name in _UNRELATED:
            return True
        is_write = operator._schema.is_mutable or name == "index_copy"
        if is_write and id(args[0]) in self._is_written:
            self._is_written.update(dict.fromkeys(map(id, (args[0], *outputs)), True))
        is_ours = operator.namespace == "opdeck"
        if "attention" in name or (is_ours and not self.of(tensors_in(args)[0])):
            has_mask = len(padded_tensors) > 2  # beside the keys and the values
            return has_mask and (is_ours or not padded_tensors[0].is_cpu)
        if name == "float_linear" and any(x.dim() - 1 in self.of(x) for x in args[:2]):
            return False  # it sums over the slots
        if name in _PRODUCTS:
            left, right = args[-2:]
            for operand, summed in ((left, left.dim() - 1), (right, right.dim() - 2)):
                for dim in self.of(operand).keys() - {summed}:
                    self.add(outputs[0], dim, self.of(operand)[dim])
            return not left.is_cpu
        are_kept = [
            self._propagate(operator, x, output) for x in padded_tensors for output in outputs
        ]
        if name in _SOFTMAXES:
            return not padded_tensors[0].is_cpu
        if trusted or is_ours:
            return True
        if not self._slot_indices.isdisjoint(map(id, padded_tensors)):
            return False
        if name == "all" and id(args[0]) == self._id(self._mask):
            return True
        is_lookup = name in ("index", "gather") and not self.of(args[0])
        is_by_slot = is_lookup or name in _BY_SLOT or torch.Tag.pointwise in operator.tags
        return (is_by_slot or _is_view(operator)) and bool(outputs) and all(are_kept)

    def _propagate(self, operator: OpOverload, source: Tensor, output: Tensor) -> bool:
        """Whether each padded dimension of the source is still a whole dimension of the output."""
        is_kept = True
        for dim, padded in list(self.of(source).items()):
            if _is_view(operator):
                found = _dims_in_view(source, dim, output, padded.size)
            else:
                likely = (dim + output.dim() - source.dim(), dim)  # as in broadcasting, or not
                alike = [at for at, size in enumerate(output.shape) if size == source.shape[dim]]
                found = [at for at in likely if at in alike][:1]
            is_kept &= bool(found) and output.shape[found[0]] == padded.size
            for at in found:
                self.add(output, at, padded)
        return is_kept


def _dispatched_id(value: object) -> int:
    return id(as_dispatched(value) if isinstance(value, Tensor) else value)


def _is_view(operator: OpOverload) -> bool:
    return is_view(operator) or torch.Tag.view_copy in operator.tags


def _dims_in_view(source: Tensor, dim: int, view: Tensor, slots: int) -> list[int]:
    """The view's dimension that runs over the slots. It may be merged with the batch."""
    found = [at for at, size in enumerate(view.shape) if size and size % slots == 0]
    if has_strided_memory(source.device):
        step, end = source.stride(dim), source.stride(dim) * source.shape[dim]
        spans = {at: (view.stride(at), view.stride(at) * view.shape[at]) for at in found}
        found = [
            at for at, (low, high) in spans.items() if low == step or (low < end and step < high)
        ]
    exact = [at for at in found if view.shape[at] == slots]
    return (exact or found)[-1:]
