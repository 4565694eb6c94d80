"""The quantizer that `from_pretrained` drives."""

from typing import Any

from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, auto

from opdeck.inject import dequantize_model
from opdeck.parallel.shards.placement import distribute
from opdeck.quantization.formats import compressed_tensors

from .config import METHOD, QuantizationConfig
from .loading.from_float import FromFloat
from .loading.from_quantized import FromQuantized
from .loading.reading import OneSave
from .loading.stored_settings import check_sizes


def register() -> None:
    auto.register_quantization_config(METHOD)(QuantizationConfig)
    auto.register_quantizer(METHOD)(OpdeckQuantizer)
    # Our folders go by compressed-tensors' name, under which no second class can be registered.
    configs = auto.AUTO_QUANTIZATION_CONFIG_MAPPING
    stock = configs[compressed_tensors.METHOD]

    class OursOrStock(stock):  # type: ignore[misc, valid-type]
        @classmethod
        def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            if METHOD in config_dict:
                return QuantizationConfig.from_dict({"stored": config_dict}, *args, **kwargs)
            return stock.from_dict(config_dict, *args, **kwargs)

    configs[compressed_tensors.METHOD] = OursOrStock


class OpdeckQuantizer(HfQuantizer):
    """Hands each step to a loader, which it drops at the end: the model keeps the quantizer."""

    is_trainable = is_qat_trainable = is_compileable = True
    _loader: Any = None
    _save: OneSave | None = None
    _config_source = ""

    def __init__(self, quantization_config: QuantizationConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, pre_quantized=quantization_config._stored is not None)
        self._device_map: Any = None

    def is_serializable(self, *args: Any) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """Called again once an automatic device map is known."""
        self._device_map = device_map
        if self._loader is not None and isinstance(device_map, dict):
            self._loader.leave_offloaded(_offloaded(device_map))

    def update_attn_implementation(self, config: Any) -> Any:
        """The one hook that sees the configuration before a model is built from it."""
        self._config_source = str(config.name_or_path)
        if self.pre_quantized:
            check_sizes(config.to_dict(), config.name_or_path)
        return config

    update_tp_plan = update_attn_implementation  # that hook in transformers 5.17

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files = kwargs.get("checkpoint_files") or []
        # The caller may have passed another folder's configuration on purpose.
        is_own = self._config_source in ("", model.config.name_or_path)
        self._save = OneSave(files, self.quantization_config._stored if is_own else None)
        kind = FromQuantized if self.pre_quantized else FromFloat
        self._loader = kind(model, self.quantization_config, files)
        self.validate_environment(device_map=self._device_map)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        """transformers also asks this before it refuses a tensor for its shape."""
        return self._loader is not None and self._loader.takes(param_name)

    def param_element_size(self, model: Any, param_name: str, param: Any) -> float:
        return (
            self._loader.element_size(param_name, param) if self._loader else param.element_size()
        )

    def get_quantize_ops(self) -> Any:
        return self._loader

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any) -> list[Any]:
        is_loading = self.pre_quantized and self._loader is not None
        return self._loader.conversions(weight_conversions) if is_loading else weight_conversions

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> Any:
        if self._loader is not None and self._loader.converts_itself(converter):
            return None  # scales must keep theirs
        return super().get_new_dtype(converter, param, dtype)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        loader, self._loader = self._loader, None
        save, self._save = self._save, None
        if save is not None:
            save.require_unchanged()
        self.quantization_config._observer = None
        for module in model.modules():  # a few models compute otherwise when they see this
            getattr(vars(module).get("config"), "__dict__", {}).pop("_is_quantized", None)
        loader.finish()
        for tensor in (*model.parameters(), *model.buffers()):
            if type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu:
                tensor.data = tensor.data.clone()  # or one norm would keep the whole file mapped
        distribute(model)
        return model

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        dequantize_model(model)
        return model if dtype is None else model.to(dtype)


def _offloaded(device_map: dict[str, Any]) -> list[str]:
    """The modules whose weights accelerate will bring in for each call."""
    places = {name: str(place) for name, place in device_map.items()}
    away = ("disk", "cpu") if set(places.values()) - {"cpu", "disk"} else ("disk",)
    return [name for name, place in places.items() if place in away]
