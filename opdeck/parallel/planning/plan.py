"""Decides what to shard.

For each module the first of these applies: the caller's `injection_policy`, a registered policy, a
built-in policy, the model's own plan. `Discovery` then searches what they leave unsharded.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from torch import nn

from opdeck.nn.layers import is_quantized

from .discovery import Discovery
from .feed_forward import feed_forward_policy
from .injection_policy import Selection, read_injection_policy
from .library import Declaration, model_library
from .modules import UnknownLayout, find, is_experts, is_linear
from .policy import Policy, registered_policies
from .regions import Region, make_region
from .tracing.trace import Trace
from .vocabulary import vocabulary_layers

_ADVICE = "Describe it with opdeck.parallel.Policy and register_policy."
_QUANTIZED_ADVICE = "Give tp_size to the call of load_model or inject_model that quantizes it."


@dataclass
class Plan:
    regions: list[Region] = field(default_factory=list)  # column-parallel layers, then a row
    gathered: list[nn.Module] = field(default_factory=list)  # lone columns, which all-gather
    split: list[nn.Module] = field(default_factory=list)  # lone rows, which split a whole input
    experts: list[nn.Module] = field(default_factory=list)
    vocabulary: list[nn.Module] = field(default_factory=list)
    # Replicated parameters that act on every head, so that their gradients need an all-reduce.
    summed: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def layers(self) -> set[nn.Module]:
        """All the sharded layers, except the embeddings and the output head."""
        paired = (find(r.module, name) for r in self.regions for name in r.layer_names)
        return {*paired, *self.gathered, *self.split, *self.experts}


def make_plan(model: nn.Module, injection_policy: object, trace: Trace, ranks: int) -> Plan:
    """Plans without changing the model. It raises `UnknownLayout` rather than guess."""
    library, selection = model_library(), read_injection_policy(model, injection_policy)
    declarations = library.declarations(model)
    blocks = library.blocks(model) if trace.calls else None
    plan = Plan(vocabulary=vocabulary_layers(model, trace))
    for path, module in model.named_modules():
        policies, is_trusted = _policies_of(module, selection)
        try:
            if policies:
                plan.regions += _regions(module, policies, selection, is_trusted)
            elif module in declarations:
                _follow_declaration(plan, module, declarations[module], selection, is_trusted)
        except UnknownLayout as error:
            # A model that is quantized already should say so, and not be sharded only in part.
            if policies or blocks is None or _has_quantized(module, declarations[module].layers):
                where = f"{path or 'the model'} ({type(module).__name__})"
                advice = _QUANTIZED_ADVICE if any(map(is_quantized, module.modules())) else _ADVICE
                raise UnknownLayout(f"cannot shard {where}: {error}. {advice}") from None
        if selection.is_everything and is_experts(module) and module not in trace.read:
            plan.experts.append(module)
    if blocks is not None:
        discovery = Discovery(model, blocks, trace, ranks, plan.layers | set(plan.vocabulary))
        plan.regions += [r for r in discovery.regions() if selection.has(r.module, r.policy.row)]
        if selection.is_everything:
            plan.gathered += discovery.lone_layers()
    _plan_remaining_rows(model, plan, selection)
    if not plan.layers:
        raise UnknownLayout(
            f"cannot shard {type(model).__name__}: it has no plan of its own, and no policy "
            f"fits any of its modules. {_ADVICE}"
        )
    return plan


def _policies_of(module: nn.Module, selection: Selection) -> tuple[Sequence[Policy], bool]:
    """The module's policies, and whether they come from its own library and so are trusted."""
    if given := selection.policies.get(module):
        return given, False
    library = model_library()
    is_own = library.is_own_class(type(module))
    for kind in type(module).__mro__:
        if registered := registered_policies(kind):
            return registered, False
        if built_in := library.built_in_policy(kind, module):
            return [built_in], is_own
        if "forward" in vars(kind):  # what is known of its base classes no longer holds
            break
    return (), is_own


def _regions(
    module: nn.Module, policies: Iterable[Policy], selection: Selection, is_trusted: bool
) -> list[Region]:
    selected = (policy for policy in policies if selection.has(module, policy.row))
    return [replace(make_region(module, policy), is_trusted=is_trusted) for policy in selected]


def _follow_declaration(
    plan: Plan, module: nn.Module, declared: Declaration, selection: Selection, is_trusted: bool
) -> None:
    """Adds the whole declaration to the plan, or raises and adds nothing."""
    if not any(selection.has(module, name) for name in declared.layers):
        return
    policy = declared.policy()
    for name in (*declared.gathered, *declared.split):
        if not is_linear(layer := find(module, name)):
            raise UnknownLayout(f"{name} is a {type(layer).__name__}, not an nn.Linear")
    if policy is not None:
        plan.regions += _regions(module, [policy], selection, is_trusted)
    plan.gathered += [find(module, name) for name in declared.gathered]
    plan.split += [find(module, name) for name in declared.split]


def _has_quantized(module: nn.Module, names: Iterable[str]) -> bool:
    return any(is_quantized(module.get_submodule(name)) for name in names)


def _plan_remaining_rows(model: nn.Module, plan: Plan, selection: Selection) -> None:
    """A row that no policy covers is accepted only at the end of a plain feed-forward module."""
    covered = {*plan.split, *(find(region.module, region.policy.row) for region in plan.regions)}
    for row, path in selection.rows.items():
        if row not in covered:
            parent_path, _, name = path.rpartition(".")
            parent = model.get_submodule(parent_path)
            policy = feed_forward_policy(parent, name)
            if policy is None:
                raise UnknownLayout(
                    f"cannot shard {path} by rows: opdeck does not know the layout of the "
                    f"{type(parent).__name__} that leads up to it. {_ADVICE}"
                )
            plan.regions.append(make_region(parent, policy))
