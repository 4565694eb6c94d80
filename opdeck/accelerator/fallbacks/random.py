"""A default generator for a device whose module has no `default_generators`."""

from collections.abc import Callable
from functools import cache

import torch

from opdeck._utils.torch_internals import without_modes

from ..abstract import Accelerator


class ModuleGenerator:
    """A module's seeding and state functions, under the names of `torch.Generator`."""

    def __init__(
        self,
        accelerator: Accelerator,
        index: int,
        has: Callable[[str], bool],
        function: Callable[[str], Callable[..., int]],
    ) -> None:
        self._accelerator, self._index = accelerator, index
        self._has, self._function = has, function
        self.device = accelerator.device(index)

    def manual_seed(self, seed: int) -> "ModuleGenerator":
        # torch asks a module only for manual_seed_all, which does as well for a lone device.
        seeds_all = not self._has("manual_seed") and self._accelerator.device_count() == 1
        with self._accelerator.use_device(self._index):
            self._function("manual_seed_all" if seeds_all else "manual_seed")(seed)
        return self

    def initial_seed(self) -> int:
        with self._accelerator.use_device(self._index):
            return self._function("initial_seed")()

    def get_state(self) -> torch.Tensor:
        return self._accelerator.get_rng_state(self._index)

    def set_state(self, new_state: torch.Tensor) -> "ModuleGenerator":
        self._accelerator.set_rng_state(new_state, self._index)
        return self


@cache
def draws_on_the_host(device: torch.device) -> bool:
    """Whether the device's random operators use the CPU's generator, whose state is kept."""
    with without_modes(), torch.random.fork_rng([], device_type="cpu"):
        before = torch.get_rng_state()
        torch.rand(1, device=device).cpu()
        return not torch.equal(before, torch.get_rng_state())
