"""Events with the constructor of `torch.cuda.Event`: the host's, and those of a device's module."""

from __future__ import annotations

import inspect
import time
from functools import cache
from inspect import Parameter
from typing import Any

import torch

_OPTIONS = ("enable_timing", "blocking", "interprocess", "external")
_SIGNATURE = inspect.Signature(
    [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=False) for name in _OPTIONS]
)


class HostEvent:
    """The CPU's event, with the interface of `torch.cuda.Event`. It can be pickled.

    Work on the CPU is done when its call returns, so the event only reads the host's clock.
    """

    def __init__(
        self,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> None:
        self.enable_timing = enable_timing
        self._time: float | None = None

    def record(self, stream: object = None) -> None:
        self._time = time.perf_counter()

    def wait(self, stream: object = None) -> None:
        """Nothing is pending."""

    def synchronize(self) -> None:
        """Nothing is pending."""

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: HostEvent) -> float:
        """Milliseconds from this event to `end_event`."""
        if not (self.enable_timing and end_event.enable_timing):
            raise RuntimeError("both events must be made with enable_timing=True")
        if self._time is None or end_event._time is None:
            raise RuntimeError("both events must be recorded before elapsed_time()")
        return (end_event._time - self._time) * 1000


@cache
def with_all_options(vendor: type[Any]) -> type[Any]:
    """Adapts a vendor's event class that takes only the first few of CUDA's options.

    The result accepts all of them, and drops those that the vendor lacks. A class with any other
    signature is returned unchanged, since the meaning of its arguments is unknown.
    """
    taken = _parameters_of(vendor)
    if taken is None or taken == _OPTIONS or taken != _OPTIONS[: len(taken)]:
        return vendor
    lacking = _OPTIONS[len(taken) :]

    class EventType(type(vendor)):  # type: ignore[misc]
        """Every event is the vendor's own, as those from a stream's `record_event()` are."""

        def __call__(cls, *args: Any, **options: Any) -> object:
            if cls is not adapted:
                return super().__call__(*args, **options)
            given = {**dict(zip(_OPTIONS, args, strict=False)), **options}
            return vendor(**{name: value for name, value in given.items() if name not in lacking})

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, vendor) if cls is adapted else super().__instancecheck__(value)

        @property
        def __signature__(cls) -> inspect.Signature | None:
            return _SIGNATURE if cls is adapted else None

    adapted = EventType(vendor.__name__, (vendor,), {})
    return adapted


def _parameters_of(vendor: type[Any]) -> tuple[str, ...] | None:
    if vendor is torch.Event:  # written in C, with no signature to read
        return _OPTIONS[:3]
    try:
        return tuple(inspect.signature(vendor).parameters) if inspect.isclass(vendor) else None
    except ValueError:  # written in C too
        return None
