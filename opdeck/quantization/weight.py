"""A quantized weight, which is a tensor of the float values that its codes stand for."""

import copy
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypedDict, TypeGuard, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opdeck._utils.extensions import ExtensionPoint
from opdeck._utils.patching import Need, install_patches
from opdeck._utils.tensors import FLOAT_TYPES
from opdeck._utils.torch_internals import (
    Args,
    Kwargs,
    OpOverload,
    make_wrapper,
    swap_implementations,
    without_subclass_functions,
)
from opdeck.accelerator.selection import mark_step
from opdeck.ops.linear.packings import compact
from opdeck.ops.linear.packings.layout import Codes, Layout
from opdeck.ops.linear.packings.schemes import TABLES, Levels, Scales, Scheme
from opdeck.ops.quantizer import QuantizedTensor

from .algorithms.compact_fitting import INT8_MULTIPLES
from .algorithms.fitting import choose_layout, quantize_matrices, wide_enough
from .linked_copy import unlinked
from .packed_tensor import PART_NAMES, PackedTensor, Role, has_codes, parts_of
from .packings.matrix import FLOAT, PackedMatrix, scheme_of
from .packings.registry import COMPACT, packing_for
from .products import look_up, multiply, multiply_per_token, multiply_precisely
from .weight_ops import run_operator, writable
from .writes import refusal

if TYPE_CHECKING:
    import numpy

PICKLE_VERSION = 3
_VERSION_UNLESS_COMPACT = 2  # which earlier releases open

_INPUT_TYPES = (*FLOAT_TYPES, torch.float64)

# A library that writes to views of loaded weights is told here that these are read-only.
_VIEW_OBSERVERS: ExtensionPoint[Callable[[Tensor], None]] = ExtensionPoint("weight_views")


_Weight = TypeVar("_Weight", bound="QuantizedWeight")


class _Pickled(TypedDict):
    version: int
    parts: tuple[Tensor, ...]
    packing: str
    layout: tuple[int, ...]
    dtype: torch.dtype
    role: str
    is_parameter: bool
    keeps_input_precision: bool
    rounds_per_token: bool


class QuantizedWeight(PackedTensor):
    """A frozen `[out_features, in_features]` matrix, or a stack of them, in its device's packing.

    `F.linear(x, w)`, `x @ w.T` and `F.embedding(ids, w)` run on the codes, and `.to()`, `clone`,
    `cat` and slices keep them. torch's other functions see its float values.

    Make one with `from_float` or `from_quantized`. In a stack, each tensor below has one more
    leading dimension.

    Attributes:
        packing: "tiles", "planes", "rows", "prepared", "reordered" or "prepared, reordered";
            a compact scheme's name, which may go on with ", reordered" or ", divided", and ends in
            " as tiles", " as planes" or " as prepared" on a device with no kernel for it; "float"
            where codes could not be kept. `ops/linear/packings/` describes them.
        code_layout: `(out_features, in_features, bits, group_size)`.
        packed: The codes.
            tiles, reordered: uint8 `[ceil(out / 16), groups, bytes]`, with the scales inside
                (`ops/linear/packings/layout.py`).
            compact: uint8 `[ceil(out / 16), bytes]`, likewise (`ops/linear/packings/compact.py`).
            planes: int16 `[ceil(out / 16), runs, 512]` (`ops/linear/packings/planes.py`).
            rows: uint8 `[out, ceil(in * bits / 8)]`.
            prepared: as the device's product takes them (`ops/linear/rows.py`).
            float: the values, in the tensor's own shape.
        grid: For rows and prepared, `[out, groups, 1 or 2]`: each group's scale, then any offset.
            For planes, the same values as `[ceil(out / 16), groups, 16, 1 or 2]`.
        numbers: For prepared, the grid as the device's product takes it, in this tensor's dtype.
        order: For reordered, `[in]`: the matrix's column for each column of the codes.
        divisor: For divided, fp32 `[in]`: what each column's values are divided by.
        scales, units: For a compact scheme in another packing (`ops/linear/widened.py`).
        role: What a write does.
        keeps_input_precision: Whether `F.linear` and `x @ w.T` compute as an output head does.
        rounds_per_token: Whether they, and `linear`, compute as an encoder's layer does.
    """

    __module__ = "opdeck.nn"  # its name in pickles

    keeps_input_precision = rounds_per_token = False
    _shape: torch.Size
    _dtype: torch.dtype
    _device: torch.device

    @staticmethod
    def __new__(cls, state: _Pickled) -> Tensor:  # type: ignore[misc]
        """Opens a pickle."""
        if (version := state["version"]) not in (_VERSION_UNLESS_COMPACT, PICKLE_VERSION):
            raise ValueError(
                f"a QuantizedWeight has version {version}, "
                f"and this opdeck reads up to {PICKLE_VERSION}"
            )
        matrix = PackedMatrix(state["parts"], state["packing"], Layout(*state["layout"]))
        matrix = matrix.to(matrix.device)  # map_location may have moved it to another packing's
        weight = from_matrix(matrix, state["dtype"], Role(state["role"]))
        weight.keeps_input_precision = state.get("keeps_input_precision", False)
        weight.rounds_per_token = state.get("rounds_per_token", False)
        return nn.Parameter(weight) if state["is_parameter"] else weight

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[object, ...]]:
        matrix = self.matrix.unprepared()
        state = _Pickled(
            version=PICKLE_VERSION if matrix.packing in COMPACT else _VERSION_UNLESS_COMPACT,
            parts=tuple(matrix.parts),
            packing=matrix.packing,
            layout=tuple(self.code_layout),
            dtype=self.dtype,
            role=self.role.value,
            is_parameter=isinstance(self, nn.Parameter),
            keeps_input_precision=self.keeps_input_precision,
            rounds_per_token=self.rounds_per_token,
        )
        return QuantizedWeight, (state,)

    @classmethod
    def from_float(
        cls, values: Tensor, bits: int = 8, group_size: int | None = None
    ) -> "QuantizedWeight":
        """With no `group_size`, int8 has a scale for each row and int4 one for each 32 values."""
        return fit(values, bits, group_size)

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

    @property
    def bits(self) -> int:
        return self.code_layout.bits

    @property
    def group_size(self) -> int:
        return self.code_layout.group_size

    @property
    def symmetric(self) -> bool:
        if scheme := scheme_of(self.packing):
            return not scheme.has_offset
        return self.grid.shape[-1] == 1 if self.packing == "rows" else self.bits == 8

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Its values as a plain tensor."""
        return self.matrix.dequantize(dtype or self.dtype)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ self.T + bias` on the codes. The CPU rounds `x` to int8."""
        return (multiply_per_token if self.rounds_per_token else multiply)(x, self, bias)

    def to_local(self) -> "QuantizedWeight":
        """The weight that holds the codes: this one, unless it stands for a sharded one."""
        return self

    def with_local(self, local: "QuantizedWeight") -> "QuantizedWeight":
        """A weight like this one, whose `to_local()` has those codes."""
        return local

    def derive(self, matrix: PackedMatrix, dtype: torch.dtype, role: Role) -> "QuantizedWeight":
        derived = from_matrix(matrix, dtype, role)
        derived.round_like(self)
        return derived

    def round_like(self, other: "QuantizedWeight") -> None:
        """Has its products round their input as those of `other` do."""
        self.keeps_input_precision = other.keeps_input_precision
        self.rounds_per_token = other.rounds_per_token

    # Models read these at every call, and torch's own would go through `__torch_function__`.

    shape = property(lambda self: self._shape)
    dtype = property(lambda self: self._dtype)
    device = property(lambda self: self._device)

    # The rest of a tensor's interface. torch's own would use memory that this one does not have.

    nbytes = property(lambda self: sum(part.nbytes for part in parts_of(self)))
    requires_grad = property(lambda self: False, lambda self, wanted: None)

    def requires_grad_(self, mode: bool = True) -> "QuantizedWeight":
        return self

    def element_size(self) -> float:  # type: ignore[override]
        """A fraction, so that `numel() * element_size()` still counts a model's bytes."""
        return self.nbytes / max(self.numel(), 1)

    def tolist(self) -> list:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> "numpy.ndarray":
        values = self.dequantize().numpy(force=force)
        values.flags.writeable = False
        return values

    def __dlpack__(self, *args: object, **kwargs: object) -> None:
        raise BufferError("a quantized weight has no floats to share: export its dequantize()")

    def share_memory_(self) -> "QuantizedWeight":
        for part in parts_of(self):
            part.share_memory_()
        return self

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        scheme = f"bits={self.bits}, group_size={self.group_size}, packing={self.packing!r}"
        return f"QuantizedWeight({list(self.shape)}, {scheme}, {self.dtype}, {self.device})"

    def apply_(self, callable: Callable[[float], float]) -> Tensor:
        writable(self).apply_(callable)
        return self

    def __setitem__(self, key: object, value: Tensor | complex) -> None:
        writable(self)[key] = value  # type: ignore[index, assignment]

    def _set_data(self, values: Tensor) -> None:
        if values.shape != self.shape or self.role is Role.VIEW:
            raise refusal(f"given data of shape {list(values.shape)}")
        if has_codes(values):
            matrix = values.matrix
        else:
            _check_shape(values.shape, values.dtype)
            if self.role is Role.COPY:
                floats = torch.empty_like(values).copy_(values.detach())
                matrix = PackedMatrix([floats], FLOAT, self.code_layout)
            else:
                moved = self.to(values.device, values.dtype, copy=True).detach()
                matrix = moved.copy_(values.detach()).matrix  # type: ignore[attr-defined]
        become(self, self.derive(matrix, values.dtype, self.role))

    data = property(Tensor.detach, _set_data)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[object, ...] | None]:
        about = (self.packing, tuple(self.code_layout), self.dtype, self.role.value)
        rounding = self.keeps_input_precision, self.rounds_per_token
        return list(PART_NAMES[self.packing]), (*about, *rounding)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor],
        about: tuple[str, tuple[int, ...], torch.dtype, str, bool, bool],
        *_: object,
    ) -> "QuantizedWeight":
        packing, layout, dtype, role, *rounding = about
        matrix = PackedMatrix([parts[n] for n in PART_NAMES[packing]], packing, Layout(*layout))
        weight = from_matrix(matrix, dtype, Role(role))
        weight.keeps_input_precision, weight.rounds_per_token = rounding
        return weight

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type[Tensor]],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        """Takes the products, which autocast and autograd would take apart before dispatch."""
        kwargs = kwargs or {}
        # If `F.embedding` is wrapped, torch names the wrapper, which must not run twice.
        handler = _embedding if func is F.embedding else _FUNCTIONS.get(func)
        if handler is not None and (result := handler(*args, **kwargs)) is not None:
            return result
        if len(types) > 1:  # another subclass decides as it would beside a plain tensor
            others = tuple(
                t for t in types if t is not Tensor and not issubclass(t, QuantizedWeight)
            )
            for other in others:
                if (
                    result := other.__torch_function__(func, others, args, kwargs)
                ) is not NotImplemented:
                    return result
        with without_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return run_operator(func, args, kwargs or {})


class WrappedWeight(QuantizedWeight):
    """The base of a subclass that stands for more than the codes it holds, as a shard does."""

    local: QuantizedWeight

    # The kernels read these, so fused code multiplies by `local` at no further cost.
    packing = property(attrgetter("local.packing"))
    code_layout = property(attrgetter("local.code_layout"))
    packed = property(attrgetter("local.packed"))
    grid = property(attrgetter("local.grid"))
    numbers = property(attrgetter("local.numbers"))
    order = property(attrgetter("local.order"))
    divisor = property(attrgetter("local.divisor"))
    scales = property(attrgetter("local.scales"))
    units = property(attrgetter("local.units"))
    role = property(attrgetter("local.role"))
    shape, dtype, device = Tensor.shape, Tensor.dtype, Tensor.device

    def to_local(self) -> QuantizedWeight:
        return self.local

    def with_local(self, local: QuantizedWeight) -> QuantizedWeight:
        wrapper = self.detach()
        wrapper.data = local
        return wrapper  # type: ignore[return-value]


class _Transposed(QuantizedWeight):
    """A float view that is computed only if something other than `x @ view` reads it."""

    source: QuantizedWeight
    packing, role = FLOAT, Role.VIEW
    code_layout = property(attrgetter("source.code_layout"))
    packed = property(lambda self: self.source.dequantize().mT)

    @staticmethod
    def __new__(cls, source: QuantizedWeight) -> "_Transposed":
        rows, columns = source.code_layout[:2]
        self = _blank(cls, (columns, rows), (1, columns), source.dtype, source.device)
        self.source = source
        _notify_view_observers(self)
        return self

    def detach(self) -> "_Transposed":
        return _Transposed(self.source)

    def __deepcopy__(self, memo: dict[int, object]) -> "_Transposed":
        return _Transposed(copy.deepcopy(self.source, memo))

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["source"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, QuantizedWeight], *_: object) -> QuantizedWeight:  # type: ignore[override]
        return _Transposed(parts["source"])


torch.serialization.add_safe_globals([QuantizedWeight])


# Making a weight, and taking it apart.


def _blank(
    kind: type[_Weight],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: torch.dtype,
    device: torch.device,
) -> _Weight:
    """It has no parts yet."""
    weight = make_wrapper(kind, shape, strides, dtype=dtype, device=device)
    weight._shape, weight._dtype, weight._device = torch.Size(shape), dtype, device
    return weight


def from_matrix(
    matrix: PackedMatrix, dtype: torch.dtype, role: Role = Role.WEIGHT
) -> QuantizedWeight:
    """It shares the matrix's parts, unless they have yet to be prepared for their device."""
    install_patches(Need.QUANTIZED_WEIGHT)
    matrix = matrix.prepared_for(dtype)
    strides = matrix.parts[0].stride() if matrix.packing == FLOAT else None
    weight = _blank(QuantizedWeight, matrix.shape, strides, dtype, matrix.device)
    for name, part in zip(PART_NAMES[matrix.packing], matrix.parts, strict=True):
        setattr(weight, name, part)
    weight.packing, weight.code_layout, weight.role = matrix.packing, matrix.layout, role
    if role is Role.VIEW:
        _notify_view_observers(weight)
    return weight


def fit(
    values: Tensor,
    bits: int,
    group_size: int | None,
    moments: Tensor | None = None,
    scheme: Scheme | None = None,
    multiples: range = INT8_MULTIPLES,
) -> QuantizedWeight:
    """`from_float`, with the options of `quantize_matrices`.

    A compact `scheme` gets fp32 scales if the values are beyond the range of its own.
    """
    _check_shape(values.shape, values.dtype)
    layout = choose_layout(values.shape[-2], values.shape[-1], bits, group_size, scheme)
    if scheme is None:
        packing = packing_for(values.device, layout)
    else:
        packing = wide_enough(scheme, values, bits).packing
    matrix = quantize_matrices(values, layout, packing, moments, multiples)
    weight = from_matrix(matrix, values.dtype)
    mark_step(values.device)  # or a lazy device's codes would keep the floats alive
    return weight


def from_codes(
    codes: Codes, layout: Layout, dtype: torch.dtype, order: Tensor | None = None
) -> QuantizedWeight:
    """`order` gives the matrix's column for each column of the codes."""
    if layout.bits == 8 and codes.offset is not None:  # which tiles do not hold
        scheme = Scheme(Levels.OFFSETS, Scales.FLOAT32)
        if not compact.obstacle(layout, scheme):
            return in_scheme(codes, layout, scheme, dtype, order)
        if order is not None:
            raise ValueError(
                f"its reordered groups of 8-bit codes have {layout.group_size} columns"
            )
    return from_matrix(PackedMatrix.from_codes(codes, layout, order), dtype)


def in_scheme(
    codes: Codes, layout: Layout, scheme: Scheme, dtype: torch.dtype, order: Tensor | None = None
) -> QuantizedWeight:
    """The codes must be exact in that scheme. `order` is as for `from_codes`."""
    matrix = PackedMatrix.in_scheme(codes, layout, scheme)
    return from_matrix(matrix if order is None else matrix.with_columns("order", order), dtype)


def from_tiles(packed: Tensor, layout: Layout, dtype: torch.dtype) -> QuantizedWeight:
    """In the packing of the tiles' device."""
    return from_matrix(PackedMatrix([unlinked(packed)], "tiles", layout).to(packed.device), dtype)


def zeros(
    layout: Layout, device: torch.device, dtype: torch.dtype, stack: Sequence[int] = ()
) -> QuantizedWeight:
    return from_matrix(PackedMatrix.zeros(layout, device, stack), dtype)


def repacked(weight: QuantizedWeight, device: torch.device, packing: str = "") -> QuantizedWeight:
    """On `device`, in that packing or the device's own. It shares the parts that need no change."""
    return from_matrix(weight.matrix.to(device, packing), weight.dtype, weight.role)


def as_weight(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """A result of torch's operators, fit to be a parameter. It shares the codes."""
    if weight.packing == FLOAT:
        return weight.dequantize(dtype)
    return from_matrix(weight.matrix, dtype)


def codes_of(weight: QuantizedWeight) -> tuple[Codes, Tensor | None]:
    """A matrix's codes, and their order as `from_codes` takes it."""
    return weight.matrix.codes()


def type_name(weight: QuantizedWeight) -> str:
    """For people, such as "int4". Codes that stand for a table's entries have that one's name."""
    scheme = scheme_of(weight.packing)
    return scheme.levels.name.lower() if scheme and scheme.levels in TABLES else f"int{weight.bits}"


def become(weight: QuantizedWeight, other: QuantizedWeight) -> None:
    """Keeps the identity of `weight`, and so every tie. `other` is unusable afterwards."""
    swap_implementations(weight, other)
    attributes = vars(weight)  # other libraries' stay
    for name in ("grid", "numbers", "order", "divisor", "scales", "units"):
        attributes.pop(name, None)
    attributes.update(vars(other))


def swap_weights(stock: Callable[[Tensor, Tensor], None], t1: Tensor, t2: Tensor) -> None:
    """`torch.utils.swap_tensors`, by which `nn.Module.to` moves a tensor subclass.

    torch's own refuses one that anything else refers to, as a compiled model does.
    """
    if (
        not (has_codes(t1) and has_codes(t2))
        or Role.VIEW in (t1.role, t2.role)
        or (type(t1), t1.shape) != (type(t2), t2.shape)
    ):
        stock(t1, t2)
    elif t1.packed is not t2.packed or t1.dtype != t2.dtype:
        t1.data, t2.data = t2.data, t1.data


# torch's functions that reach the kernels. One that gives None leaves the call to torch.


def _linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, **out: Tensor
) -> Tensor | None:
    if out or not (_is_plain_matrix(weight) and _is_plain_input(input)):
        return None
    product = multiply_per_token if weight.rounds_per_token else multiply
    if weight.keeps_input_precision:
        product = multiply_precisely
    if bias is None or bias.shape == weight.code_layout[:1]:
        return product(input, weight, bias)
    y = product(input, weight, None)
    return y + bias.to(y.dtype)  # torch broadcasts a bias of any shape


def _matmul(input: Tensor, other: Tensor, **out: Tensor) -> Tensor | None:
    if type(other) is _Transposed:
        return _linear(input, other.source, **out)
    # A batch has a token in each column, as in Mamba. One matrix may be a weight: it stays exact.
    if not out and _is_plain_matrix(input) and other.dim() > 2 and _is_plain_input(other):
        return multiply_precisely(other.mT, input, None).mT.contiguous()
    return None


def _transpose(input: Tensor, dim0: int = 0, dim1: int = 1) -> Tensor | None:
    swaps = (dim0, dim1) in ((0, 1), (1, 0), (-1, -2), (-2, -1))
    return _Transposed(input) if swaps and _is_plain_matrix(input) else None


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *_: object,
    **__: object,
) -> Tensor | None:
    """`max_norm` writes to the weight, which refuses. The other options only shape its gradient."""
    if max_norm is not None or not _is_plain_matrix(weight) or input.is_nested:
        return None
    rows = weight.code_layout.out_features
    return look_up(weight, input) if padding_idx is None or -rows <= padding_idx < rows else None


def _empty_like(input: Tensor, **options: Any) -> Tensor | None:
    """This is how `nn.Module.to_empty` calls it, and a quantized parameter must stay one."""
    is_moved = options.keys() == {"device"} and isinstance(input, nn.Parameter)
    if not (is_moved and isinstance(input, QuantizedWeight) and input.packing != FLOAT):
        return None
    device = input.device if options["device"] is None else torch.device(options["device"])
    matrix = input.matrix.unprepared()
    if matrix.packing in COMPACT:
        empty = matrix._replace(parts=[torch.zeros_like(p, device=device) for p in matrix.parts])
    else:
        empty = PackedMatrix.zeros(matrix.layout, device, matrix.stack)
    return input.with_local(input.to_local().derive(empty, input.dtype, Role.COPY))


_FUNCTIONS: dict[Callable[..., object], Callable[..., Tensor | None]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    torch.empty_like: _empty_like,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((Tensor.T.__get__, Tensor.mT.__get__, Tensor.t, torch.t), _transpose),  # type: ignore[attr-defined]
    **dict.fromkeys((Tensor.transpose, torch.transpose), _transpose),
    # A compiled or exported program calls these.
    **dict.fromkeys((torch.ops.aten.numpy_T, torch.ops.aten.mT), _transpose),
    torch.ops.aten.linear.default: _linear,
    torch.ops.aten.matmul.default: _matmul,
    **dict.fromkeys((torch.ops.aten.numpy_T.default, torch.ops.aten.mT.default), _transpose),
    **dict.fromkeys((torch.ops.aten.t.default, torch.ops.aten.transpose.int), _transpose),
}


def _notify_view_observers(view: QuantizedWeight) -> None:
    for observe in _VIEW_OBSERVERS:
        observe(view)


def _is_plain_matrix(tensor: Tensor) -> TypeGuard[QuantizedWeight]:
    """Whether it is one matrix of codes, and no wrapper."""
    return type(tensor) is QuantizedWeight and tensor.packing != FLOAT and len(tensor._shape) == 2


def _is_plain_input(x: Tensor) -> bool:
    if isinstance(x, QuantizedWeight) or x.is_nested:
        return False
    return x.dtype in _INPUT_TYPES and x.layout is torch.strided


def require_kernel_dtype(values: Tensor) -> None:
    """Raise unless the kernels can compute in the dtype of a float layer's weight."""
    if values.dtype not in FLOAT_TYPES:
        raise TypeError(f"the weight must be float32, bfloat16 or float16, not {values.dtype}")


def _check_shape(shape: Sequence[int], dtype: torch.dtype, ranks: Sequence[int] = (2, 3)) -> None:
    if len(shape) not in ranks or 0 in shape or not dtype.is_floating_point:
        raise ValueError(f"a weight must be a float matrix with values, not {dtype} {list(shape)}")
