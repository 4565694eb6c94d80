"""transformers' methods for continuous batching, as an injected model has them."""

from dataclasses import fields
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousMixin
from transformers.generation.continuous_batching.requests import GenerationOutput

from opdeck._utils.objects.methods import own_method
from opdeck.graphs.guards.trace import is_library_function
from opdeck.inject.methods import FastPath, graphs_of
from opdeck.integrations.transformers.generation.cache_dtype import take_cache_dtype
from opdeck.integrations.transformers.generation.generate import Generate, stock_model_reason
from opdeck.integrations.transformers.generation.kv_cache.low_precision import cache_dtype_error

from .offline import BatchCall
from .served import ServedModel, batching_obstacle

_HONOURED = (
    *("page_size", "block_size", "num_blocks", "max_batch_tokens", "max_requests_per_batch"),
    *("max_memory_percent", "allow_block_sharing", "return_logprobs", "seed"),
)
# They tune parts of transformers' loop that ours does not have, and change no result.
_IGNORED = (
    *("q_padding_interval_size", "kv_padding_interval_size", "max_blocks_per_request"),
    *("use_async_batching", "safety_margin", "auto_switch_to_flash", "max_queue_size"),
    *("per_request_processors", "drop_unsupported_processors", "max_cached_graphs"),
    *("disable_nccl_graph_mixing", "cpu_group_timeout", "cpu_offload_space_safety_threshold"),
)
# `generate` hands these on, beside the settings.
_FROM_GENERATE = ("input_ids", "attention_mask", "tokenizer")


class _Batching(FastPath):
    def applies(self) -> bool:
        return isinstance(own_method(self.module, Generate.name), Generate)

    def _note(self, path: str) -> None:
        for graphs in graphs_of(self.module):
            graphs.path = path


class InitBatching(_Batching):
    """The manager stays transformers'. This only notes that it was asked for."""

    name = "init_continuous_batching"

    def __call__(
        self, generation_config: GenerationConfig | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if take_cache_dtype(self.module, generation_config, kwargs) is not None:
            raise cache_dtype_error("transformers' manager of continuous batching")
        self._note("transformers' loop, for its manager of continuous batching")
        return self._stock()(generation_config, *args, **kwargs)


class GenerateBatch(_Batching):
    """`generate_batch` on opdeck's batcher, with transformers' arguments and results.

    As in transformers, a caller's `GenerationConfig` gets no default from the model, not even its
    end token. Without `max_new_tokens`, a request runs to its end token or the context's end,
    whatever `max_length` says. Log-probabilities are those after the logits processors. Unlike
    transformers' loop, it applies settings that are given as keywords, and processors such as
    `repetition_penalty`.

    Of a `ContinuousBatchingConfig` it honours the fields in `_HONOURED`, and ignores those in
    `_IGNORED`. `seed` draws a seed for each request, whose tokens then do not depend on the
    others'. Any other field, `persistent_manager`, beams, stop strings, token healing or an unknown
    keyword leaves the call to transformers' loop.

    It uses a `PeftModel`'s active adapter. Like transformers' loop, it leaves out one that needs
    peft's own `generate`, such as prompt tuning.
    """

    name = "generate_batch"

    @torch.no_grad()
    def __call__(
        self,
        inputs: list[list[int]],
        generation_config: GenerationConfig | None = None,
        continuous_batching_config: ContinuousBatchingConfig | None = None,
        record_timestamps: bool = False,
        progress_bar: bool = False,
        persistent_manager: bool = False,
        warmup: bool = True,
        **kwargs: Any,
    ) -> dict[str, GenerationOutput]:
        model = self.module
        self._note("no step, since the call ended before decoding")
        cache_dtype = take_cache_dtype(model, generation_config, kwargs)
        if len(inputs) == 0:
            return {}
        config = generation_config or model.generation_config
        batching = continuous_batching_config or getattr(config, "continuous_batching_config", None)
        if not isinstance(batching, ContinuousBatchingConfig):
            if continuous_batching_config:
                raise TypeError("continuous_batching_config must be a ContinuousBatchingConfig")
            batching = ContinuousBatchingConfig()
        settings = _settings(model, config, kwargs)
        reason = "persistent_manager" if persistent_manager else _stock_reason(model)
        reason = reason or _settings_reason(settings, kwargs) or _batching_reason(model, batching)
        if reason is None:
            served = ServedModel(model.eval(), cache_dtype)  # transformers' own leaves it so too
            call = BatchCall(inputs, kwargs.get("attention_mask"), settings, batching)
            with served.ranks.in_call({**call.compared, "the method": self.name, "warmup": warmup}):
                return call.run(served, record_timestamps, progress_bar, warmup)
        if cache_dtype is not None:
            raise cache_dtype_error(reason)
        options = (record_timestamps, progress_bar, persistent_manager, warmup)
        try:
            return self._stock()(
                inputs, generation_config, continuous_batching_config, *options, **kwargs
            )
        finally:
            self._note(f"transformers' loop, for {reason}")


def _settings(
    model: PreTrainedModel, config: GenerationConfig, kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The settings of `generate` for each request.

    What `config` leaves unset is off, since transformers' batching fills in no default, not even 50
    for `top_k`. Only the start tokens come from the model, since an encoder-decoder needs them.
    """
    own, settings = model.generation_config, {"top_k": None}
    for name in vars(GenerationConfig()):
        value = kwargs[name] if name in kwargs else getattr(config, name, None)
        is_set = value is not None or getattr(own, name, None) is not None
        is_metadata = name.startswith("_") or name == "transformers_version"
        if is_set and not is_metadata:
            settings[name] = value
    if kwargs.get("max_new_tokens") is None:  # as in transformers, None leaves the config's
        settings["max_new_tokens"] = config.max_new_tokens
    for name in ("decoder_start_token_id", "bos_token_id", "continuous_batching_config"):
        if settings.get(name) is None:
            settings.pop(name, None)
    if settings.get("eos_token_id") == -1:  # transformers' own loop writes that for none
        settings["eos_token_id"] = None
    return settings


def _stock_reason(model: PreTrainedModel) -> str | None:
    function = type(model).generate_batch
    if function is not ContinuousMixin.generate_batch or not is_library_function(function):
        return "a generate_batch of the model's own"
    if reason := stock_model_reason(model):
        return reason
    return "a model that opdeck cannot batch" if batching_obstacle(model) else None


def _settings_reason(settings: dict[str, Any], kwargs: dict[str, Any]) -> str | None:
    if unknown := kwargs.keys() - vars(GenerationConfig()).keys() - set(_FROM_GENERATE):
        return min(unknown)
    for name in ("stop_strings", "token_healing", "compile_config", "penalty_alpha", "dola_layers"):
        if settings.get(name):
            return name
    return "num_beams" if (settings.get("num_beams") or 1) > 1 else None


def _batching_reason(model: PreTrainedModel, batching: ContinuousBatchingConfig) -> str | None:
    """The first field that needs transformers' loop. That includes any of a later release."""
    for field in fields(batching):
        name, value = field.name, getattr(batching, field.name)
        if name == "use_cuda_graph" and (value is True or model.device.type == "cpu"):
            continue
        if value != field.default and name not in (*_HONOURED, *_IGNORED):
            return name
    return None
