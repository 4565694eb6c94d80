"""Rejects misspelt names in a backend or an op, which would silently leave a kernel unused.

This runs when a kernel is chosen and not at start-up, since it may have to import every op.
"""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from opdeck._utils.errors import tolerating
from opdeck._utils.text import nearest, unknown
from opdeck.op_builder.build.modules import PythonModule
from opdeck.op_builder.contract.declaration import DEFINED, Declaration
from opdeck.op_builder.contract.kernel import REFERENCE, KernelError
from opdeck.op_builder.contract.target import WEIGHT_PACKINGS
from opdeck.op_builder.contract.technology import Technology

from .discovery import discover
from .technologies import own_technologies, technologies_of

# The similarity to a known name, from 0 to 1, above which a name is taken for a misspelling of it.
_ALIKE, _ALIKE_AS_A_MODULE = 0.75, 0.9


def check_names(builder: Declaration) -> None:
    target = builder.target
    _check_technologies(builder)
    _check_kernels(f"{target.name}'s kernels", target.kernels)
    if not builder.is_built_in():
        own = [kind() for kind in own_technologies().values()]
        _check_sources(builder, [*own, *technologies_of(target)])


def _check_kernels(whose: str, kernels: Mapping[str, object]) -> None:
    _check_op_names(whose, kernels)
    for op, functions in kernels.items():
        if not isinstance(functions, Mapping):
            raise KernelError(f"{whose} must map {op!r} to a dict of functions by operator name")
        builders = [each for each in list(DEFINED.values()) if op == each.NAME]
        known = [name for each in builders for name in each.kernel_operators]
        for name in functions:
            if known and name not in known:
                raise KernelError(f"{whose} name {unknown(name, f'operator of {op}', known)}")


def _check_op_names(whose: str, names: Collection[str]) -> None:
    """A backend may serve an op that is not installed here, so only near misses are refused."""
    if all(name in _defined_ops() for name in names):
        return
    _, broken = discover()
    ops = _defined_ops()
    unserved = [op for op in ops if op not in names]
    classes = {op.__name__: op.NAME for op in list(DEFINED.values())}
    for name in names:
        if name in ops or name in broken:
            continue
        if name in classes:
            raise KernelError(
                f"{whose} name the class {name}. Use its op's name, {classes[name]!r}"
            )
        if nearest(name, unserved, _ALIKE):
            raise KernelError(f"{whose} name {unknown(name, 'op', ops)}")


def _defined_ops() -> list[str]:
    return sorted({op.NAME for op in list(DEFINED.values())})


def _reject_strings(whose: str, *values: object) -> None:
    """`("a.cpp")` lacks its comma, and would be read letter by letter."""
    for value in values:
        if isinstance(value, str):
            raise KernelError(f"{whose} must be a tuple, such as {(value,)}")


def _check_technologies(builder: Declaration) -> None:
    whose, names = f"{builder.target.name}'s technologies", [*own_technologies(), REFERENCE]
    for entry in builder.target.technologies:
        if isinstance(entry, Technology):
            _check_technology(entry)
        elif not isinstance(entry, str):
            raise KernelError(
                f"{whose} hold {entry!r}, which is neither a name nor a Technology instance"
            )
        elif entry not in names and not _names_a_kernel_module(entry, builder):
            raise KernelError(
                f"{whose} name {unknown(entry, 'technology', names)}, a Technology instance, or "
                "the NAME of an op's NAME_kernel.py"
            )


def _check_technology(technology: Technology) -> None:
    kind = type(technology).__name__
    if not str(getattr(technology, "name", "")).isidentifier() or technology.name == REFERENCE:
        raise KernelError(f"{kind} needs a name of its own that is a valid identifier")
    if technology.weight_packing not in (None, *WEIGHT_PACKINGS):
        problem = unknown(technology.weight_packing, "packing", WEIGHT_PACKINGS)
        raise KernelError(f"{kind}'s weight_packing is {problem}")
    _reject_strings(f"{kind}'s suffixes", technology.suffixes)
    _reject_strings(f"{kind}'s include_dirs", technology.include_dirs)
    if not isinstance(technology.sources, Mapping):
        raise KernelError(f"{kind}'s sources must be a dict of tuples by op name")
    _reject_strings(f"{kind}'s sources for an op", *technology.sources.values())
    _check_op_names(f"{kind}'s sources", technology.sources)


def _names_a_kernel_module(technology: str, builder: Declaration) -> bool:
    if not technology.isidentifier():
        return False
    if builder.kernel_module(technology):
        return True
    discover()
    return any(op.kernel_module(technology) for op in list(DEFINED.values()))


def _check_sources(builder: Declaration, technologies: list[Technology]) -> None:
    """An op may have sources for a plugin that is not here, so only near misses are refused."""
    groups = builder.sources.values() if isinstance(builder.sources, Mapping) else [builder.sources]
    _reject_strings(f"the sources of op {builder.NAME!r}", *groups)
    unused = []
    for technology in technologies:
        with tolerating(Exception):  # a plugin's failure is reported with its kernel
            if not technology.sources_for(builder):
                unused.append(technology)
    if isinstance(builder.sources, Mapping):
        names = [technology.name for technology in technologies]
        for name in builder.sources.keys() - names:
            if not name.isidentifier() or nearest(name, (t.name for t in unused), _ALIKE):
                problem = unknown(name, "technology", dict.fromkeys(names))
                raise KernelError(f"op {builder.NAME!r} has sources for {problem}")
    else:
        taken = tuple(suffix for technology in technologies for suffix in technology.suffixes)
        usual = [technology.suffixes[0] for technology in unused if technology.suffixes]
        unclaimed = [Path(source) for source in builder.sources if not source.endswith(taken)]
        _reject_near_misses(builder, {path.suffix: path.name for path in unclaimed}, usual, _ALIKE)
    modules = [f"{t.name}_kernel" for t in unused if isinstance(t, PythonModule)]
    files = {path.stem: path.name for path in builder.folder.glob("*.py")}
    _reject_near_misses(builder, files, modules, _ALIKE_AS_A_MODULE)


def _reject_near_misses(
    builder: Declaration, files: Mapping[str, str], known: Iterable[str], cutoff: float
) -> None:
    """`files` maps the part of each file name that is compared with `known` to the whole name."""
    for part, name in files.items():
        if meant := nearest(part, known, cutoff):
            raise KernelError(
                f"no technology takes {name} of op {builder.NAME!r}. "
                f"Did you mean {name.replace(part, meant)!r}?"
            )
