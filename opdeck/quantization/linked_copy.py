"""A plain tensor that a module makes from its codes, and hands out as if it were its own."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, SupportsIndex

import torch
from torch import Tensor, nn

from opdeck._utils.schemas import is_composite
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import Args, Kwargs, OpOverload, tree_map_only

from .writes import gives_views, refusal, written_by

if TYPE_CHECKING:
    import numpy

# These give new values, which may well be near the old. Any other write asks for a change.
_COPIES = ("aten::copy_", "aten::index_put_", "aten::index_copy_", "c10d::broadcast_")

# It takes all the values, and whether it must raise if rounding would lose the change.
Write = Callable[[Tensor, bool], object]


class _Link(NamedTuple):
    whole: Tensor
    read: Callable[[], Tensor]
    write: Write


class LinkedCopy(Tensor):
    """A write to it, or to a view of it, reaches the module or raises.

    It has memory of its own, so that whatever reads a tensor's bytes takes it. It is copied and
    pickled as a plain tensor.
    """

    _tensor: Tensor
    _link: _Link

    @classmethod
    def of(cls, values: Tensor, read: Callable[[], Tensor], write: Write) -> Tensor:
        """`read` makes `values` anew, which must be contiguous."""
        return cls._around(values, _Link(values, read, write))

    @classmethod
    def _around(cls, values: Tensor, link: _Link) -> Tensor:
        self = values.as_subclass(cls)
        self._tensor, self._link = values, link
        return self

    def _set_data(self, values: Tensor) -> None:
        """`nn.Module.to` also comes here, for a module that took this as its parameter."""
        if values is self:
            return
        if values.shape != self.shape:
            raise refusal(f"given data of shape {list(values.shape)}")
        are_floats = self.is_floating_point() and values.is_floating_point()
        if are_floats and (values.dtype, values.device) != (self.dtype, self.device):
            self._convert(values.device, values.dtype)
        self.detach().copy_(values.detach())

    def _convert(self, device: torch.device, dtype: torch.dtype) -> None:
        whole = self._link.whole.to(device, dtype)
        own = whole.as_strided(self.shape, self.stride(), self.storage_offset())
        Tensor.data.__set__(self, own.as_subclass(type(self)))  # type: ignore[attr-defined]
        self._tensor, self._link = own, self._link._replace(whole=whole)

    data = property(Tensor.detach, _set_data)

    def apply_(self, callable: Callable[[float], float]) -> Tensor:
        return self.copy_(self.clone().apply_(callable))

    def __format__(self, format_spec: str) -> str:
        return format(self._tensor, format_spec)

    def tolist(self) -> list:
        return self._tensor.tolist()

    def numpy(self, *, force: bool = False) -> "numpy.ndarray":
        values = self._tensor.numpy(force=force)
        values.flags.writeable = False
        return values

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self._tensor)

    def _plain(self, values: Tensor) -> Tensor:
        is_parameter = isinstance(self, nn.Parameter)
        return nn.Parameter(values, self.requires_grad) if is_parameter else values

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self._plain(self._tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self._plain(self._tensor.clone())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if is_composite(func):  # whole only in inference mode
            return func.decompose(*args, **kwargs)
        plain_args, plain_kwargs = tree_map_only(cls, unlinked, (args, kwargs))
        first = tensors_in(args[:1])
        if gives_views(func) and isinstance(first[0], cls):
            link = first[0]._link
            with torch.inference_mode(first[0].is_inference()):
                views = func(*plain_args, **plain_kwargs)
                return tree_map_only(Tensor, lambda view: cls._around(view, link), views)
        written = [tensor for tensor in written_by(func, args, kwargs) if isinstance(tensor, cls)]
        if not written:
            return func(*plain_args, **plain_kwargs)
        if torch.Tag.inplace_view in func.tags or func.name().startswith("aten::set_"):
            raise refusal("given another shape or other memory")
        links = {id(tensor._link): tensor._link for tensor in written}.values()
        for link in links:  # the module may have changed since the copy was made
            link.whole.copy_(link.read())
        try:
            result = func(*plain_args, **plain_kwargs)
            if func.namespace == "c10d":
                (result[-1] if isinstance(result, tuple) else result).wait()
            for link in links:
                link.write(link.whole, func.name() not in _COPIES)
        finally:
            for link in links:
                link.whole.copy_(link.read())
        return written[0] if result is written[0]._tensor else result


def unlinked(tensor: Tensor) -> Tensor:
    return tensor._tensor if isinstance(tensor, LinkedCopy) else tensor
