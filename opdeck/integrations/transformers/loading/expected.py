"""The shapes and dtypes that a model's tensors should have, recorded before any is loaded."""

import re
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from opdeck.nn.layers import is_adopted, is_transposed, matrix_names


def tie_early(model: PreTrainedModel) -> None:
    """Ties the empty model's weights.

    Planning needs that, and `tie_weights` is off during a load.
    """
    for target, source in model.all_tied_weights_keys.items():
        owner, _, name = target.rpartition(".")
        setattr(model.get_submodule(owner), name, model.get_parameter_or_buffer(source))


def kept_in_fp32(model: PreTrainedModel) -> Callable[[str], bool]:
    """A predicate for the tensor names that transformers loads in fp32, whatever the dtype."""
    plan = model._get_dtype_plan(model.config.dtype)
    patterns = [re.compile(name.replace("*", ".*")) for name in plan]
    return lambda name: any(pattern.search(name) for pattern in patterns)


class Expected:
    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._tensors = {
            n: (t.shape, t.dtype)
            for n, t in model.state_dict().items()
            if isinstance(t, torch.Tensor)
        }
        self._transposed = {module for module in model.modules() if is_transposed(module)}
        self._is_kept_in_fp32 = kept_in_fp32(model)

    def shape(self, name: str) -> torch.Size:
        return self._tensors[name][0]

    def dtype(self, name: str) -> torch.dtype:
        return torch.float32 if self._is_kept_in_fp32(name) else self._tensors[name][1]

    def check_shapes(self, source: object) -> None:
        """With a quantizer, transformers checks only some shapes."""
        for path, module in self._model.named_modules():
            was_transposed = module in self._transposed and is_adopted(module)
            for key, tensor in module.named_parameters(recurse=False):
                found = list(tensor.shape)
                if was_transposed and key in matrix_names(module):
                    found[-2], found[-1] = found[-1], found[-2]
                name = f"{path}.{key}".lstrip(".")
                if name in self._tensors and found != (wanted := list(self._tensors[name][0])):
                    raise ValueError(
                        f"{source}: {name} has shape {found}, but its model needs {wanted}"
                    )
