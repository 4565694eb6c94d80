"""A quantized weight, which is a tensor of the float values that its codes stand for."""

import contextlib
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from opdeck._utils.patching import Need, install_patches
from opdeck._utils.schemas import is_composite
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import (
    aliasing_restored,
    make_wrapper,
    swap_implementations,
    tree_map_only,
)
from opdeck.accelerator.selection import mark_step
from opdeck.ops.linear.layout import Codes, Layout
from opdeck.ops.linear.routing import by_experts
from opdeck.ops.quantizer import QuantizedTensor

from .algorithms.fitting import choose_layout, quantize_matrix
from .linked_copy import unlinked
from .packings.registry import PACKINGS, REORDERED, pack, packing_for
from .writes import gives_views, refusal, written_by

Parts = Sequence[Tensor]

_PICKLE_VERSION = 1
_PARTS = {
    "tiles": ("_packed",),
    "planes": ("_packed", "_grid"),
    "rows": ("_packed", "_grid"),
    "reordered": ("_packed", "_order"),
    "float": ("_packed",),
}
_READERS = {**PACKINGS, "reordered": REORDERED}
# What a write does. A VIEW is a copy of some of a weight, so a write to it would be lost. A WEIGHT
# takes whole new values. A COPY belongs to nobody else, so it may turn into plain floats.
VIEW, WEIGHT, COPY = "view", "weight", "copy"
HANDLERS: dict[str, Callable[..., Any]] = {}  # by operator; _weight_ops.py fills it


class QuantizedWeight(Tensor):
    """A frozen `[out_features, in_features]` matrix, or a stack of them, in its device's packing.

    torch's functions see its float values. `.to()`, `clone`, `cat` and slices keep the codes.
    """

    packing: str
    _packed: Tensor
    _grid: Tensor
    _order: Tensor
    _layout: Layout
    _role: str

    @staticmethod
    def __new__(
        cls, parts: Parts, packing: str, layout: Layout, dtype: torch.dtype, role: str = WEIGHT
    ) -> "QuantizedWeight":
        install_patches(Need.QUANTIZED_WEIGHT)
        first = parts[0]
        if packing == "float":
            shape, strides = tuple(first.shape), first.stride()
        else:
            shape, strides = (*first.shape[: -2 if packing == "rows" else -3], *layout[:2]), None
        self = make_wrapper(cls, shape, strides, dtype=dtype, device=first.device)
        vars(self).update(zip(_PARTS[packing], parts, strict=True))
        self.packing, self._layout, self._role = packing, layout, role
        if role == VIEW:  # some of transformers' models zero a padding row even after loading it
            vars(self)["_is_hf_initialized"] = True
        return self

    @classmethod
    def from_float(cls, values: Tensor, bits: int = 8, group_size: int | None = None) -> Any:
        """With no `group_size`, int8 has a scale for each row and int4 one for each 32 values."""
        return cls._fitted(values, bits, group_size)

    @classmethod
    def _fitted(cls, values: Tensor, bits: int, group_size: int | None, *options: Any) -> Any:
        _check_shape(values.shape, values.dtype)
        layout = choose_layout(*values.shape[-2:], bits, group_size)  # type: ignore[call-arg]
        packing = packing_for(values.device, layout)
        parts = each_matrix(
            lambda matrix: quantize_matrix(matrix, layout, packing, *options),
            [values],
            values,
        )
        mark_step(values.device)  # or the codes would be a promise that keeps the floats alive
        return cls(parts, packing, layout, values.dtype)

    @classmethod
    def from_quantized(cls, q: QuantizedTensor) -> "QuantizedWeight":
        """A matrix from `opdeck.ops.quantize`, with its codes unchanged."""
        _check_shape(q.shape, q.dtype, ranks=(2,))
        rows, width = q.shape
        layout = Layout(rows, width, q.bits, min(q.group_size or width, width))
        values = q.codes().to(torch.int8 if q.symmetric else torch.uint8)
        if q.symmetric and (values == -128).any():
            raise ValueError("symmetric 8-bit codes run from -127 to 127, and one is -128")
        return from_codes(Codes(values, q.scale, q.offset), layout, q.dtype)

    code_layout = property(attrgetter("_layout"))
    packed = property(attrgetter("_packed"))
    bits = property(lambda self: self._layout.bits)
    group_size = property(lambda self: self._layout.group_size)
    symmetric = property(
        lambda self: self.bits == 8 if self.packing != "rows" else self._grid.shape[-1] == 1
    )
    nbytes = property(lambda self: sum(part.nbytes for part in parts_of(self)))
    requires_grad = property(lambda self: False, lambda self, wanted: None)

    def requires_grad_(self, mode: bool = True) -> "QuantizedWeight":
        return self

    def element_size(self) -> Any:
        """A fraction, so that `numel() * element_size()` still counts a model's bytes."""
        return self.nbytes / max(self.numel(), 1)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Its values as a plain tensor."""
        return dequantized(self, dtype or self.dtype)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ self.T + bias` on the codes, with `x` rounded to int8 in blocks of 32."""
        return multiply(x, self, bias)

    def to_local(self) -> "QuantizedWeight":
        """The weight that holds the codes: this one, unless it stands for a sharded one."""
        return self

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.dequantize().numpy(force=force)
        values.flags.writeable = False
        return values

    # torch's own would use memory that this tensor does not have.
    def apply_(self, callable: Any) -> Tensor:
        _writable(self).apply_(callable)
        return self

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise BufferError("a quantized weight has no floats to share: export its dequantize()")

    def share_memory_(self) -> "QuantizedWeight":
        for part in parts_of(self):
            part.share_memory_()
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        scheme = f"bits={self.bits}, group_size={self.group_size}, packing={self.packing!r}"
        return f"QuantizedWeight({list(self.shape)}, {scheme}, {self.dtype}, {self.device})"

    def _set_data(self, values: Any) -> None:
        if values.shape != self.shape or self._role == VIEW:
            raise refusal(f"given data of shape {list(values.shape)}")
        if not isinstance(values, QuantizedWeight) or values.packing == "float":
            _check_shape(values.shape, values.dtype)
            if self._role == COPY:
                floats = [torch.empty_like(values).copy_(values.detach())]
                return self._become(
                    QuantizedWeight(floats, "float", self._layout, values.dtype, COPY)
                )
            values = self.to(values.device, values.dtype, copy=True).detach().copy_(values.detach())
        self._become(like(values, parts_of(values), self._role))

    data = property(Tensor.detach, _set_data)

    def _become(self, other: "QuantizedWeight") -> None:
        """Keeps the identity, and so every tie. `swap_tensors` would refuse a compiled weight."""
        swap_implementations(self, other)
        for name in _PARTS[self.packing]:
            vars(self).pop(name)
        vars(self).update(vars(other))

    def __setitem__(self, key: Any, value: Any) -> None:
        _writable(self)[key] = value

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        about = (self.packing, tuple(self._layout), self.dtype, self._role)
        return list(_PARTS[self.packing]), about

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], about: Any, *_: Any) -> "QuantizedWeight":
        packing, layout, *rest = about
        return QuantizedWeight([parts[n] for n in _PARTS[packing]], packing, Layout(*layout), *rest)

    def __reduce_ex__(self, protocol: Any) -> Any:
        about, is_parameter = self.__tensor_flatten__()[1], isinstance(self, torch.nn.Parameter)
        return _unpickled, (_PICKLE_VERSION, parts_of(self), about, is_parameter)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release bcdf629 pickled a view of tiles."""
        vars(self).update(_packed=state["_packed"].detach(), _layout=state["_layout"])
        self.packing, self._role = "tiles", WEIGHT

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if is_composite(func):  # whole only in inference mode
            return func.decompose(*args, **kwargs)
        first: Any = next(iter(tensors_in(args)), None)
        is_view = gives_views(func) and type(first) is cls
        # A view must be as much an inference tensor as its base.
        mode = torch.inference_mode(first.is_inference()) if is_view else contextlib.nullcontext()
        with mode, aliasing_restored():
            handler = HANDLERS.get(func.name()) if isinstance(first, cls) else None
            if handler and (result := handler(func, *args, **kwargs)) is not None:
                return result
            written = written_by(func, args, kwargs)
            for tensor in written:
                _writable(tensor)
            values = tree_map_only(cls, lambda w: dequantized(w, w.dtype), (args, kwargs))
            result = func(*values[0], **values[1])
            if is_view and not (first.packing == "float" and first._role == COPY):
                return tree_map_only(
                    Tensor, lambda t: cls([t], "float", first._layout, t.dtype, VIEW), result
                )
        return first if written and written[0] is first and isinstance(result, Tensor) else result


class WrappedWeight(QuantizedWeight):
    """The base of a subclass that stands for more than the codes it holds, as a shard does."""

    local: QuantizedWeight

    # The kernels read these, so fused code multiplies by `local` at no further cost.
    packing = property(attrgetter("local.packing"))
    _packed = property(attrgetter("local._packed"))
    _grid = property(attrgetter("local._grid"))
    _order = property(attrgetter("local._order"))
    _layout = property(attrgetter("local._layout"))
    _role = property(attrgetter("local._role"))


def parts_of(weight: QuantizedWeight) -> tuple[Tensor, ...]:
    if weight.packing in ("tiles", "float"):
        return (weight._packed,)
    return weight._packed, getattr(weight, _PARTS[weight.packing][1])


def from_codes(
    codes: Codes, layout: Layout, dtype: torch.dtype, order: Tensor | None = None
) -> QuantizedWeight:
    """`order` gives the matrix's column for each column of the codes."""
    if order is None:
        return QuantizedWeight(*pack(codes, layout, codes.values.device), layout, dtype)
    return QuantizedWeight([*REORDERED.pack(codes, layout), order], "reordered", layout, dtype)


def codes_of(weight: QuantizedWeight) -> tuple[Codes, Tensor | None]:
    """A matrix's codes, and their order as `from_codes` takes it."""
    codes = _READERS[weight.packing].unpack(*parts_of(weight), weight._layout)
    return codes, vars(weight).get("_order")


def as_weight(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """A result of torch's operators, fit to be a parameter. It shares the codes."""
    if weight.packing == "float":
        return weight.dequantize(dtype)
    return QuantizedWeight(parts_of(weight), weight.packing, weight._layout, dtype)


def multiply(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    if weight.packing == "float":
        return torch.nn.functional.linear(x, weight, bias)
    return _READERS[weight.packing].linear(x, *parts_of(weight), bias, *weight._layout)


def multiply_together(x: Tensor, weights: Sequence[QuantizedWeight], biases: Any) -> Tensor | None:
    """Their products side by side from one call, or None if each needs its own."""
    first = weights[0]
    packing, format = first.packing, first._layout[1:]
    if packing not in PACKINGS or not (linears := PACKINGS[packing].linears):
        return None
    for weight in weights:
        if weight.packing != packing or weight._layout[1:] != format:
            return None
    parts = map(list, zip(*map(parts_of, weights), strict=True))
    return linears(x, *parts, biases, [weight._layout[0] for weight in weights], *format)


def multiply_by_experts(x: Tensor, stack: Tensor, choices: Tensor) -> Tensor:
    """`[tokens, choices, out_features]`. The stack is in float while an adapter is added to it."""
    if not isinstance(stack, QuantizedWeight) or stack.packing == "float":
        product: Any = lambda rows, pick: torch.nn.functional.linear(rows, pick(stack))  # noqa: E731
    elif (reader := _READERS[stack.packing]).experts:
        return reader.experts(x, *parts_of(stack), choices, *stack._layout)
    else:

        def product(rows: Tensor, pick: Any) -> Tensor:
            return reader.linear(rows, *map(pick, parts_of(stack)), None, *stack._layout)

    return by_experts(x, choices, stack.shape[0], stack.shape[1], product)


def look_up(weight: QuantizedWeight, indices: Tensor) -> Tensor:
    return _READERS[weight.packing].rows(*parts_of(weight), indices, weight.dtype, *weight._layout)


def dequantized(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    if weight.packing == "float":
        return weight._packed.to(dtype)
    rows, layout = _READERS[weight.packing].rows, weight._layout
    every = torch.arange(layout.out_features, device=weight.device)
    return each_matrix(lambda *m: [rows(*m, every, dtype, *layout)], parts_of(weight), weight)[0]


def from_tiles(packed: Tensor, layout: Layout, dtype: torch.dtype) -> QuantizedWeight:
    return repacked(QuantizedWeight([unlinked(packed)], "tiles", layout, dtype), packed.device)


def each_matrix(function: Callable[..., Parts], parts: Parts, whole: Tensor) -> Parts:
    if whole.dim() == 2:
        return function(*parts)
    results = [function(*matrix) for matrix in zip(*parts, strict=True)]
    return [torch.stack(each) for each in zip(*results, strict=True)]


def _check_shape(shape: Sequence[int], dtype: torch.dtype, ranks: Any = (2, 3)) -> None:
    if len(shape) not in ranks or 0 in shape or not dtype.is_floating_point:
        raise ValueError(f"a weight must be a float matrix with values, not {dtype} {list(shape)}")


def like(weight: Any, parts: Parts, role: str) -> QuantizedWeight:
    return QuantizedWeight(parts, weight.packing, weight._layout, weight.dtype, role)


def _writable(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, QuantizedWeight):
        return tensor
    if tensor._role != COPY:
        raise refusal()
    tensor._packed, tensor.packing = tensor.dequantize(), "float"
    return tensor._packed


def _unpickled(version: int, parts: Parts, about: Any, is_parameter: bool) -> Tensor:
    if version != _PICKLE_VERSION:
        raise ValueError(f"a QuantizedWeight has version {version}, and this opdeck reads 1")
    weight = QuantizedWeight(parts, about[0], Layout(*about[1]), *about[2:])
    weight = repacked(weight, weight.device)  # map_location may have moved it
    return torch.nn.Parameter(weight) if is_parameter else weight


torch.serialization.add_safe_globals([_unpickled, (_unpickled, "opdeck.nn._weight._unpickled")])
WeightView = QuantizedWeight  # its name in the pickles of release bcdf629


def repacked(weight: QuantizedWeight, device: torch.device, wanted: str = "") -> QuantizedWeight:
    """On `device`, in the `wanted` packing or its own. It shares the parts that need no change."""
    packing, layout = weight.packing, weight._layout
    has_codes = packing in PACKINGS and "meta" not in (device.type, weight.device.type)
    if not has_codes or packing == (wanted := wanted or packing_for(device, layout)):
        return like(weight, [part.to(device) for part in parts_of(weight)], weight._role)

    chosen = packing

    def repack(*parts: Tensor) -> Parts:
        nonlocal chosen
        codes = PACKINGS[packing].unpack(*parts, layout)
        packed, chosen = pack(codes, layout, device, wanted)
        return packed

    parts = each_matrix(repack, parts_of(weight), weight)
    return QuantizedWeight(parts, chosen, layout, weight.dtype, weight._role)
