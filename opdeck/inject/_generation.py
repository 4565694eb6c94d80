"""Gives a model a `generate` that decodes on graphs, through transformers' `custom_generate`."""

import copy
import inspect
from functools import partial
from typing import Any

from torch import nn

from opdeck.runtime import decode

from ._families import DECODERS, family_of
from ._graphed import GraphedMethod, install

# Arguments of `generate` that only transformers' own loops take.
_STOCK_ARGUMENTS = ("custom_generate", "assistant_model", "synced_gpus")


def speed_up_generation(model: nn.Module) -> None:
    for module in model.modules():
        if family_of(module) in DECODERS and "generate" not in vars(module):
            prepare = getattr(module, "prepare_inputs_for_generation", None)
            if prepare and _has_known_steps(module):
                install(module, _Generate)


def _has_known_steps(model: Any) -> bool:
    """Early releases of transformers 5 step differently."""
    from transformers import GenerationMixin

    takes = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    return hasattr(model, "_prefill") and "next_sequence_length" in takes


class _Generate(GraphedMethod):
    name = "generate"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module
        settings = _settings(
            model, args[1] if args[1:] else kwargs.get("generation_config"), kwargs
        )
        if reason := _stock_reason(model, args, kwargs, settings):
            self.graphs.path = f"transformers' loop, for {reason}"
        else:
            if settings.stop_strings:  # a custom loop is given no tokenizer
                kwargs |= _as_criterion(settings.stop_strings, kwargs)
            has_cache = any(kwargs.get(name) is not None for name in ("cache", "past_key_values"))
            about = (DECODERS[family_of(model)], self.graphs, kwargs.get("streamer"), has_cache)
            kwargs["custom_generate"] = partial(decode, *about)
        return type(model).generate(model, *args, **kwargs)


def _settings(model: Any, given: Any, kwargs: dict[str, Any]) -> Any:
    merged = copy.copy(model.generation_config)
    for layer in (getattr(given, "__dict__", {}), kwargs):
        vars(merged).update({n: v for n, v in layer.items() if v is not None and n in vars(merged)})
    return merged


def _stock_reason(model: Any, args: Any, kwargs: dict[str, Any], settings: Any) -> str | None:
    from transformers import GenerationMixin
    from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
    from transformers.integrations.fsdp import is_fsdp_managed_module

    mode = settings.get_generation_mode().value
    has_criterion = kwargs.get("stop_strings") and kwargs.get("tokenizer") is not None
    reasons = {
        **{name: kwargs.get(name) not in (None, False) for name in _STOCK_ARGUMENTS},
        "settings given by position": len(args) > 2,
        mode.replace("_", " "): mode not in ("greedy_search", "sample"),
        "cache_implementation": settings.cache_implementation not in (None, "dynamic"),
        "token_healing": settings.token_healing,
        "stop_strings": settings.stop_strings and not has_criterion,
        "sharded parameters": is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model),
        "a replaced step": family_of(model) not in DECODERS
        or "prepare_inputs_for_generation" in vars(model)
        or type(model)._sample is not GenerationMixin._sample,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _as_criterion(strings: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    from transformers import StoppingCriteriaList, StopStringCriteria

    own = StopStringCriteria(kwargs["tokenizer"], strings)
    criteria = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), own])
    return {"stop_strings": None, "stopping_criteria": criteria}
