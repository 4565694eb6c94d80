"""A `generate` that decodes on graphs, through transformers' `custom_generate`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
    StopStringCriteria,
)
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from opdeck._utils.objects.methods import WrappingMethod
from opdeck.graphs.cache import Graphs
from opdeck.graphs.guards.trace import is_library_function
from opdeck.inject.decode.decoder import Decoder
from opdeck.inject.methods import GraphedMethod
from opdeck.integrations.transformers.obstacles import graph_obstacle
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.shards.state import group_of

from .assisted import HELPERS, decode_assisted
from .beams import search_beams
from .cache_dtype import apply_cache_dtype, take_cache_dtype
from .call import Call, Result
from .kv_cache.low_precision import cache_dtype_error
from .loop import decode, mode_for_generate, reaches_the_loop
from .requests import parameters_of

# Arguments of `generate` that only transformers' own loops take.
_STOCK_ARGUMENTS = ("custom_generate", "synced_gpus")
_BEAM_MODES = ("beam_search", "beam_sample")
_MODES = ("greedy_search", "sample", "assisted_generation", *_BEAM_MODES)


class Generate(GraphedMethod[Decoder]):
    """An injected model's `generate`. It takes transformers' arguments, and `kv_cache_dtype`."""

    name = "generate"

    def __init__(self, module: PreTrainedModel) -> None:
        super().__init__(module, graph_obstacle)

    def applies(self) -> bool:
        """False if the model's own `generate` may only call a submodule's, which is replaced."""
        model, *parts = self.module.modules()
        return reaches_the_loop(type(model)) or not any(hasattr(p, self.name) for p in parts)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with mode_for_generate(self.module)():
            return self._generate(args, kwargs)

    def _generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = self.module
        self.graphs.path = "no step, since the call ended before decoding"
        if kwargs.get("cache_implementation") == "paged" and not kwargs.get("custom_generate"):
            return type(model).generate(model, *args, **kwargs)  # which calls `generate_batch`
        cache_dtype = take_cache_dtype(model, _given_config(args, kwargs), kwargs)
        if reason := _stock_reason(model, args, kwargs):
            if cache_dtype is not None:
                raise cache_dtype_error(reason)
            try:
                return type(model).generate(model, *args, **kwargs)
            finally:  # afterwards, since that may have made calls of its own
                self.graphs.path = f"transformers' loop, for {reason}"
        if kwargs.get("stop_strings"):  # a custom loop is given no tokenizer
            kwargs |= _as_criterion(kwargs["stop_strings"], kwargs)
        # The ranks are in this call together only if tensor parallelism's method made it.
        group = group_of(model) if isinstance(model.generate, WrappingMethod) else None
        loop = partial(_decode, self.graphs, group, kwargs, cache_dtype)
        return type(model).generate(model, *args, **kwargs | {"custom_generate": loop})


def _decode(
    graphs: Graphs[Decoder],
    group: TensorParallelGroup | None,
    given: dict[str, Any],
    cache_dtype: torch.dtype | None,
    model: PreTrainedModel,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    inputs_tensor: Tensor,
    **kwargs: Any,
) -> Result:
    """The loop is chosen only now, since Whisper drops its beams when it falls back to sampling."""
    callbacks = logits_processor, stopping_criteria
    call = Call(graphs, group, given, model, input_ids, *callbacks, generation_config, kwargs)
    apply_cache_dtype(call, cache_dtype)
    mode = generation_config.get_generation_mode(given.get("assistant_model")).value
    if mode == "assisted_generation":
        return decode_assisted(call, inputs_tensor)
    return search_beams(call) if mode in _BEAM_MODES else decode(call)


def _given_config(args: tuple[Any, ...], kwargs: dict[str, Any]) -> GenerationConfig | None:
    return args[1] if args[1:] else kwargs.get("generation_config")


def _stock_reason(
    model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> str | None:
    """The argument or setting that only transformers' own loops honour or reject, or None."""
    for name in _STOCK_ARGUMENTS:
        if kwargs.get(name) not in (None, False):
            return name
    if len(args) > 2:
        return "settings given by position"
    if reason := stock_model_reason(model):
        return reason

    arguments = parameters_of(type(model).generate)
    overrides = {name: value for name, value in kwargs.items() if name not in arguments}
    settings, _ = model._prepare_generation_config(_given_config(args, kwargs), **overrides)
    if reason := _mode_reason(model, settings, kwargs):
        return reason
    if settings.cache_implementation not in (None, "dynamic"):
        return "cache_implementation"
    if settings.token_healing:
        return "token_healing"
    if settings.stop_strings is not None and not _can_be_criterion(kwargs):
        return "stop_strings"
    return None


def stock_model_reason(model: PreTrainedModel) -> str | None:
    """Why all its calls need transformers' own loops."""
    if not reaches_the_loop(type(model)):
        return "a generate of the model's own"
    functions = type(model).generate, GenerationMixin.generate, model._prepare_generation_config
    if not all(map(is_library_function, functions)):
        return "a replaced generate"
    if is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model):
        return "sharded parameters"
    return None


def _mode_reason(
    model: PreTrainedModel, settings: GenerationConfig, kwargs: dict[str, Any]
) -> str | None:
    """Checks the kind of search here, since `generate` skips that if it is given a custom loop."""
    given = {n: kwargs[n] for n in (*HELPERS, "streamer") if kwargs.get(n) is not None}
    mode = settings.get_generation_mode(given.get("assistant_model"))
    if mode.value not in _MODES:
        return mode.value.replace("_", " ")
    if mode.value in _BEAM_MODES and given.keys() - {"tokenizer"}:
        return "beams with a streamer or an assistant"
    if "assistant_model" not in given:
        return None
    try:
        model._validate_generation_mode(mode, settings, given)
    except ValueError:
        return "an assistant that it refuses"
    return None if settings.stop_strings is None else "stop_strings with an assistant"


def _can_be_criterion(kwargs: dict[str, Any]) -> bool:
    """A caller's own criterion for stop strings takes the place of the setting."""
    if not kwargs.get("stop_strings") or kwargs.get("tokenizer") is None:
        return False
    return StopStringCriteria not in map(type, kwargs.get("stopping_criteria") or ())


def _as_criterion(strings: str | list[str], kwargs: dict[str, Any]) -> dict[str, object]:
    own = StopStringCriteria(kwargs["tokenizer"], strings)
    criteria = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), own])
    return {"stop_strings": None, "stopping_criteria": criteria}
