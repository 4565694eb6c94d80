"""Some of transformers' models zero a padding row even after loading it, unless it is marked."""

from torch import Tensor


def extension(view: Tensor) -> None:
    view._is_hf_initialized = True  # type: ignore[attr-defined]
