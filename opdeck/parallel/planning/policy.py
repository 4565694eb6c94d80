"""Policies, which say how a class of module is sharded, and the registry of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn


@dataclass(frozen=True, kw_only=True)
class Policy:
    """One region of a module that each rank runs on its own share of heads or features.

    Names are dotted paths from the module; a single name needs no tuple.

    - `columns`: the linear layers that open the region. Each rank keeps some of their outputs.
    - `row`: the linear layer that closes it. Each rank keeps the matching inputs.
    - `head_size`: for attention, the width of a head, or the attribute that holds it.
    - `fused`: for a column whose output is several projections end to end, their relative widths.
    - `sizes`: integer attributes that count heads or features. They become this rank's count.
    - `group_size`: the attribute that holds the query heads for each key head. With it, ranks
      can share a key head when there are too few to go round.
    - `per_head`: parameters whose last dimension runs over the heads, if the module has them.
    - `shared`: submodules that are applied to every head alike.
    - `verify`: False takes the policy on trust, for code that cannot run whole and sharded alike.
    """

    columns: Sequence[str]
    row: str
    head_size: int | str | None = None
    fused: Mapping[str, Sequence[int]] = field(default_factory=dict)
    sizes: Sequence[str] = ()
    group_size: str | None = None
    per_head: Sequence[str] = ()
    shared: Sequence[str] = ()
    verify: bool = True

    def __post_init__(self) -> None:
        for name in ("columns", "sizes", "per_head", "shared"):
            object.__setattr__(self, name, as_names(getattr(self, name), name))
        if not isinstance(self.row, str):
            raise TypeError(f"row must be the name of one linear layer, not {self.row!r}")
        if not self.columns or len({*self.columns, self.row}) <= len(self.columns):
            raise ValueError("a policy needs at least one column, and names each layer once")
        if not isinstance(self.head_size, str | None) and not _is_count(self.head_size):
            raise ValueError(f"head_size must be positive or a name, not {self.head_size!r}")
        for name, widths in self.fused.items():
            if name not in self.columns:
                raise ValueError(f"fused names {name!r}, which is not among the columns")
            if not isinstance(widths, Sequence) or not widths or not all(map(_is_count, widths)):
                raise ValueError(f"fused[{name!r}] must be widths like (1, 1, 1), not {widths!r}")


_registry: dict[type, Sequence[Policy]] = {}


def register_policy(module_class: type[nn.Module], *policies: Policy) -> None:
    """Teach `inject_model` how `module_class` is sharded, in the place of what it knew."""
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise TypeError(f"register_policy needs a subclass of nn.Module, not {module_class!r}")
    if not policies or not all(isinstance(policy, Policy) for policy in policies):
        raise TypeError(f"register_policy needs one Policy or more, not {policies!r}")
    _registry[module_class] = policies


def registered_policies(kind: type) -> Sequence[Policy]:
    return _registry.get(kind, ())


def as_names(value: object, what: str) -> tuple[str, ...]:
    names = (value,) if isinstance(value, str) else value
    if not isinstance(names, tuple | list | set) or not all(isinstance(n, str) for n in names):
        raise TypeError(f"{what} must be a name or a tuple of names, not {value!r}")
    return tuple(sorted(names) if isinstance(names, set) else names)


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value > 0
