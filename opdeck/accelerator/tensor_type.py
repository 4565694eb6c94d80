"""Constructors like `torch.cuda.FloatTensor`, for any device."""

import torch


class DeviceTensorType:
    """The type of `Accelerator.FloatTensor` and its siblings. It can be pickled.

    Like `torch.cuda.FloatTensor`, it makes a tensor from data or from sizes, and works with
    `isinstance`. `FloatTensor(3)` has three elements, as in torch, whereas DeepSpeed's CUDA
    accelerator gives the value 3.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device

    def __call__(
        self, *args: object, device: int | str | torch.device | None = None
    ) -> torch.Tensor:
        if isinstance(device, int):
            device = torch.device(self.device.type, device)
        device = self.device if device is None else device
        if len(args) == 1 and isinstance(args[0], torch.Tensor):
            return args[0].to(device, self.dtype)
        if len(args) == 1 and not isinstance(args[0], (int, torch.Size)):
            return torch.tensor(args[0], dtype=self.dtype, device=device)
        sizes = args[0] if len(args) == 1 else args or 0
        return torch.empty(sizes, dtype=self.dtype, device=device)  # type: ignore[call-overload]

    def __instancecheck__(self, value: object) -> bool:
        return (
            isinstance(value, torch.Tensor)
            and value.dtype == self.dtype
            and value.device.type == self.device.type
        )

    def __repr__(self) -> str:
        return f"<tensor type {self.dtype} on {self.device}>"
