"""A temporary tensor, made from a module's codes, that forwards in-place writes to the module."""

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

# These operators assign new values, which may be close to the old ones. Any other write is
# arithmetic, whose effect must survive rounding.
_COPIES = ("aten::copy_", "aten::index_put_", "aten::index_copy_", "c10d::broadcast_")

# Stores the whole tensor. If the flag is set, it raises when rounding would lose the change.
Write = Callable[[Tensor, bool], object]


class _Link(NamedTuple):
    whole: Tensor
    read: Callable[[], Tensor]
    write: Write


class LinkedCopy(Tensor):
    """A copy whose in-place writes, also through a view, either reach its module or raise.

    It owns real memory, so code that reads a tensor's bytes accepts it. It is copied and pickled as
    a plain tensor.
    """

    _tensor: Tensor
    _link: _Link

    @classmethod
    def of(cls, values: Tensor, read: Callable[[], Tensor], write: Write) -> Tensor:
        """Wrap the contiguous `values`. `read` recomputes them, and `write` stores new ones."""
        return cls._around(values, _Link(values, read, write))

    @classmethod
    def _around(cls, values: Tensor, link: _Link) -> Tensor:
        self = values.as_subclass(cls)
        self._tensor, self._link = values, link
        return self

    def _set_data(self, values: Tensor) -> None:
        """The setter of `.data`. `nn.Module.to` calls it if a module holds this as a parameter."""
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
        if is_composite(func):  # these arrive undecomposed only in inference mode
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
    """The plain tensor inside a `LinkedCopy`. Any other tensor is returned as it is."""
    return tensor._tensor if isinstance(tensor, LinkedCopy) else tensor
