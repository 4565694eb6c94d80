"""The quantizer that `from_pretrained` drives. Importing this module registers it.

Every program that imports transformers' models loads this module, so it imports the rest of opdeck
only once a checkpoint is loaded.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer

from opdeck._utils.patching import Feature, require_feature

from .attachment import attach, has_quantized_weights
from .config import METHOD, QuantizationConfig
from .release import registering, using_internals

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel
    from transformers.core_model_loading import ConversionOps, WeightConverter, WeightTransform

    from .loading.loader import DeviceMap, Loader

# If transformers renamed one of these, it would pass our method over in silence.
_LOADING_HOOKS = (
    "validate_environment",
    "_process_model_before_weight_loading",
    "param_needs_quantization",
    "get_quantize_ops",
    "update_weight_conversions",
    "_process_model_after_weight_loading",
)


class OpdeckQuantizer(HfQuantizer):
    """Delegates each hook to a loader. The model keeps the quantizer, so the loader is dropped."""

    is_trainable = is_qat_trainable = is_compileable = True
    quantization_config: QuantizationConfig

    def __init__(self, quantization_config: QuantizationConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, pre_quantized=quantization_config.stored is not None)
        self._loader: Loader | None = None
        self._device_map: DeviceMap | str | None = None
        self._config_source = ""

    def __reduce__(self) -> tuple[Callable[..., HfQuantizer], tuple[QuantizationConfig]]:
        return auto.AutoHfQuantizer.from_config, (self.quantization_config,)

    def validate_environment(
        self, *args: Any, device_map: "DeviceMap | str | None" = None, **kwargs: Any
    ) -> None:
        """The first hook of a load. It is called again once an automatic device map is known."""
        with using_internals("quantizer"):
            for name in _LOADING_HOOKS:
                getattr(HfQuantizer, name)
        self._device_map = device_map
        if self._loader is not None and isinstance(device_map, dict):
            self._loader.follow(device_map)

    def update_attn_implementation(self, config: "PreTrainedConfig") -> "PreTrainedConfig":
        """The one hook that sees the configuration before a model is built from it."""
        from .folders.limits import check_sizes

        self._config_source = str(config.name_or_path)
        if self.pre_quantized:
            check_sizes(config.to_dict(), config.name_or_path)
        return config

    update_tp_plan = update_attn_implementation  # that hook in transformers 5.17

    def _process_model_before_weight_loading(self, model: "PreTrainedModel", **kwargs: Any) -> None:
        with using_internals("quantizer"):
            from .loading.from_float import FromFloat
            from .loading.from_quantized import FromQuantized

        # The caller may have passed another folder's configuration on purpose.
        is_own_config = self._config_source in ("", model.config.name_or_path)
        files = kwargs.get("checkpoint_files") or []
        kind = FromQuantized if self.pre_quantized else FromFloat
        self._loader = kind(model, self.quantization_config, files, is_own_config=is_own_config)
        self.validate_environment(device_map=self._device_map)

    def param_needs_quantization(
        self, model: "PreTrainedModel", param_name: str, **kwargs: Any
    ) -> bool:
        """transformers also asks this before it refuses a tensor for its shape."""
        return self._loader is not None and self._loader.takes(param_name)

    def param_element_size(self, model: "PreTrainedModel", param_name: str, param: Tensor) -> float:
        if self._loader is None:
            return param.element_size()
        return self._loader.element_size(param_name, param)

    def get_quantize_ops(self) -> "ConversionOps":
        """Only asked while a float checkpoint loads, whose loader is such an operation."""
        return self._loader

    def update_weight_conversions(
        self, weight_conversions: "list[WeightTransform]", *args: Any
    ) -> "list[WeightTransform]":
        if self._loader is None:
            return weight_conversions
        return self._loader.conversions(weight_conversions)

    def get_new_dtype(
        self, converter: "WeightConverter", param: Tensor, dtype: torch.dtype | None
    ) -> torch.dtype | None:
        if self._loader is not None and self._loader.converts_itself(converter):
            return None  # scales must keep theirs
        return super().get_new_dtype(converter, param, dtype)

    def _process_model_after_weight_loading(
        self, model: "PreTrainedModel", **kwargs: Any
    ) -> "PreTrainedModel":
        loader, self._loader = self._loader, None
        if loader is not None:
            loader.finish()
        attach(model)
        return model

    def dequantize(
        self, model: "PreTrainedModel", dtype: torch.dtype | None = None
    ) -> "PreTrainedModel":
        from opdeck.inject import dequantize_model

        dequantize_model(model)
        return model if dtype is None else model.to(dtype)

    def is_serializable(self, *args: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: "PreTrainedModel") -> tuple[None, dict[str, str]]:
        """Refuse a call that bypassed the patched `save_pretrained`: it would lose the codes."""
        if has_quantized_weights(model) and not getattr(model, "_hf_peft_config_loaded", False):
            require_feature(Feature.SAVING)
            raise RuntimeError(
                "this save_pretrained was looked up before the model was quantized, and cannot "
                "save it: call opdeck.save_model"
            )
        return None, {}


def _claim_saved_folders() -> None:
    """Route the folders that opdeck saved to opdeck's configuration class.

    They are saved under compressed-tensors' name, so that they also open without opdeck. That name
    is taken in the registry, so its entry gets a subclass, which hands all other folders to the
    original.
    """
    stock = auto.AUTO_QUANTIZATION_CONFIG_MAPPING["compressed-tensors"]

    class OursOrStock(stock):  # type: ignore[misc, valid-type]
        @classmethod
        def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> object:
            kind = QuantizationConfig if METHOD in config_dict else stock
            return kind.from_dict(config_dict, *args, **kwargs)

    auto.AUTO_QUANTIZATION_CONFIG_MAPPING["compressed-tensors"] = OursOrStock


with registering():
    _claim_saved_folders()
    auto.register_quantization_config(METHOD)(QuantizationConfig)
    auto.register_quantizer(METHOD)(OpdeckQuantizer)
