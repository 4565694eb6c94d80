"""Follows the dimensions that have unused slots, as a preallocated cache does, through a step.

A model's own tensors end at the last token. A graph's have room for more, so an operator gives the
same only if it treats each place on its own, or is an attention that a mask keeps from the rest.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck._utils.devices import has_strided_memory, is_functionalized
from opdeck._utils.schemas import is_view
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import Args, OpOverload, as_dispatched

# Beside the pointwise operators, these leave the places apart wherever they keep their number.
_BY_SLOT = {
    *("clone", "_to_copy", "copy", "fill", "cat", "stack", "repeat", "masked_fill", "embedding"),
    *("empty_like", "zeros_like", "ones_like", "full_like"),
}
_UNRELATED = {"new_empty", "new_zeros", "new_ones", "new_full"}  # they take only a dtype and device
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_SOFTMAXES = {"_softmax", "_safe_softmax"}


class PaddedDim(NamedTuple):
    size: int
    filled: Callable[[], int]  # the size in the model's own step, for the step that is to come
    starts_at_zero: bool = True  # the model's own tensor has the same first place
    before: Callable[[], int] | None = None  # its size until the step writes to it, if it does


_Dims = dict[int, PaddedDim]


class PaddedDims:
    """`mask` is true in its unused slots.

    On a functionalized device the operators get other tensors than the model's code holds, with
    copies for views and for writes. Those tensors are the ones that are followed.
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
        """None unless it is one of those that the cache keeps, and each step writes to."""
        return self._is_written.get(self._id(tensor))

    def of(self, tensor: object) -> _Dims:
        return self._dims.get(self._id(tensor), {})

    def among(self, tensors: list[Tensor]) -> list[Tensor]:
        """Those that have a room."""
        return [tensor for tensor in tensors if id(tensor) in self._dims]

    def add(self, tensor: Tensor, dim: int, padded: PaddedDim) -> None:
        self._dims.setdefault(self._id(tensor), {})[dim] = padded
        self._held.append(as_dispatched(tensor))

    def add_slot_indices(self, tensor: Tensor) -> None:
        """It counts places from one that is not the model's first, until trusted code adds that."""
        self._slot_indices.add(self._id(tensor))

    def follow(
        self,
        operator: OpOverload,
        args: Args,
        padded_tensors: list[Tensor],
        result: object,
        trusted: bool,
    ) -> bool:
        """Notes the result's rooms. False if the unused slots may have changed it.

        `trusted` code is written for such tensors. Even so, torch sums more places in another
        order, which changes the last bits that the CPU must keep.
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
            return False  # it sums over the places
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
        """Whether each of the source's rooms is a dimension of the output, and that alone."""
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
    """Those that walk the places. One may walk the batch too, as a linear layer's rows do."""
    found = [at for at, size in enumerate(view.shape) if size and size % slots == 0]
    if has_strided_memory(source.device):
        step, end = source.stride(dim), source.stride(dim) * source.shape[dim]
        spans = {at: (view.stride(at), view.stride(at) * view.shape[at]) for at in found}
        found = [
            at for at, (low, high) in spans.items() if low == step or (low < end and step < high)
        ]
    exact = [at for at in found if view.shape[at] == slots]
    return (exact or found)[-1:]
