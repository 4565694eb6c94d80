"""Describes a block's arguments, so that one program serves all calls of one description."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck._utils.torch_internals import Args, Kwargs

from .placeholders import TensorPlaceholder


class _Rows(NamedTuple):
    """Describes a tensor with a row for each token, such as the hidden states or a rotary table."""

    is_shared: bool  # all sequences of the batch share one copy
    dtype: torch.dtype
    width: int


class Signature(NamedTuple):
    """What a program depends on in a call's arguments.

    The first argument is `[batch, tokens, width]` or `[tokens, width]`.
    """

    device: torch.device
    has_batch: bool
    names: tuple[str, ...]  # of the keyword arguments, whose forms come last
    forms: tuple[object, ...]  # None, a bool, `_Rows`, a tuple of forms, or else only a class


def first_of(args: Args, kwargs: Kwargs) -> Any:
    return args[0] if args else next(iter(kwargs.values()), None)


def signature_of(args: Args, kwargs: Kwargs) -> Signature | None:
    x = first_of(args, kwargs)
    if type(x) is not Tensor or x.dim() not in (2, 3) or x.dtype not in FLOAT_TYPES:
        return None
    _, *others = *args, *kwargs.values()
    device, leading = x.device, x.shape[:-1]
    forms = (_Rows(False, x.dtype, x.shape[-1]), *_forms_of(others, device, leading))
    return Signature(device, len(leading) == 2, tuple(kwargs), forms) if x.numel() else None


def _forms_of(values: Args, device: torch.device, leading: torch.Size) -> list[object]:
    forms: list[object] = []
    shared = (1, leading[1]) if len(leading) == 2 else None
    for value in values:
        form: object = type(value)
        if value is None or form is bool:
            form = value
        elif form is tuple:
            form = tuple(_forms_of(value, device, leading))
        elif form is Tensor and value.dtype in FLOAT_TYPES and value.device == device:
            shape = value.shape
            if shape[:-1] in (leading, shared):
                form = _Rows(shape[:-1] == shared, value.dtype, shape[-1])
        forms.append(form)
    return forms


class TrialArguments:
    """Random arguments of a signature. `placeholder(source, kind)` makes those of other classes."""

    def __init__(
        self,
        signature: Signature,
        batch: int,
        tokens: int,
        placeholder: Callable[[str, type], object],
    ) -> None:
        self.rows: dict[str, Tensor] = {}  # by the program's expression for each
        self._signature, self._batch, self._tokens = signature, batch, tokens
        self._placeholder, self._generator = placeholder, torch.Generator().manual_seed(0)
        count = len(signature.forms) - len(signature.names)
        positional, named = signature.forms[:count], signature.forms[count:]
        self.args = [self._made(f"args[{at}]", form) for at, form in enumerate(positional)]
        self.kwargs = {
            name: self._made(f"kwargs[{name!r}]", form)
            for name, form in zip(signature.names, named, strict=True)
        }

    def _made(self, source: str, form: object) -> object:
        if isinstance(form, _Rows):
            batch = [1 if form.is_shared else self._batch] if self._signature.has_batch else []
            shape, generator = (*batch, self._tokens, form.width), self._generator
            values = torch.randn(shape, generator=generator, dtype=form.dtype, device="cpu")
            self.rows[source] = values.to(self._signature.device)
            return self.rows[source]
        if isinstance(form, tuple):
            return tuple(self._made(f"{source}[{at}]", each) for at, each in enumerate(form))
        if not isinstance(form, type):
            return form
        return (
            TensorPlaceholder.of(source)
            if issubclass(form, Tensor)
            else self._placeholder(source, form)
        )
