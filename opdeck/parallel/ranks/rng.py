"""Two streams of random numbers from a device's default generator.

Dropout on whole values must be the same on every rank. Dropout on a rank's own heads or positions
must be independent of the others', and draws more numbers on some ranks than on others.
"""

import ctypes
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck.accelerator.selection import accelerator_for


def generator_of(device: torch.device) -> torch.Generator | None:
    """None where its state cannot be read or set."""
    if torch.compiler.is_compiling() or device.type == "meta":
        return None
    if device.type == "cpu":
        return torch.default_generator
    accelerator = accelerator_for(device.type)
    if accelerator is None or accelerator.is_current_stream_capturing():
        return None
    return accelerator.default_generator(device.index)


def generators_for(tensors: list[Tensor]) -> list[torch.Generator]:
    """The host's, and that of the device which the tensors are on."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    found = None if device is None else generator_of(device)
    return [torch.default_generator] if found is None else [torch.default_generator, found]


def is_unused(generator: torch.Generator) -> bool:
    """Whether nothing has been drawn since it was seeded."""
    state = generator.get_state()
    seeded = generator.manual_seed(generator.initial_seed()).get_state()
    generator.set_state(state)
    return torch.equal(state, seeded)


def checksum(values: Tensor) -> int:
    """Of the bytes of a plain tensor."""
    flat = values.detach().resolve_conj().resolve_neg().cpu().contiguous().view(-1)
    return zlib.crc32((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr()))


class _SetAside(NamedTuple):
    generator: torch.Generator
    device: torch.device
    common: Tensor  # the state to return to
    seed: int  # of the rank's own stream
    untouched: Tensor  # that stream's state before any draw


class RngStreams:
    """Megatron's RNG tracker, with no message and no state to save.

    A rank's own stream is seeded from the common one, so restoring the generator, as activation
    checkpointing does, restores both.
    """

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._aside: _SetAside | None = None

    def use_own(self, device: torch.device) -> None:
        generator, aside = generator_of(device), self._aside
        if generator is None or (aside is not None and _is_in_use(aside)):
            return
        common = generator.get_state()
        generator.manual_seed(seed := checksum(common) * self._ranks + self._rank)
        self._aside = _SetAside(generator, device, common, seed, generator.get_state())

    def use_common(self) -> None:
        if self._aside is None or torch.compiler.is_compiling():
            return
        aside, self._aside = self._aside, None
        if _is_in_use(aside):
            was_drawn_from = not torch.equal(aside.generator.get_state(), aside.untouched)
            aside.generator.set_state(aside.common)
            if was_drawn_from:  # so that the next own stream is another
                torch.rand(1, device=aside.device)


def _is_in_use(aside: _SetAside) -> bool:
    """Not if other code has seeded or restored the generator since."""
    return aside.generator.initial_seed() == aside.seed
