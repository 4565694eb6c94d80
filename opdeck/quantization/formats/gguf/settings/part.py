"""The interface for a part of the settings, and the parts that map one key to one setting."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from opdeck.quantization.formats.gguf.header import Value
from opdeck.quantization.formats.gguf.keys import Keys, T

Shape = tuple[int, ...]


class Config(Protocol):
    """A transformers configuration."""

    def __getattr__(self, name: str) -> Any: ...


@dataclass
class Reading:
    """The state of reading one file: its keys and shapes, and the settings found so far.

    Each size must be checked against a tensor, so that nothing larger than the file is ever built.
    """

    keys: Keys  # those under the architecture's name
    shapes: Mapping[str, Shape]  # of the file's tensors
    read_tensor: Callable[[str], Tensor]
    settings: dict[str, Any] = field(default_factory=dict)  # for `AutoConfig.for_model`
    consumed: set[str] = field(default_factory=set)  # tensors that are settings, or have no effect

    @property
    def layers(self) -> range:
        return range(self.settings["num_hidden_layers"])

    def take_tensor(self, name: str, length: int) -> Tensor:
        """Reads a vector that is a setting, such as RoPE's frequency factors."""
        if self.shape(name, 1) != (length,):
            raise ValueError(f"its tensor {name} is not {length} numbers")
        self.consumed.add(name)
        return self.read_tensor(name).float()

    def has(self, name: str) -> bool:
        """Whether any layer has a tensor of that name."""
        return any(f"blk.{layer}.{name}" in self.shapes for layer in self.layers)

    def shape(self, name: str, rank: int) -> Shape:
        """The shape of that tensor, or of the first `blk.N.` tensor with that name."""
        if name not in self.shapes:
            in_layers = (f"blk.{layer}.{name}" for layer in self.layers)
            if (found := next(filter(self.shapes.__contains__, in_layers), None)) is None:
                raise ValueError(f"it holds no tensor {name}")
            name = found
        if len(shape := self.shapes[name]) != rank:
            raise ValueError(f"its tensor {name} has {len(shape)} dimensions, and not {rank}")
        return shape

    def size(self, key: str, found: int, default: int | None = None) -> int:
        """Returns `found`, a size from the tensors, after checking that the key agrees with it."""
        if self.keys.size(key, default) != found:
            raise self.keys.refusal(key, f"its tensors have {found}")
        return found

    def check_product(self, keys: str, stated: int, found: int) -> None:
        if stated != found:
            raise ValueError(
                f"{self.keys.prefix}{keys} make {stated}, but its tensors have {found}"
            )

    def by_layer(self, key: str, kind: type[T], default: T | None = None) -> list[T]:
        """A value for each layer, from an array or from one value for all of them."""
        if not self.keys.is_array(key):
            return [self.keys.get(key, kind, default)] * len(self.layers)
        if len(values := self.keys.array(key, kind)) != (count := self.keys.size("block_count")):
            raise self.keys.refusal(key, f"there are {count} layers")
        return [kind(value) for value in values[: len(self.layers)]]


@dataclass
class Writing:
    """The state of writing one model: its configuration, and the keys produced so far."""

    config: Config
    shapes: Mapping[str, Shape]  # of the tensors that its parameters become
    keys: dict[str, Value] = field(default_factory=dict)  # without the architecture's name
    tensors: dict[str, Tensor] = field(default_factory=dict)  # those that are settings

    def shape(self, name: str) -> Shape:
        """The shape of the first `blk.N.` tensor with that name."""
        return next(shape for each, shape in self.shapes.items() if each.endswith(f".{name}"))


class Part(Protocol):
    """Converts between some of a file's keys and the equivalent settings.

    Either direction raises a `ValueError` that names what the other side cannot express.
    """

    def read(self, file: Reading) -> None: ...

    def write(self, model: Writing) -> None: ...


def unwritable(setting: str, value: object) -> ValueError:
    return ValueError(f"GGUF cannot express {setting} = {value!r} for this architecture")


@dataclass(frozen=True)
class Size:
    """A size that must equal the length of one axis of a layer's tensor."""

    key: str
    setting: str
    tensor: str
    axis: int
    rank: int = 2

    def read(self, file: Reading) -> None:
        found = file.shape(self.tensor, self.rank)[self.axis]
        file.settings[self.setting] = file.size(self.key, found)

    def write(self, model: Writing) -> None:
        model.keys[self.key] = model.shape(self.tensor)[self.axis]


@dataclass(frozen=True)
class Number:
    """A number that is not negative. If it has no default, its key is required."""

    key: str
    setting: str
    default: float | None = None
    zero: float | None = 0.0  # the setting that a zero in the file stands for

    def read(self, file: Reading) -> None:
        value = file.keys.number(self.key, self.default, may_be_zero=True)
        file.settings[self.setting] = value or self.zero

    def write(self, model: Writing) -> None:
        if (value := getattr(model.config, self.setting)) == 0 and self.zero:
            raise unwritable(self.setting, value)
        model.keys[self.key] = float(value or 0)


class Implied:
    """Settings that are set on reading, so that the configuration means what the other keys say."""

    def __init__(self, **settings: object) -> None:
        self.settings = settings

    def read(self, file: Reading) -> None:
        file.settings |= self.settings

    def write(self, model: Writing) -> None:
        pass


class Fixed(Implied):
    """Settings that have no key, since llama.cpp supports only these values."""

    def write(self, model: Writing) -> None:
        for setting, fixed in self.settings.items():
            if (value := getattr(model.config, setting)) != fixed:
                raise unwritable(setting, value)


@dataclass(frozen=True)
class Neutral:
    """A key that llama.cpp applies and transformers cannot, and the value that changes nothing."""

    key: str
    value: int

    def read(self, file: Reading) -> None:
        file.keys.only(self.key, self.value)

    def write(self, model: Writing) -> None:
        pass


class Unused:
    """Keys that converters write for this architecture, and that change nothing."""

    def __init__(self, *keys: str) -> None:
        self.keys = keys

    def read(self, file: Reading) -> None:
        file.keys.skip(*self.keys)

    def write(self, model: Writing) -> None:
        pass
