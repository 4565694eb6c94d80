"""`QuantizedWeight`, the functions that make one, and the torch functions that run on its codes.

`F.linear`, `x @ w.T` and `F.embedding` are caught in `__torch_function__`, since autocast and
autograd would decompose them before dispatch. `weight_ops` handles all other operators.
"""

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

# Lets an integration mark each new view, if its library would write to views of loaded weights.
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
    """A frozen quantized matrix, or a stack of matrices, that behaves as a float tensor.

    Make one with `from_float` or `from_quantized`. It has the shape and dtype of the float values
    that its codes stand for, and any module can hold it as `nn.Parameter(weight)`.

    These functions run on the codes, with gradients for the input, and under autocast, `vmap`,
    `torch.compile` and `torch.export`. Any other function dequantizes the whole weight on each
    call.

    - `F.linear(x, weight, bias)` and `x @ weight.T`, unless `x` is nested or sparse.
    - `weight @ x`, if `x` has three or more dimensions. This keeps the precision of `x`.
    - `F.embedding(ids, weight)`. `max_norm` would write to the weight, and raises.

    These operations return a weight that is still quantized. A slice of rows or columns is a copy,
    and does not see later writes. Other slices and views hold float values.

    - `to` another device or float dtype, `clone`, `detach`, `copy.deepcopy` and pickling. Import
      `opdeck.nn` before `torch.load(..., weights_only=True)`.
    - Indexing a stack, slicing rows, and `torch.cat` or `torch.stack` of weights in one scheme.
    - Slicing columns from the start of a group, or from a multiple of 32 if `group_size` is one
      too.

    A write either takes effect or raises `RuntimeError` and changes nothing.

    - `weight.copy_(values)` and `weight.data = values` quantize floats in the weight's scheme, for
      every module that shares it. `stack[i].copy_(values)` changes one matrix. A NaN or an infinity
      raises `ValueError`. Only the schemes of `from_float`, and compact ones without an `order` or
      a `divisor`, take floats. Given a weight of another scheme, `copy_` requantizes its values,
      and `.data =` takes over its scheme.
    - `torch.distributed.broadcast` sends the codes, so `DistributedDataParallel` works. A rank
      whose weight has another compact scheme raises.
    - `add_`, `weight[0] = 0`, `out=`, `nn.init` and writes through other views raise. On a
      `clone()` they work, and the clone holds plain floats from then on.

    A *compact* weight has codes of 4, 5, 6 or 8 bits. GGUF files, other projects' checkpoints and a
    transformers model's `quantize="int4"` give these. Its `packing` has two or three parts, as in
    `"offsets, multiples"`:

    - The codes are `signed`, unsigned with `offsets` or `zero points`, or entries of the table
      `iq4` or `fp4`.
    - The scales are `float32`, `float16`, `powers` of two, or `multiples`: each is an int8 times an
      fp16 unit that 256 columns share.
    - `reordered` marks GPTQ's act-order groups, and `divided` marks AWQ's `act.scales`.

    Compact weights can also be sliced from any column that is a multiple of 16, and joined across
    schemes. The result has the smallest scheme that holds it exactly, or floats if none does.

    The attributes below have one more leading dimension in a stack. The modules of
    `opdeck.ops.linear.packings` describe each layout.

    Attributes:
        packing: How the codes lie in memory: `"tiles"`, `"planes"`, `"rows"`, `"prepared"`,
            `"reordered"`, `"prepared, reordered"` or a compact scheme's name. On a device with no
            kernel for that scheme, the name ends in `as tiles`, `as planes` or `as prepared`. It is
            `"float"` for a view or clone that could not keep the codes.
        code_layout: `(out_features, in_features, bits, group_size)`.
        packed: The codes. Tiles are uint8 `[ceil(out / 16), groups, bytes]` and compact schemes
            uint8 `[ceil(out / 16), bytes]`, both with the scales inside. Planes are int16
            `[ceil(out / 16), runs, 512]`, and rows uint8 `[out, ceil(in * bits / 8)]`. Prepared
            codes are in the order that the device's packed matmul takes.
        grid: For rows and prepared, `[out, groups, 1 or 2]`: each group's scale, then any offset.
            For planes, the same values as `[ceil(out / 16), groups, 16, 1 or 2]`.
        numbers: For prepared, the grid as the packed matmul takes it, in this tensor's dtype.
        order: For reordered, `[in]`: the matrix's column for each column of the codes.
        divisor: For divided, fp32 `[in]`: what each column's values are divided by.
        scales: With `units`, the exact scales of a compact scheme that is held in another packing.
        role: Whether it is a weight, a slice or a clone, which decides what a write does.
        keeps_input_precision: Whether `F.linear` and `x @ weight.T` also multiply the rounding
            error of their input, as an output head does.
        rounds_per_token: Whether products round their input with one scale per token, as an
            encoder's layers do.
    """

    __module__ = "opdeck.nn"  # its name in pickles

    keeps_input_precision = rounds_per_token = False
    _shape: torch.Size
    _dtype: torch.dtype
    _device: torch.device

    @staticmethod
    def __new__(cls, state: _Pickled) -> Tensor:  # type: ignore[misc]
        """Rebuild a pickled weight. Use `from_float` or `from_quantized` to make a new one."""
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
        """Quantize a float matrix, or a stack of them such as a layer's experts.

        Args:
            values: `[out_features, in_features]`, or `[count, out_features, in_features]`.
            bits: 8 gives each group an fp32 scale, from its largest magnitude. 4 gives it a bf16
                scale and offset, which are searched for the least weighted squared error.
            group_size: The number of columns that share a scale. The default is the whole row for 8
                bits, and 32 for 4 bits. Groups are stored in blocks of 32, so other sizes waste
                space.

        Raises:
            ValueError: If `values` is empty, or holds a NaN or an infinity.
        """
        return fit(values, bits, group_size)

    @classmethod
    def from_quantized(cls, q: QuantizedTensor) -> "QuantizedWeight":
        """Wrap a matrix from `opdeck.ops.quantize`, in any of its schemes, with the same codes."""
        _check_shape(q.shape, q.dtype, ranks=(2,))
        rows, width = q.shape
        layout = Layout(rows, width, q.bits, min(q.group_size or width, width))
        values = q.codes().to(torch.int8 if q.symmetric else torch.uint8)
        if q.symmetric and (values == -128).any():
            raise ValueError("symmetric 8-bit codes run from -127 to 127, and one is -128")
        return from_codes(Codes(values, q.scale, q.offset), layout, q.dtype)

    @property
    def bits(self) -> int:
        """The width of one code."""
        return self.code_layout.bits

    @property
    def group_size(self) -> int:
        """The number of columns that share a scale."""
        return self.code_layout.group_size

    @property
    def symmetric(self) -> bool:
        """Whether a group has only a scale, and no offset or zero point."""
        if scheme := scheme_of(self.packing):
            return not scheme.has_offset
        return self.grid.shape[-1] == 1 if self.packing == "rows" else self.bits == 8

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the values as a plain tensor, in `dtype` or else the weight's own."""
        return self.matrix.dequantize(dtype or self.dtype)

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Compute `x @ self.T + bias` on the codes.

        The CPU rounds `x` to int8, with a scale for each 32 values, so that the product is one of
        integers. That adds about as much error as int8 weights do. The GPU kernels round only fp32
        inputs, and other devices round none.
        """
        return (multiply_per_token if self.rounds_per_token else multiply)(x, self, bias)

    def to_local(self) -> "QuantizedWeight":
        """Return this rank's shard of a tensor-parallel weight. Any other weight returns itself."""
        return self

    def with_local(self, local: "QuantizedWeight") -> "QuantizedWeight":
        """Return a weight that is sharded like this one, with `local` as this rank's shard."""
        return local

    def derive(self, matrix: PackedMatrix, dtype: torch.dtype, role: Role) -> "QuantizedWeight":
        derived = from_matrix(matrix, dtype, role)
        derived.round_like(self)
        return derived

    def round_like(self, other: "QuantizedWeight") -> None:
        """Make this weight's products round their input as those of `other` do."""
        self.keeps_input_precision = other.keeps_input_precision
        self.rounds_per_token = other.rounds_per_token

    # Models read these at every call, and torch's own would go through `__torch_function__`.

    shape = property(lambda self: self._shape, doc="The shape of the float values.")
    dtype = property(lambda self: self._dtype, doc="The dtype of the float values.")
    device = property(lambda self: self._device, doc="The device that holds the codes.")

    # The rest of a tensor's interface. torch's own would use memory that this one does not have.

    nbytes = property(
        lambda self: sum(part.nbytes for part in parts_of(self)),
        doc="The true size of the codes and scales.",
    )
    requires_grad = property(lambda self: False, lambda self, wanted: None, doc="Always False.")

    def requires_grad_(self, mode: bool = True) -> "QuantizedWeight":
        """Do nothing, since a quantized weight is always frozen."""
        return self

    def element_size(self) -> float:  # type: ignore[override]
        """The average bytes per value, so that `numel() * element_size()` is the true size."""
        return self.nbytes / max(self.numel(), 1)

    def tolist(self) -> list:
        """Return the dequantized values as nested lists."""
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> "numpy.ndarray":
        """Return the dequantized values as a read-only array."""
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

    data = property(Tensor.detach, _set_data, doc="Assigning to it replaces the whole weight.")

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
        """Catch the products, which autocast and autograd would decompose before dispatch."""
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
                result = other.__torch_function__(func, others, args, kwargs)
                if result is not NotImplemented:
                    return result
        with without_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return run_operator(func, args, kwargs or {})


class WrappedWeight(QuantizedWeight):
    """The base of a weight that wraps another, as a tensor-parallel one wraps its shard."""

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
    """`weight.T`. It is dequantized only if something other than `x @ weight.T` reads it."""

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
    """A wrapper tensor whose parts the caller must still set."""
    weight = make_wrapper(kind, shape, strides, dtype=dtype, device=device)
    weight._shape, weight._dtype, weight._device = torch.Size(shape), dtype, device
    return weight


def from_matrix(
    matrix: PackedMatrix, dtype: torch.dtype, role: Role = Role.WEIGHT
) -> QuantizedWeight:
    """Wrap a packed matrix. Its memory is shared, unless its device needs another packing."""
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
    """`from_float`, with the further options of `quantize_matrices`.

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
    """Pack codes for their device. `order` is the matrix's column for each column of the codes."""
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
    """Pack codes in a compact scheme that holds them exactly. `order` is as for `from_codes`."""
    matrix = PackedMatrix.in_scheme(codes, layout, scheme)
    return from_matrix(matrix if order is None else matrix.with_columns("order", order), dtype)


def from_tiles(packed: Tensor, layout: Layout, dtype: torch.dtype) -> QuantizedWeight:
    """Wrap a state dict's tiles, repacked for the device that they are on."""
    return from_matrix(PackedMatrix([unlinked(packed)], "tiles", layout).to(packed.device), dtype)


def zeros(
    layout: Layout, device: torch.device, dtype: torch.dtype, stack: Sequence[int] = ()
) -> QuantizedWeight:
    return from_matrix(PackedMatrix.zeros(layout, device, stack), dtype)


def repacked(weight: QuantizedWeight, device: torch.device, packing: str = "") -> QuantizedWeight:
    """The weight on `device`, in `packing` or else the device's own. Unchanged parts are shared."""
    return from_matrix(weight.matrix.to(device, packing), weight.dtype, weight.role)


def as_weight(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """Turn a slice or a concatenation into a weight that can be a parameter, sharing its codes."""
    if weight.packing == FLOAT:
        return weight.dequantize(dtype)
    return from_matrix(weight.matrix, dtype)


def codes_of(weight: QuantizedWeight) -> tuple[Codes, Tensor | None]:
    """A matrix's codes, and their order as `from_codes` takes it."""
    return weight.matrix.codes()


def type_name(weight: QuantizedWeight) -> str:
    """The name to show for its codes, such as "int4", or a lookup table's such as "fp4"."""
    scheme = scheme_of(weight.packing)
    return scheme.levels.name.lower() if scheme and scheme.levels in TABLES else f"int{weight.bits}"


def become(weight: QuantizedWeight, other: QuantizedWeight) -> None:
    """Give `weight` the contents of `other`, keeping its ties. `other` is unusable afterwards."""
    swap_implementations(weight, other)
    attributes = vars(weight)  # those that other libraries have set are kept
    for name in ("grid", "numbers", "order", "divisor", "scales", "units"):
        attributes.pop(name, None)
    attributes.update(vars(other))


def swap_weights(stock: Callable[[Tensor, Tensor], None], t1: Tensor, t2: Tensor) -> None:
    """Replaces `torch.utils.swap_tensors`, by which `nn.Module.to` moves a tensor subclass.

    torch's own refuses a tensor that anything else refers to, as a compiled model does.
    """
    if (
        not (has_codes(t1) and has_codes(t2))
        or Role.VIEW in (t1.role, t2.role)
        or (type(t1), t1.shape) != (type(t2), t2.shape)
    ):
        stock(t1, t2)
    elif t1.packed is not t2.packed or t1.dtype != t2.dtype:
        t1.data, t2.data = t2.data, t1.data


# Handlers for torch's functions. One that returns None leaves the call to torch.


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
    # Mamba multiplies a weight by a batch with a token in each column. A two-dimensional `other`
    # may be a weight itself, so it is left to torch, which does not round it.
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
    """`max_norm` is left to torch, whose write then raises. Other options affect only gradients."""
    if max_norm is not None or not _is_plain_matrix(weight) or input.is_nested:
        return None
    rows = weight.code_layout.out_features
    return look_up(weight, input) if padding_idx is None or -rows <= padding_idx < rows else None


def _empty_like(input: Tensor, **options: Any) -> Tensor | None:
    """Keep a parameter quantized through `nn.Module.to_empty`, which passes only `device`."""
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
    """Whether it is a single quantized matrix: not a stack, a wrapper or a float view."""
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
