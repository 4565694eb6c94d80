"""Seeds and generator states."""

from abc import abstractmethod
from collections.abc import Iterable
from types import ModuleType

import torch
from torch.types import Device

from .devices import DeviceMembers


class RandomMembers(DeviceMembers):
    @abstractmethod
    def default_generator(self, device_index: int | None = None) -> torch.Generator:
        """The generator that the device's random operators use by default."""

    def random(self) -> ModuleType:
        return torch.random

    def get_rng_state(self, device_index: Device = None, *, device: Device = None) -> torch.Tensor:
        if device_index is not None or device is not None:
            device_index = self._index(device_index, device)
        return self.default_generator(device_index).get_state()

    def set_rng_state(
        self, new_state: torch.Tensor, device_index: Device = None, *, device: Device = None
    ) -> None:
        if device_index is not None or device is not None:
            device_index = self._index(device_index, device)
        self.default_generator(device_index).set_state(new_state)

    def get_rng_state_all(self) -> list[torch.Tensor]:
        return [self.get_rng_state(index) for index in self._generator_indices()]

    def set_rng_state_all(self, new_states: Iterable[torch.Tensor]) -> None:
        states, indices = list(new_states), self._generator_indices()
        if len(states) > len(indices):
            raise ValueError(f"there are {len(states)} states for {len(indices)} generators")
        for index, state in zip(indices, states, strict=False):
            self.set_rng_state(state, index)

    def _generator_indices(self) -> range:
        """A backend whose devices have no index has one generator, whatever its count."""
        return range(1 if self.device(0).index is None else self.device_count())

    def manual_seed(self, seed: int) -> None:
        """Seed the current device's generator."""
        self.default_generator().manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        """Seed every device's generator."""
        for index in range(self.device_count()):
            self.default_generator(index).manual_seed(seed)

    def initial_seed(self) -> int:
        return self.default_generator().initial_seed()
