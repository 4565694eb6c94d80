"""Reads the `injection_policy` argument, which chooses the row-parallel layers to shard."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from .modules import find, is_linear, join_path
from .policy import Policy, as_names


@dataclass
class Selection:
    policies: dict[nn.Module, Sequence[Policy]] = field(default_factory=dict)  # given as `Policy`
    rows: dict[nn.Module, str] = field(default_factory=dict)  # the named layers, with their paths

    @property
    def is_everything(self) -> bool:
        return not self.rows

    def has(self, module: nn.Module, row: str) -> bool:
        return self.is_everything or find(module, row) in self.rows


def read_injection_policy(model: nn.Module, injection_policy: object) -> Selection:
    selection = Selection()
    if injection_policy is None:
        return selection
    if not isinstance(injection_policy, Mapping):
        raise TypeError(
            "injection_policy must be a dict such as {Block: ('attention.out', 'mlp.down')}, "
            f"not {injection_policy!r}"
        )
    if not injection_policy:
        raise ValueError("injection_policy is empty; leave it out to let opdeck choose the layers")
    for kind, value in injection_policy.items():
        if not isinstance(kind, type):
            raise TypeError(f"the keys of injection_policy must be module classes, not {kind!r}")
        blocks: dict[str, nn.Module] = {
            path: module for path, module in model.named_modules() if issubclass(type(module), kind)
        }
        if not blocks:
            raise ValueError(f"injection_policy matches nothing: the model has no {kind.__name__}")
        values = list(value) if isinstance(value, tuple | list | set) else [value]
        if not values:
            raise ValueError(f"injection_policy names no layer of {kind.__name__}")
        if all(isinstance(item, Policy) for item in values):
            selection.policies.update(dict.fromkeys(blocks.values(), values))
            for policy in values:
                selection.rows.update(_rows_named(blocks, policy.row, exactly=True))
        else:
            for name in as_names(value, f"injection_policy[{kind.__name__}]"):
                selection.rows.update(_rows_named(blocks, name.lstrip("."), exactly=False))
    return selection


def _rows_named(
    blocks: Mapping[str, nn.Module], name: str, *, exactly: bool
) -> dict[nn.Module, str]:
    found = {
        layer: join_path(prefix, path)
        for prefix, block in blocks.items()
        for path, layer in _leaves(block)
        if path == name or (not exactly and path.endswith(f".{name}"))
    }
    if not found:
        block = next(iter(blocks.values()))
        known = ", ".join(path for path, layer in _leaves(block) if is_linear(layer))
        raise ValueError(
            f"injection_policy matches nothing: no layer of {type(block).__name__} is called "
            f"{name!r}. Its linear layers: {known or 'none'}."
        )
    return found


def _leaves(block: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for path, module in block.named_modules():
        if path and not module._modules:
            yield path, module
