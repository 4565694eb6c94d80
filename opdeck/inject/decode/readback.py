"""Brings a step's results to the host while the device works on the next step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from opdeck.accelerator import Accelerator
from opdeck.accelerator.events import HostEvent
from opdeck.accelerator.selection import accelerator_for


class Readback:
    """Copies tensors to the host, and waits only for the work that was launched before the copy."""

    def __init__(self, accelerator: Accelerator, device: torch.device) -> None:
        self._accelerator, self._device = accelerator, device
        self._can_pin = accelerator.supports("pinned_memory")

    @classmethod
    def on(cls, device: torch.device) -> "Readback | None":
        """Returns None where the host can only synchronize with the whole device."""
        if (accelerator := accelerator_for(device.type)) is None:
            return None
        has_events = accelerator.supports("concurrent_streams") or not issubclass(
            accelerator.Event, HostEvent
        )
        return cls(accelerator, device) if has_events or accelerator.traits.compiles_steps else None

    def start(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        """Starts the copies. Returns a function that waits for them and returns them."""
        accelerator = self._accelerator
        if accelerator.traits.compiles_steps:  # there a read waits for its own tensor alone
            return lambda: [tensor.cpu() for tensor in tensors]
        copies, event = list(map(self._start_copy, tensors)), accelerator.Event()
        event.record(accelerator.current_stream(self._device.index))

        def finish() -> list[Tensor]:
            event.synchronize()
            return copies

        return finish

    def _start_copy(self, tensor: Tensor) -> Tensor:
        if self._can_pin:
            return tensor.to("cpu", non_blocking=True)
        return torch.empty_like(tensor, device="cpu").copy_(tensor, non_blocking=True)
