"""Reads transformers' `base_model_tp_plan`, which gives a style to each layer."""

import re
from functools import partial

from torch import nn

from opdeck.parallel import Policy
from opdeck.parallel.planning.feed_forward import feed_forward_policy
from opdeck.parallel.planning.library import Declaration
from opdeck.parallel.planning.modules import UnknownLayout, find, is_experts, join_path

from .candidates import GROUP_SIZE

# Layers of these styles take and give whole tensors, so each stands alone.
_GATHERED = ("colwise_gather_output", "colwise_rep")
_SPLIT = ("rowwise_split_input", "rowwise_rep")
_SHARED = "replicated_with_grad_allreduce"
_IGNORED = ("embedding_rowwise", "replicate")  # the vocabulary is planned for all models alike

_HEAD_SIZES = ("head_dim", "head_size")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "num_key_value_heads")


def declarations(model: nn.Module) -> dict[nn.Module, Declaration]:
    return {
        module: Declaration(
            layers=list(styles),
            gathered=[name for name, style in styles.items() if style in _GATHERED],
            split=[name for name, style in styles.items() if style in _SPLIT],
            policy=partial(_policy, module, styles),
        )
        for module, styles in _styles(model).items()
    }


def _styles(model: nn.Module) -> dict[nn.Module, dict[str, str]]:
    """For each module that has children in a plan, their styles by name."""
    styles: dict[nn.Module, dict[str, str]] = {}
    for base in model.modules():
        plan = find(base, "config.base_model_tp_plan")
        if not plan or getattr(base, "base_model", None) is not base:
            continue
        for path, parent in base.named_modules():
            for name, child in parent.named_children():
                full = join_path(path, name)
                style = plan.get(full) or plan.get(re.sub(r"\b\d+\b", "*", full))
                if style and style not in _IGNORED and not is_experts(child):
                    styles.setdefault(parent, {})[name] = style
    return styles


def _policy(module: nn.Module, styles: dict[str, str]) -> Policy | None:
    """The region from the module's `colwise` children to its `rowwise` one, if it has any."""
    named: dict[str, list[str]] = {"colwise": [], "rowwise": [], _SHARED: []}
    for name, style in styles.items():
        if style in named:
            named[style].append(name)
        elif style not in _GATHERED + _SPLIT:
            raise UnknownLayout(f"its plan gives {name} the style {style!r}, which opdeck lacks")
    columns, rows, shared = named.values()
    if not columns and not rows:
        return None
    if len(rows) != 1 or len(columns + rows + shared) != len(styles):
        raise UnknownLayout("its plan does not lead from column-wise layers to one row-wise layer")
    for name, _ in module.named_parameters():
        if name.partition(".")[0] not in styles:
            raise UnknownLayout(f"its plan does not say what becomes of {name}")

    head_size = next((name for name in _HEAD_SIZES if find(module, name)), None)
    if head_size is None:
        if policy := feed_forward_policy(module, rows[0]):
            return policy
        raise UnknownLayout("it has no head size, and does not treat each hidden feature alone")
    if len(columns) < 3:
        raise UnknownLayout("its plan does not say how the fused projection is laid out")
    return Policy(
        columns=columns,
        row=rows[0],
        head_size=head_size,
        sizes=[name for name in _HEAD_COUNTS if find(module, name)],
        group_size=GROUP_SIZE if find(module, GROUP_SIZE) else None,
        shared=shared,
    )
