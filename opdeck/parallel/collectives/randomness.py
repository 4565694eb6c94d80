"""Two streams of random numbers from a device's default generator.

Dropout on whole values must be the same on every rank. Dropout on a rank's own heads or positions
must be independent of the others', and draws more numbers on some ranks than on others.
"""

import ctypes
import zlib
from typing import Any

import torch
from torch import Tensor

from opdeck.accelerator.selection import accelerator_for


def generator_of(device: torch.device) -> Any:
    """None where its state cannot be read or set."""
    if torch.compiler.is_compiling() or device.type == "meta":
        return None
    if device.type == "cpu":
        return torch.default_generator
    accelerator = accelerator_for(device.type)
    if accelerator is None or accelerator.is_current_stream_capturing():
        return None
    return accelerator.default_generator(device.index)


def generators_for(tensors: list[Tensor]) -> list[Any]:
    """The host's, and that of the device which the tensors are on."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    found = None if device is None else generator_of(device)
    return [torch.default_generator] if found is None else [torch.default_generator, found]


def is_unused(generator: Any) -> bool:
    """Whether nothing has been drawn since it was seeded."""
    state = generator.get_state()
    seeded = generator.manual_seed(generator.initial_seed()).get_state()
    generator.set_state(state)
    return torch.equal(state, seeded)


def checksum(values: Tensor) -> int:
    """Of the bytes of a plain tensor."""
    flat = values.detach().resolve_conj().resolve_neg().cpu().contiguous().view(-1)
    return zlib.crc32((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr()))


class Streams:
    """No message passes. Activation checkpointing restores the generator, and so both streams."""

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._aside: Any = None

    def own(self, device: torch.device) -> None:
        generator = generator_of(device)
        if generator is None or self._is_own():
            return
        common = generator.get_state()
        generator.manual_seed(seed := checksum(common) * self._ranks + self._rank)
        self._aside = generator, seed, device, common, generator.get_state()

    def common(self) -> None:
        if self._aside is None or torch.compiler.is_compiling():
            return
        if self._is_own():
            generator, _, device, common, untouched = self._aside
            was_used = not torch.equal(generator.get_state(), untouched)
            generator.set_state(common)
            if was_used:  # so that the next own stream is another
                torch.rand(1, device=device)
        self._aside = None

    def _is_own(self) -> bool:
        return self._aside is not None and self._aside[0].initial_seed() == self._aside[1]
