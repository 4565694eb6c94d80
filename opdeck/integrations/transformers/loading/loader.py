"""The hooks that `from_pretrained` calls while it loads one checkpoint, float or quantized."""

import abc
import contextlib

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightTransform

from opdeck.integrations.transformers.config import QuantizationConfig
from opdeck.integrations.transformers.folders.one_save import OneSave
from opdeck.parallel.parallelize import ParallelConfig
from opdeck.parallel.runtime.placement import distribute

DeviceMap = dict[str, torch.device | str | int]


class Loader(abc.ABC):
    """Created after the empty model, and before any tensor is read."""

    def __init__(
        self,
        model: PreTrainedModel,
        config: QuantizationConfig,
        files: list[str],
        *,
        is_own_config: bool,
    ) -> None:
        self.model = model
        self._parallel = config.load_options.parallel or ParallelConfig()
        self._save = OneSave(files, config.stored if is_own_config else None)
        self._prepare(config, files)

    @abc.abstractmethod
    def takes(self, name: str) -> bool:
        """Whether the loader handles that tensor, so that transformers does not check its shape."""

    @abc.abstractmethod
    def element_size(self, name: str, parameter: Tensor) -> float:
        """The bytes per element that the parameter will take, for automatic device maps."""

    def conversions(self, stock: list[WeightTransform]) -> list[WeightTransform]:
        """The weight conversions to use in place of the model's own."""
        return stock

    def converts_itself(self, converter: WeightTransform) -> bool:
        """Whether that converter is one that `conversions` created."""
        return False

    def follow(self, device_map: DeviceMap) -> None:
        """Applies a device map. Accelerate needs the weights of offloaded modules in float."""
        places = {name: str(place) for name, place in device_map.items()}
        offloaded = ("disk", "cpu") if set(places.values()) - {"cpu", "disk"} else ("disk",)
        self._leave_offloaded([name for name, place in places.items() if place in offloaded])

    def finish(self) -> None:
        """Completes the model, once transformers has loaded every tensor."""
        model = self.model
        self._save.require_unchanged()
        for module in model.modules():
            with contextlib.suppress(AttributeError):
                del module.config._is_quantized  # it changes the forward pass of a few models
        self._inject()
        for tensor in (*model.parameters(), *model.buffers()):
            if type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu:
                tensor.data = tensor.data.clone()  # or one norm would keep the whole file mapped
        distribute(model)

    @abc.abstractmethod
    def _prepare(self, config: QuantizationConfig, files: list[str]) -> None:
        """Checks what it can without the tensors, and shards the empty model."""

    @abc.abstractmethod
    def _leave_offloaded(self, modules: list[str]) -> None:
        """Keeps those modules in float, or raises if they are quantized already."""

    @abc.abstractmethod
    def _inject(self) -> None:
        """Makes the loaded model what `inject_model` would have made of it."""
