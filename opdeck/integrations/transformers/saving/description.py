"""The `quantization_config` that a saved model's `config.json` gets."""

import re

from transformers import PreTrainedModel

from opdeck.integrations.transformers.folders.names import without_prefix
from opdeck.integrations.transformers.folders.notes import Notes
from opdeck.quantization.formats import compressed_tensors
from opdeck.quantization.formats.compressed_tensors import Scheme
from opdeck.quantization.formats.format import Settings

# A checkpoint has a module for each expert, where a model has stacks.
_EXPERTS = r"re:.*\.experts\.\d+\..*"


def describe(
    model: PreTrainedModel, schemes: dict[str, Scheme], notes: Notes, obstacle: str | None
) -> Settings:
    """The `quantization_config` for these schemes, which are by module name.

    `obstacle` is the reason, if any, why only opdeck can load the folder. The real settings then go
    into the notes, and other loaders find an invalid scheme whose error shows that reason.
    """
    experts = {schemes[name]: [_EXPERTS] for name in schemes if is_expert(name)}
    targets = {s: list(patterns) for s, patterns in experts.items()}  # transformers takes the first
    for scheme, names in _by_scheme(model, schemes).items():
        prefix = rf"({re.escape(model.base_model_prefix)}\.)?" if model.base_model_prefix else ""
        targets.setdefault(scheme, []).append(f"re:{prefix}({'|'.join(names)})$")
    settings = compressed_tensors.settings_for(targets)
    if obstacle:
        notes.hidden = {"config_groups": settings["config_groups"]}
        # An unknown quant_method would only be logged, and the weights initialized at random.
        refusal = {"type": f"import opdeck to load: {obstacle}"}
        settings["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": refusal}}
    return notes.added_to(settings)


def is_expert(name: str) -> bool:
    return bool(re.match(_EXPERTS.removeprefix("re:"), name))


def _by_scheme(model: PreTrainedModel, schemes: dict[str, Scheme]) -> dict[Scheme, list[str]]:
    """Patterns for the modules' names, with any layer's number where all layers agree."""
    alike: dict[str, set[Scheme | None]] = {}
    for name in {*schemes, *dict(model.named_modules(remove_duplicate=False))}:
        alike.setdefault(_numberless(model, name), set()).add(schemes.get(name))
    patterns: dict[Scheme, dict[str, None]] = {}
    for name, scheme in schemes.items():
        if not is_expert(name):
            general = _numberless(model, name)
            pattern = (
                general if len(alike[general]) == 1 else re.escape(without_prefix(model, name))
            )
            patterns.setdefault(scheme, {})[pattern] = None
    return {scheme: list(each) for scheme, each in patterns.items()}


def _numberless(model: PreTrainedModel, name: str) -> str:
    parts = without_prefix(model, name).split(".")
    return r"\.".join(r"\d+" if part.isdigit() else re.escape(part) for part in parts)
