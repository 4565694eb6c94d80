"""XLA's random state, which is one number, under the names of `torch.Generator`."""

from types import ModuleType

import torch

_seeds: dict[str, int] = {}  # by device


class Generator:
    def __init__(self, runtime: ModuleType, device: str) -> None:
        self._runtime, self.device = runtime, torch.device(device)

    def manual_seed(self, seed: int) -> "Generator":
        self._runtime.set_rng_state(seed % 2**64, str(self.device))
        _seeds[str(self.device)] = seed
        return self

    def initial_seed(self) -> int:
        return _seeds.setdefault(str(self.device), self._runtime.get_rng_state(str(self.device)))

    def get_state(self) -> torch.Tensor:
        number = self._runtime.get_rng_state(str(self.device))
        # The runtime's state has a second part, which only setting the first decides.
        self._runtime.set_rng_state(number, str(self.device))
        return torch.tensor([*number.to_bytes(8, "little")], dtype=torch.uint8, device="cpu")

    def set_state(self, new_state: torch.Tensor) -> "Generator":
        if (new_state.dtype, new_state.shape) != (torch.uint8, (8,)):
            raise ValueError("this is not the random state of an XLA device, which has 8 bytes")
        self._runtime.set_rng_state(int.from_bytes(new_state.tolist(), "little"), str(self.device))
        return self
