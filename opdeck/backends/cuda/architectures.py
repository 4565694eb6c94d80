"""Whether torch was built with code for a card. Launching a kernel to find out may crash ROCm."""

import os
import re

import torch


def missing_code(index: int) -> str | None:
    """Why torch cannot run on that device, if it cannot."""
    built = torch.cuda.get_arch_list()
    if torch.version.hip:
        card = torch.cuda.get_device_properties(index).gcnArchName.partition(":")[0]
        names = [card, *_overriding_names()]
        runs = any(_amd_code_runs(code, name) for code in built for name in names)
        advice = "Install a build that supports it, or set HSA_OVERRIDE_GFX_VERSION"
    else:
        major, minor = torch.cuda.get_device_capability(index)
        card = f"sm_{major}{minor}"
        runs = any(_nvidia_code_runs(code, 10 * major + minor) for code in built)
        advice = "Install a build that supports it"
    if runs or not built:
        return None
    return (
        f"cuda:{index} is {card}, for which torch {torch.__version__} has no code "
        f"(only for {', '.join(built)}). {advice}"
    )


def _nvidia_code_runs(code: str, card: int) -> bool:
    """The driver compiles PTX for any later card, and machine code runs within its major version.

    The suffix "a" ties either to one card, and "f" to one major version.
    """
    if not (match := re.fullmatch(r"(sm|compute)_(\d+)([af]?)", code)):
        return True  # a kind of code that we do not know
    kind, oldest, suffix = match[1], int(match[2]), match[3]
    if suffix == "a":
        return card == oldest
    is_portable = kind == "compute" and not suffix
    return card >= oldest and (is_portable or card // 10 == oldest // 10)


def _amd_code_runs(code: str, card: str) -> bool:
    """A name ends in a digit each for the minor version and the stepping."""
    code = code.partition(":")[0]
    if match := re.fullmatch(r"gfx(\d+)(?:-(\w))?-generic", code):
        return re.fullmatch(f"gfx{match[1]}{match[2] or '.'}.", card) is not None
    return code == card or not code.startswith("gfx")  # SPIR-V is compiled for any card


def _overriding_names() -> list[str]:
    """The runtime takes a card for the version that such a variable gives, as in "10.3.0"."""
    values = (v for name, v in os.environ.items() if name.startswith("HSA_OVERRIDE_GFX_VERSION"))
    versions = filter(None, (re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", value) for value in values))
    return [f"gfx{version[1]}{int(version[2]):x}{int(version[3]):x}" for version in versions]
