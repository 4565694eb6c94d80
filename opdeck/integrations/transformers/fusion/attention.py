"""Serves transformers' attention with our kernels, through its `AttentionInterface`."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from opdeck.graphs.guards.trace import is_library_function
from opdeck.graphs.guards.verdict import Recording, Verdict
from opdeck.graphs.modes import is_plain_inference
from opdeck.inject.attention import attend_on_kernel
from opdeck.inject.families.registry import family_of
from opdeck.inject.methods import pickled_as

AttentionFunction = Callable[..., tuple[Tensor, Tensor | None]]

_NAME = "opdeck"
# transformers' own functions ignore these too. Any other number may have a meaning.
_IGNORED = {"position_ids", "cache_position", "encoder_hidden_states", "token_type_ids"}
_verdicts: dict[tuple[AttentionFunction, bool, bool], Verdict] = {}


class AttentionConfig:
    """The model's configuration as one attention module sees it.

    It names our implementation in the place of `replaced` and of "sdpa", for the calls that we
    take. The model's own keeps its name, since masks, `Trainer` and other models that share it all
    go by that.
    """

    config: PreTrainedConfig
    replaced: str

    def __init__(self, config: PreTrainedConfig, replaced: str) -> None:
        vars(self).update(config=config, replaced=replaced)

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or name == "config":  # as when it is copied or unpickled
            raise AttributeError(name)
        return getattr(self.config, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.config, name, value)

    @property
    def _attn_implementation(self) -> str:
        name = self.config._attn_implementation
        if name not in (self.replaced, "sdpa") or not is_plain_inference():
            return name
        # At each use, since a program may put the registry back as it found it.
        AttentionInterface.register(_NAME, _attention_function)
        return _NAME

    def __reduce__(self) -> tuple[object, ...]:
        return pickled_as("config", self.config, self.replaced)


def uses_sdpa(config: PreTrainedConfig | AttentionConfig) -> bool:
    own = config.config if type(config) is AttentionConfig else config
    return own._attn_implementation == "sdpa"


def has_unknown_options(options: Mapping[str, object]) -> bool:
    return any(isinstance(v, (Tensor, float)) and n not in _IGNORED for n, v in options.items())


def swap_attention(module: nn.Module) -> None:
    config = getattr(module, "config", None)
    if family_of(type(module)) is None:
        return
    is_new = config is not None and not isinstance(config, AttentionConfig)
    if is_new and type(module).__name__.endswith("Attention"):
        replaced = "eager" if type(module).__name__ == "Gemma2Attention" else "sdpa"
        module.config = AttentionConfig(config, replaced)  # type: ignore[assignment]


def _attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *more: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    config = cast(AttentionConfig, module.config)
    replaced = "sdpa" if config.replaced == "sdpa" else config.config._attn_implementation
    source = sys.modules[type(module).__module__]
    stock = source.ALL_ATTENTION_FUNCTIONS.get(replaced) or source.eager_attention_forward
    options = dict(kwargs)
    scale, cap, bias = (options.pop(n, None) for n in ("scaling", "softcap", "position_bias"))
    is_eager = replaced == "eager"
    gives_weights = is_eager and (module._forward_hooks or mask is None)
    if not (
        more
        or gives_weights
        or options.pop("dropout", 0)
        or options.get("output_attentions")
        or has_unknown_options(options)
        or not _is_unpatched(stock, is_eager, is_eager or cap is not None)
    ):
        causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
        cap = cap if is_eager else None
        output = attend_on_kernel(query, key, value, mask, scale, bool(causal), bias, cap)
        if output is not None:
            return output.unflatten(2, (query.shape[1], value.shape[3])), None
    return stock(module, query, key, value, mask, *more, **kwargs)


def _is_unpatched(function: AttentionFunction, is_eager: bool, has_cap: bool) -> bool:
    """Whether transformers' attention function is the libraries' code, and agrees with ours."""
    if not is_library_function(function):
        return False
    verdict = _verdicts.get(key := (function, is_eager, has_cap))
    if verdict is None or not verdict.guard.holds():
        verdict = _verdicts[key] = Verdict(partial(_agrees, *key))
    return verdict.passed


def _agrees(
    function: AttentionFunction, is_eager: bool, has_cap: bool, recording: Recording
) -> bool:
    module = SimpleNamespace(num_key_value_groups=2, is_causal=True, training=False)
    heads = torch.arange(64, dtype=torch.float64).sin().view(1, 4, 2, 8)
    queries, keys, values = heads.split((2, 1, 1), 1)
    causal = values.new_full((1, 1, 2, 2), -torch.inf).triu(1)
    # Only eager attention caps its scores. The other kind ignores a cap in transformers 5.17, and
    # refuses one later. Only that kind is causal without a mask.
    options = {"dropout": 0.0, "scaling": 0.5, **({"softcap": 1.0} if has_cap else {})}
    for length, is_masked in ((2, is_eager), (2, True), (1, True)):
        query, mask = queries[:, :, :length], causal[:, :, :length]
        with recording():
            actual, _ = function(
                module, query, keys, values, mask if is_masked else None, **options
            )
        scores = query @ keys.mT * 0.5
        expected = ((scores.tanh() if is_eager else scores) + mask).softmax(-1) @ values
        torch.testing.assert_close(actual, expected.transpose(1, 2), rtol=1e-5, atol=1e-5)
    return True
