"""What `from_pretrained` asks while it loads one checkpoint, whether that is float or quantized."""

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
    """It is made once the empty model is, and before any tensor is read."""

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
        """Whether the loader, and not transformers, answers for that tensor's shape."""

    @abc.abstractmethod
    def element_size(self, name: str, parameter: Tensor) -> float:
        """In bytes, for placing modules."""

    def conversions(self, stock: list[WeightTransform]) -> list[WeightTransform]:
        """Those to use in the place of the model's own."""
        return stock

    def converts_itself(self, converter: WeightTransform) -> bool:
        """Whether `conversions` made it."""
        return False

    def follow(self, device_map: DeviceMap) -> None:
        """Accelerate brings some modules' weights in for each call, and needs them in float."""
        places = {name: str(place) for name, place in device_map.items()}
        away = ("disk", "cpu") if set(places.values()) - {"cpu", "disk"} else ("disk",)
        self._leave_offloaded([name for name, place in places.items() if place in away])

    def finish(self) -> None:
        """For when transformers has loaded every tensor."""
        model = self.model
        self._save.require_unchanged()
        for module in model.modules():
            with contextlib.suppress(AttributeError):
                del module.config._is_quantized  # a few models compute otherwise if they see it
        self._inject()
        for tensor in (*model.parameters(), *model.buffers()):
            if type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu:
                tensor.data = tensor.data.clone()  # or one norm would keep the whole file mapped
        distribute(model)

    @abc.abstractmethod
    def _prepare(self, config: QuantizationConfig, files: list[str]) -> None:
        """Checks what it can without the tensors, and shards the empty model."""

    @abc.abstractmethod
    def _leave_offloaded(self, modules: list[str]) -> None: ...

    @abc.abstractmethod
    def _inject(self) -> None:
        """Makes the loaded model what `inject_model` would have made of it."""
