"""Policies, which say how a class of module is sharded, and the registry of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Describes how to shard one region of a module, such as its attention or its MLP.

    A region starts at one or more column-parallel linear layers, and ends at one row-parallel
    layer. In between, each rank computes only its own heads or features. Pass a policy to
    `register_policy`, or as a value in `injection_policy`. Names are dotted paths from the module,
    and a single name needs no tuple.

    Before anything is sharded, opdeck runs the module's code in evaluation mode on random values,
    first unsharded and then as each rank would. This needs no weights and no other rank.

    - If a rank's run fails, gives other values, or reads the weight of a column or the row without
      calling the layer, the model is left unchanged. The error is both a `ValueError` and a
      `VerificationError`.
    - If an input or another layer reaches the row without passing a column, inference works and the
      backward pass raises. To train, list that layer in `columns`.
    - A parameter that acts on every head and is used nowhere else is treated as `shared`.
    - If opdeck cannot guess the module's arguments, such as masks and positions, it verifies the
      policy at the module's first call instead, and that call raises the error.

    Args:
        columns: The column-parallel linear layers. Each rank keeps some of their outputs.
        row: The row-parallel linear layer. Each rank keeps the matching inputs.
        head_size: For attention, the width of a head, or the name of the attribute that holds it.
        fused: For each column that concatenates several projections, their relative widths, as in
            `{"qkv": (1, 1, 1)}`.
        sizes: Integer attributes that count heads or features. They are set to the rank's count.
        group_size: The name of the attribute that holds the number of query heads for each
            key-value head. With it, ranks can share a key-value head when there are too few.
        per_head: Parameters whose last dimension runs over the heads, such as T5's position bias.
            One that the module lacks is ignored.
        shared: Submodules that are applied to every head alike, such as a norm of the queries.
            Their gradients are summed over the ranks.
        verify: False skips the verification. Use it for a module that cannot run unsharded, such
            as one whose caller passes it a KV cache of only this rank's heads.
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
        if not isinstance(self.group_size, str | None):
            raise TypeError(f"group_size must be the name of an attribute, not {self.group_size!r}")
        if not isinstance(self.fused, Mapping):
            raise TypeError(f"fused must be a dict like {{'qkv': (1, 1, 1)}}, not {self.fused!r}")
        for name, widths in self.fused.items():
            if name not in self.columns:
                raise ValueError(f"fused names {name!r}, which is not among the columns")
            if not isinstance(widths, Sequence) or not widths or not all(map(_is_count, widths)):
                raise ValueError(f"fused[{name!r}] must be widths like (1, 1, 1), not {widths!r}")


_registry: dict[type, Sequence[Policy]] = {}


def register_policy(module_class: type[nn.Module], *policies: Policy) -> None:
    """Tells `inject_model` and `load_model` how to shard every module of a class.

    The policies replace any earlier or built-in ones. A subclass inherits them unless it defines
    its own `forward`.

    Args:
        module_class: A subclass of `torch.nn.Module`.
        *policies: One `Policy` for each region of the module.
    """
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
