"""A `generate` that decodes on graphs, through transformers' `custom_generate`."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from transformers import GenerationMixin, PreTrainedModel, StoppingCriteriaList, StopStringCriteria
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from opdeck._utils.methods import WrappingMethod
from opdeck.graphs.guards.trace import is_library_function
from opdeck.inject.decode.decoder import Decoder
from opdeck.inject.families.registry import family_of
from opdeck.inject.methods import GraphedMethod
from opdeck.integrations.transformers.obstacles import graph_obstacle
from opdeck.parallel.shards.state import group_of

from .loop import Call, decode

# Arguments of `generate` that only transformers' own loops take.
_STOCK_ARGUMENTS = ("custom_generate", "assistant_model", "synced_gpus")


class Generate(GraphedMethod[Decoder]):
    name = "generate"

    def __init__(self, module: PreTrainedModel) -> None:
        super().__init__(module, graph_obstacle)

    def applies(self) -> bool:
        """Not where the model's own `generate` may only call that of a part, which has ours."""
        model, *parts = self.module.modules()
        return _reaches_the_loop(type(model)) or not any(hasattr(p, self.name) for p in parts)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module
        if reason := _stock_reason(model, args, kwargs):
            self.graphs.path = f"transformers' loop, for {reason}"
        else:
            if kwargs.get("stop_strings"):  # a custom loop is given no tokenizer
                kwargs |= _as_criterion(kwargs["stop_strings"], kwargs)
            has_cache = any(kwargs.get(name) is not None for name in ALL_CACHE_NAMES)
            # The ranks are in this call together only if tensor parallelism's method made it.
            group = group_of(model) if isinstance(model.generate, WrappingMethod) else None
            call = Call(self.graphs, group, kwargs.get("streamer"), has_cache)
            kwargs["custom_generate"] = partial(decode, call)
        return type(model).generate(model, *args, **kwargs)


def _reaches_the_loop(kind: type[PreTrainedModel]) -> bool:
    """Whether a custom loop that `generate` is given takes the place of transformers' usual one."""
    owner = next(base for base in kind.__mro__ if "generate" in vars(base))
    if owner is not GenerationMixin and not (
        (family := family_of(owner)) and family.wraps_generate
    ):
        return False
    return kind._sample is GenerationMixin._sample


def _stock_reason(
    model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> str | None:
    """What only transformers' own loops honour, or report as an error."""
    for name in _STOCK_ARGUMENTS:
        if kwargs.get(name) not in (None, False):
            return name
    if len(args) > 2:
        return "settings given by position"
    if not _reaches_the_loop(type(model)):
        return "a generate of the model's own"
    functions = type(model).generate, GenerationMixin.generate, model._prepare_generation_config
    if not all(map(is_library_function, functions)):
        return "a replaced generate"
    if is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model):
        return "sharded parameters"

    given = args[1] if args[1:] else kwargs.get("generation_config")
    arguments = _parameters_of(type(model).generate)
    overrides = {name: value for name, value in kwargs.items() if name not in arguments}
    settings, _ = model._prepare_generation_config(given, **overrides)
    if (mode := settings.get_generation_mode().value) not in ("greedy_search", "sample"):
        return mode.replace("_", " ")
    if settings.cache_implementation not in (None, "dynamic"):
        return "cache_implementation"
    if settings.token_healing:
        return "token_healing"
    if settings.stop_strings is not None and not _can_be_criterion(kwargs):
        return "stop_strings"
    return None


@cache
def _parameters_of(function: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _can_be_criterion(kwargs: dict[str, Any]) -> bool:
    """A caller's own criterion for stop strings takes the place of the setting."""
    if not kwargs.get("stop_strings") or kwargs.get("tokenizer") is None:
        return False
    return StopStringCriteria not in map(type, kwargs.get("stopping_criteria") or ())


def _as_criterion(strings: str | list[str], kwargs: dict[str, Any]) -> dict[str, object]:
    own = StopStringCriteria(kwargs["tokenizer"], strings)
    criteria = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), own])
    return {"stop_strings": None, "stopping_criteria": criteria}
