"""What a graph capture forbids the whole process, by the rules of CUDA and of torch before 2.13."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import NoReturn

import torch


@dataclass
class Capture:
    stream_id: int
    device_index: int
    is_global: bool  # its error mode
    thread: int = field(default_factory=threading.get_ident)
    broken_by: str | None = None

    @property
    def is_this_threads(self) -> bool:
        return self.thread == threading.get_ident()

    def fail(self, what: str) -> NoReturn:
        """The call fails, and so will the capture."""
        self.broken_by = self.broken_by or what
        raise RuntimeError(f"{what} during a graph capture")


active: Capture | None = None


def check_unsafe_call(what: str) -> None:
    if (capture := active) and (capture.is_this_threads or capture.is_global):
        capture.fail(what)


def check_device_wait(device_index: int) -> None:
    """Fails in any error mode, since it would wait for the capturing stream too."""
    if (capture := active) and capture.device_index == device_index:
        capture.fail("no thread can wait for the whole device")


def check_launch(stream_id: int) -> None:
    if (capture := active) and capture.stream_id == stream_id and not capture.is_this_threads:
        capture.fail("another thread cannot use the capturing stream")


@dataclass
class Claim:
    """Whether a graph has taken a generator's state over. Only a successful capture ends that."""

    is_held: bool = False


class Generator(torch.Generator):
    """A device's generator. Its `graphsafe` methods switch the claim and keep the state."""

    def __init__(self, claim: Claim | None = None) -> None:
        self.claim = claim or Claim()

    def __new__(cls, claim: Claim | None = None) -> Generator:
        return super().__new__(cls)

    def clone_state(self) -> Generator:
        return self._with(Claim())

    def graphsafe_get_state(self) -> Generator:
        return self._with(self.claim)

    def graphsafe_set_state(self, state: torch.Generator) -> Generator:
        if not isinstance(state, Generator):
            raise TypeError(f"expected a sim generator, not {state!r}")
        self.claim = state.claim
        return self

    def check_draw(self) -> None:
        is_captured = active is not None and active.is_this_threads
        if self.claim.is_held and not is_captured:
            raise RuntimeError("a graph capture holds the device's generator")
        if is_captured and not self.claim.is_held:
            raise RuntimeError("this graph capture does not hold the device's generator")

    def _with(self, claim: Claim) -> Generator:
        copy = Generator(claim)
        copy.set_state(self.get_state())
        return copy
