"""The `quantization_config` that a saved model's `config.json` gets."""

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from opdeck.quantization.formats import compressed_tensors

VERSION = 2  # version 1 is the single file of release bcdf629
_KEY = "opdeck"
ID_KEY = "opdeck_id"  # beside the notes, where release 47f9230 ignores it
# A checkpoint has a module for each expert, where a model has stacks.
_EXPERTS = r"re:.*\.experts\.\d+\..*"


@dataclass
class Notes:
    """What opdeck needs beyond compressed-tensors' settings, under a key that others ignore."""

    version: int = VERSION
    parameters: list[str] = field(default_factory=lambda: ["weight"])  # the quantized ones' names
    ragged_group_sizes: list[int] = field(default_factory=list)  # stored as smaller groups
    unchanged_modules: list[str] = field(default_factory=list)  # float classes on such weights
    has_precise_head: bool = True
    has_original_format: bool = True  # as in `save_pretrained(save_original_format=...)`
    is_from_files: bool = True
    dtype: str | None = None
    buffer_dtypes: dict[str, str] = field(default_factory=dict)  # which `.to(dtype)` has rounded
    hidden: dict[str, Any] = field(default_factory=dict)  # the settings, if only opdeck can load

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Notes":
        stored = settings.get(_KEY, {})
        return (
            cls(**stored) if stored.get("version", VERSION) == VERSION else cls(stored["version"])
        )

    def added_to(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {**settings, _KEY: dataclasses.asdict(self)}


def describe(
    model: Any, schemes: dict[str, Any], notes: Notes, obstacle: str | None
) -> dict[str, Any]:
    """`schemes` is by module name. With an obstacle, loading without opdeck raises and shows it."""
    experts = {schemes[name]: [_EXPERTS] for name in schemes if is_expert(name)}
    targets = {s: list(patterns) for s, patterns in experts.items()}  # transformers takes the first
    for scheme, names in _by_scheme(model, schemes).items():
        prefix = rf"({re.escape(model.base_model_prefix)}\.)?" if model.base_model_prefix else ""
        targets.setdefault(scheme, []).append(f"re:{prefix}({'|'.join(names)})$")
    settings = compressed_tensors.settings_for(targets)
    if obstacle:
        notes.hidden = {"config_groups": settings["config_groups"]}
        # An unknown quant_method would only be logged, and the weights then made up.
        refusal = {"type": f"import opdeck to load: {obstacle}"}
        settings["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": refusal}}
    return notes.added_to(settings)


def is_expert(name: str) -> bool:
    return bool(re.match(_EXPERTS.removeprefix("re:"), name))


def _by_scheme(model: Any, schemes: dict[str, Any]) -> dict[Any, list[str]]:
    """Patterns for the modules' names, with any layer's number where all layers agree."""
    alike: dict[str, set[Any]] = {}
    for name in {*schemes, *dict(model.named_modules(remove_duplicate=False))}:
        alike.setdefault(_numberless(model, name), set()).add(schemes.get(name))
    patterns: dict[Any, dict[str, None]] = {}
    for name, scheme in schemes.items():
        if not is_expert(name):
            general = _numberless(model, name)
            pattern = (
                general if len(alike[general]) == 1 else re.escape(without_prefix(model, name))
            )
            patterns.setdefault(scheme, {})[pattern] = None
    return {scheme: list(each) for scheme, each in patterns.items()}


def _numberless(model: Any, name: str) -> str:
    parts: Iterable[str] = without_prefix(model, name).split(".")
    return r"\.".join(r"\d+" if part.isdigit() else re.escape(part) for part in parts)


def without_prefix(model: Any, name: str) -> str:
    """The same in the bare model and in one with any head, either of which may open a folder."""
    return name.removeprefix(f"{model.base_model_prefix}.")
