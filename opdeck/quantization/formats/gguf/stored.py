"""Rules for how a model's parameter is stored in a GGUF file. Each works in both directions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .rearranging import floats, take_columns, take_rows
from .settings.attention import head_size
from .settings.part import Config, Shape


class Tensors(Protocol):
    """Reads a file's tensors, as `GgufFile` does."""

    def read(self, name: str, order: Tensor | None = None) -> Tensor: ...

    def read_joined(self, names: Sequence[str], order: Tensor | None = None) -> Tensor | None: ...


class Values(NamedTuple):
    """An elementwise transform of a parameter's values, and its inverse."""

    to_file: Callable[[Tensor], Tensor]
    from_file: Callable[[Tensor], Tensor]


ONE_ADDED = Values(lambda weight: weight + 1, lambda stored: stored - 1)
DECAY = Values(lambda logarithm: -logarithm.exp(), lambda stored: (-stored).log())


@dataclass(frozen=True, eq=False)
class Stored:
    """How one parameter maps to tensors of the file.

    Rows are outputs here, also in a stack of experts whose module holds it transposed.
    """

    # The tensors' names, without `blk.N.`. If there are several, they split the rows equally. If
    # there is none, the `gguf` package supplies the name.
    names: tuple[str, ...] = ()
    rows: Tensor | None = None  # for each row of the parameter, its index in the file
    columns: Tensor | None = None  # the same for the columns
    values: Values | None = None
    shape: Shape | None = None  # in the file, if that differs. One length may be -1.
    default: float | None = None  # the value of each element, if a file may leave it out
    otherwise: "Stored | None" = None  # an alternative, used if the file has its tensors

    def shapes(self, own: Shape) -> list[Shape]:
        """The shapes of the file's tensors, from the parameter's."""
        shape = list(torch.empty(own, device="meta").view(self.shape or own).shape)
        shape[self._row_axis(shape)] //= len(self.names)
        return [tuple(shape)] * len(self.names)

    def read(self, file: Tensors, own: Shape) -> Tensor:
        """The parameter, of shape `own`. A quantized matrix keeps its codes."""
        if len(self.names) == 1:
            values = file.read(self.names[0], self.rows)
        elif (joined := file.read_joined(self.names, self.rows)) is not None:
            values = joined
        else:  # floats, or block types that are widened to one
            axis = self._row_axis(own)
            values = take_rows(torch.cat([*map(file.read, self.names)], axis), self.rows, axis)
        values = take_columns(values, self.columns)
        if self.values or values.shape != own:
            values = floats(values).reshape(own)
        return self.values.from_file(values) if self.values else values

    def write(self, parameter: Tensor) -> list[Tensor]:
        """The file's tensors for that parameter. A quantized matrix keeps its codes."""
        values = self.values.to_file(floats(parameter)) if self.values else parameter
        values = floats(values).reshape(self.shape) if self.shape else values
        axis = self._row_axis(values.shape)
        values = take_columns(values, _inverse(self.columns))
        values = take_rows(values, _inverse(self.rows), axis)
        return list(values.chunk(len(self.names), axis)) if len(self.names) > 1 else [values]

    def _row_axis(self, shape: Shape | list[int]) -> int:
        """1 for a stack of experts and for their biases, whose first axis is the expert."""
        return int(len(shape) == 3 or (len(shape) == 2 and self.names[0].endswith("_exps.bias")))


@dataclass(frozen=True, eq=False, kw_only=True)
class KeysAndValues(Stored):
    """DeepSeek's `kv_b_proj`, which the file has as two stacks with a matrix for each head.

    The keys' stack is transposed, so its blocks run along the wrong axis, and the parameter is held
    in float.
    """

    heads: int
    key_size: int

    def shapes(self, own: Shape) -> list[Shape]:
        value_size = own[0] // self.heads - self.key_size
        return [(self.heads, own[1], self.key_size), (self.heads, value_size, own[1])]

    def read(self, file: Tensors, own: Shape) -> Tensor:
        keys, values = (floats(file.read(name)) for name in self.names)
        return torch.cat([keys.mT, values], 1).view(own)

    def write(self, parameter: Tensor) -> list[Tensor]:
        by_head = floats(parameter).unflatten(0, (self.heads, -1))
        keys, values = by_head[:, : self.key_size].mT, by_head[:, self.key_size :]
        return [keys.contiguous(), values.contiguous()]


def named(*names: str) -> Stored:
    return Stored(names)


def transposed_order(*shape: int) -> Tensor:
    """Positions in an array of that shape, in the order that swaps its second and third axes."""
    return torch.arange(torch.Size(shape).numel(), device="cpu").view(shape).transpose(1, 2).ravel()


def interleaved_rotary(config: Config) -> dict[str, Stored]:
    """Permutes Q and K, as llama.cpp rotates adjacent pairs and transformers a head's halves."""
    rules = {}
    for name, heads in {"q": config.num_attention_heads, "k": config.num_key_value_heads}.items():
        rows = transposed_order(heads, head_size(config) // 2, 2)
        rules[f"self_attn.{name}_proj.*"] = Stored(rows=rows)
    return rules


def _inverse(order: Tensor | None) -> Tensor | None:
    return None if order is None else order.argsort()
