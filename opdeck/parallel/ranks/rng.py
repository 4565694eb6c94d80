"""A shared and a rank-local random stream, both from a device's default generator.

Dropout on replicated activations must be the same on every rank. Dropout on a rank's own heads or
positions must be independent of the other ranks', and may draw more numbers on some ranks.

A compiled graph cannot switch streams, so there the ranks draw the same masks for their own heads.
A compiled training call raises `ValueError` if that leaves their generators in different states.
"""

import ctypes
import zlib
from typing import NamedTuple

import torch
from torch import Tensor

from opdeck.accelerator.selection import accelerator_for


def generator_of(device: torch.device) -> torch.Generator | None:
    """The device's default generator, or None while its state cannot be read or set."""
    if torch.compiler.is_compiling() or device.type == "meta":
        return None
    if device.type == "cpu":
        return torch.default_generator
    accelerator = accelerator_for(device.type)
    if accelerator is None or accelerator.is_current_stream_capturing():
        return None
    return accelerator.default_generator(device.index)


def generators_for(tensors: list[Tensor]) -> list[torch.Generator]:
    """The CPU's generator, and that of the device which the tensors are on."""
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
    """The CRC-32 of a plain tensor's bytes."""
    flat = values.detach().resolve_conj().resolve_neg().cpu().contiguous().view(-1)
    return zlib.crc32((ctypes.c_char * flat.nbytes).from_address(flat.data_ptr()))


class _SuspendedStream(NamedTuple):
    generator: torch.Generator
    device: torch.device
    shared: Tensor  # the state to return to
    seed: int  # of the local stream
    untouched: Tensor  # that stream's state before any draw


class RngStreams:
    """Megatron-LM's RNG tracker, but with no communication and no state to save.

    The local stream is seeded from the shared one, so restoring the generator, as activation
    checkpointing does, restores both.
    """

    def __init__(self, rank: int, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._suspended: _SuspendedStream | None = None

    def use_local(self, device: torch.device) -> None:
        generator, suspended = generator_of(device), self._suspended
        if generator is None or (suspended is not None and _is_in_use(suspended)):
            return
        shared = generator.get_state()
        seed = checksum(shared) * self._ranks + self._rank
        generator.manual_seed(seed)
        self._suspended = _SuspendedStream(generator, device, shared, seed, generator.get_state())

    def use_shared(self) -> None:
        if self._suspended is None or torch.compiler.is_compiling():
            return
        suspended, self._suspended = self._suspended, None
        if _is_in_use(suspended):
            was_drawn_from = not torch.equal(suspended.generator.get_state(), suspended.untouched)
            suspended.generator.set_state(suspended.shared)
            if was_drawn_from:  # advance it, so that the next local stream gets a new seed
                torch.rand(1, device=suspended.device)


def _is_in_use(suspended: _SuspendedStream) -> bool:
    """False if other code has seeded or restored the generator since the local stream began."""
    return suspended.generator.initial_seed() == suspended.seed
