"""Works out what to split, from an injection policy or from all that is known of the model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from opdeck.nn.quantized_module import QuantizedModule

from . import builtin
from .discovery import Discovery
from .experiments.probe import feed_forward_policy
from .experiments.trial import Trial
from .modules import UnknownLayout, find, is_experts, is_linear
from .policy import Policy, as_names, is_built_in, registered_policies
from .regions import Region, measure
from .transformers_plan import GATHERED, SPLIT, planned_styles, policy_from_styles
from .vocabulary import vocabulary_layers

builtin.register()

_ADVICE = "Describe it with opdeck.inject.Policy and register_policy."


@dataclass
class Plan:
    regions: list[Region] = field(default_factory=list)
    gathered: list[nn.Module] = field(default_factory=list)  # split outputs, joined at once
    split: list[nn.Module] = field(default_factory=list)  # split inputs, cut from a whole tensor
    experts: list[nn.Module] = field(default_factory=list)
    vocabulary: list[nn.Module] = field(default_factory=list)
    summed: list[tuple[nn.Module, str]] = field(default_factory=list)  # they act on every head

    @property
    def layers(self) -> set[nn.Module]:
        """All but the vocabulary's."""
        paired = (
            find(r.module, n) for r in self.regions for n in (*r.policy.columns, r.policy.row)
        )
        return {*paired, *self.gathered, *self.split, *self.experts}

    def add(self, other: "Plan") -> None:
        for name, parts in vars(other).items():
            getattr(self, name).extend(parts)


def make_plan(model: nn.Module, injection_policy: object, trial: Trial, ranks: int) -> Plan:
    """Changes nothing. Raises `UnknownLayout` rather than guess."""
    given, rows = ({}, None) if injection_policy is None else _read(model, injection_policy)
    styles = planned_styles(model)
    may_discover = bool(trial.calls) and any(hasattr(m, "main_input_name") for m in model.modules())
    plan = Plan(vocabulary=vocabulary_layers(model, trial))
    for path, module in model.named_modules():
        policies, part = given.get(module) or registered_policies(module), Plan()
        try:
            _plan_module(part, module, policies, styles.get(module, {}), rows)
        except UnknownLayout as error:
            if policies or not may_discover or not _are_plain(module, styles[module]):
                where = f"{path or 'the model'} ({type(module).__name__})"
                raise UnknownLayout(f"cannot split {where}: {error}. {_ADVICE}") from None
        else:
            plan.add(part)
        if rows is None and is_experts(module) and module not in trial.read:
            plan.experts.append(module)
    if may_discover:
        discovery = Discovery(model, trial, ranks, plan.layers | set(plan.vocabulary))
        found = discovery.regions()
        plan.regions += [r for r in found if rows is None or find(r.module, r.policy.row) in rows]
        plan.gathered += discovery.lone_layers() if rows is None else ()
    if rows:
        _plan_remaining_rows(model, plan, rows)
    if not plan.layers:
        raise UnknownLayout(
            f"cannot split {type(model).__name__}: no base_model_tp_plan and no policy "
            f"fits any of its modules. {_ADVICE}"
        )
    return plan


def _are_plain(module: nn.Module, names: Iterable[str]) -> bool:
    """A model that is quantized already should say so, and not be split only here and there."""
    return not any(isinstance(find(module, name), QuantizedModule) for name in names)


def _plan_module(
    plan: Plan,
    module: nn.Module,
    policies: Sequence[Policy],
    styles: dict[str, str],
    rows: dict[Any, str] | None,
) -> None:
    def wanted(*names: str) -> bool:
        return rows is None or any(find(module, name) in rows for name in names)

    # What is known of transformers' classes need not hold for a subclass or a replacement.
    is_trusted = type(module).__module__.startswith("transformers.") and all(
        map(is_built_in, policies)
    )
    if not policies and styles and wanted(*styles):
        policy = policy_from_styles(module, styles)
        policies = [policy] if policy else []
        for name, style in styles.items():
            if style in GATHERED + SPLIT:
                if not is_linear(layer := find(module, name)):
                    raise UnknownLayout(f"{name} is a {type(layer).__name__}, not an nn.Linear")
                (plan.gathered if style in GATHERED else plan.split).append(layer)
    regions = (measure(module, policy) for policy in policies if wanted(policy.row))
    plan.regions += [replace(region, is_trusted=is_trusted) for region in regions]


def _plan_remaining_rows(model: nn.Module, plan: Plan, rows: dict[Any, str]) -> None:
    """A row that no policy covers is accepted only at the end of a plain feed-forward module."""
    covered = {*plan.split, *(find(region.module, region.policy.row) for region in plan.regions)}
    for row, path in rows.items():
        if row not in covered:
            parent_path, _, name = path.rpartition(".")
            parent = model.get_submodule(parent_path)
            policy = feed_forward_policy(parent, name)
            if policy is None:
                raise UnknownLayout(
                    f"cannot split {path} by rows: opdeck does not know the layout of the "
                    f"{type(parent).__name__} that leads up to it. {_ADVICE}"
                )
            plan.regions.append(measure(parent, policy))


def _read(
    model: nn.Module, injection_policy: object
) -> tuple[dict[nn.Module, Sequence[Policy]], dict[Any, str]]:
    """The policies given outright, by module; and the path of every row-parallel layer named."""
    if not isinstance(injection_policy, Mapping):
        raise TypeError(
            "injection_policy must be a dict such as {Block: ('attention.out', 'mlp.down')}, "
            f"not {injection_policy!r}"
        )
    if not injection_policy:
        raise ValueError("injection_policy is empty; leave it out to have the plan worked out")
    given: dict[nn.Module, Sequence[Policy]] = {}
    rows: dict[Any, str] = {}
    for cls, value in injection_policy.items():
        if not isinstance(cls, type):
            raise TypeError(f"the keys of injection_policy must be module classes, not {cls!r}")
        blocks: dict[str, Any] = {p: m for p, m in model.named_modules() if isinstance(m, cls)}
        if not blocks:
            raise ValueError(f"injection_policy matches nothing: the model has no {cls.__name__}")
        values = value if isinstance(value, tuple | list) else [value]
        if not values:
            raise ValueError(f"injection_policy names no layer of {cls.__name__}")
        if all(isinstance(item, Policy) for item in values):
            given.update(dict.fromkeys(blocks.values(), values))
            for policy in values:
                rows.update(_rows_named(blocks, policy.row, exactly=True))
        else:
            for name in as_names(value, f"injection_policy[{cls.__name__}]"):
                rows.update(_rows_named(blocks, name.lstrip("."), exactly=False))
    return given, rows


def _rows_named(blocks: Mapping[str, nn.Module], name: str, exactly: bool) -> dict[Any, str]:
    found = {
        layer: f"{prefix}.{path}".lstrip(".")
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
    return (
        (path, module) for path, module in block.named_modules() if path and not module._modules
    )
