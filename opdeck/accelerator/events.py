"""Gives a vendor's event class the constructor of `torch.cuda.Event`."""

import inspect
from functools import cache
from typing import Any

_OPTIONS = ("enable_timing", "blocking", "interprocess", "external")


@cache
def with_all_options(vendor: type[Any]) -> type[Any]:
    """`vendor` itself, or a subclass that leaves out the options which it has no use for."""
    if not inspect.isclass(vendor) or (taken := _options_of(vendor)) == _OPTIONS:
        return vendor

    def construct(
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
        **own_options: object,
    ) -> object:
        values = (enable_timing, blocking, interprocess, external)
        given = dict(zip(_OPTIONS, values, strict=True))
        return vendor(**{name: given[name] for name in taken}, **own_options)

    class EventType(type(vendor)):  # type: ignore[misc]
        """Every event is the vendor's own, as those from a stream's `record_event()` are."""

        def __call__(cls, *args: Any, **options: Any) -> object:
            return (construct if cls is adapted else super().__call__)(*args, **options)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, vendor) if cls is adapted else super().__instancecheck__(value)

        @property
        def __signature__(cls) -> inspect.Signature | None:
            return inspect.signature(construct) if cls is adapted else None

    adapted = EventType(vendor.__name__, (vendor,), {})
    return adapted


def _options_of(vendor: type[Any]) -> tuple[str, ...]:
    try:
        parameters = inspect.signature(vendor).parameters
    except ValueError:  # written in C, as `torch.Event` is, which takes these
        return _OPTIONS[:3]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return tuple(name for name in _OPTIONS if name in {*parameters, "enable_timing"})
    return tuple(name for name in _OPTIONS if name in parameters)
