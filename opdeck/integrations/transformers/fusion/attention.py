"""Runs transformers' attention on opdeck's kernels, through its `AttentionInterface`.

It serves any module whose code looks its function up there, if the implementation is "sdpa" or
"eager". Off the CPU, the kernels take only one token at a time. The model's own function runs:

- if it fails the trial in `attention_trial`, or is not library code;
- with gradients, dropout, autocast or `output_attentions`;
- under "eager" if the module has a forward hook, which may read the attention weights;
- if the module's code compares the implementation's name, as GPT-2's does with "eager".
"""

import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from functools import cache, cached_property, partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from opdeck._utils.torch_internals import Args, Kwargs, make_wrapper, tree_map_only
from opdeck.graphs.modes import is_plain_inference, may_replay
from opdeck.inject.attention import attend_on_kernel
from opdeck.inject.batching.paged_kv import PagedKV
from opdeck.inject.methods import pickled_as
from opdeck.integrations.transformers.obstacles import has_active_hooks

from .attention_trial import AttentionFunction, Call, computes_attention

_NAME = "opdeck"


class _Lookup(NamedTuple):
    """Code that looks its attention function up by the configuration's name."""

    code: CodeType
    namespace: dict[str, Any]
    interface: str
    eager: str | None  # the name of the function that it falls back on
    replaceable: frozenset[str]

    def function(self, implementation: str) -> AttentionFunction:
        found = self.namespace[self.interface].get(implementation)
        return found or self.namespace[cast(str, self.eager)]


def _lookup_in(code: CodeType, namespace: dict[str, Any]) -> _Lookup | None:
    named = {name: namespace.get(name) for name in code.co_names}
    interfaces = [name for name, value in named.items() if isinstance(value, AttentionInterface)]
    if len(interfaces) != 1:
        return None
    functions = [name for name, value in named.items() if "eager" in name and callable(value)]
    eager = functions[0] if len(functions) == 1 else None
    # Code that compares the name has a special path for it, which another name would turn off.
    replaceable = frozenset(("sdpa", "eager") if eager else ("sdpa",)) - _strings(code.co_consts)
    return _Lookup(code, namespace, interfaces[0], eager, replaceable)


def _strings(constant: object) -> set[str]:
    if isinstance(constant, (tuple, frozenset)):
        return set().union(*map(_strings, constant))
    return {constant} if isinstance(constant, str) else set()


class _Latest(threading.local):
    """This thread's latest lookup, for code that does not pass its own module to attention."""

    lookup: _Lookup
    implementation: str


_latest = _Latest()


class AttentionConfig:
    """A proxy for the model's configuration, as one attention module sees it.

    It reports opdeck's implementation in place of "sdpa" or "eager", but only to the code that
    looks the function up. Masks, `Trainer` and other models that share the configuration see the
    model's own name.
    """

    config: PreTrainedConfig
    # Replaces `attend_as` while a block is traced.
    traced_attention: AttentionFunction | None = None
    _lookup: _Lookup | None = None

    def __init__(self, config: PreTrainedConfig) -> None:
        vars(self)["config"] = config

    def __getattr__(self, name: str) -> object:
        if name.startswith("__") or name == "config":  # as when it is copied or unpickled
            raise AttributeError(name)
        return getattr(self.config, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.config, name, value)

    @property
    def _attn_implementation(self) -> str:
        name = self.config._attn_implementation
        if not is_plain_inference():
            return name
        reader, lookup = sys._getframe(1), self._lookup
        if lookup is None or lookup.code is not reader.f_code:
            if (lookup := _lookup_in(reader.f_code, reader.f_globals)) is None:
                return name
            vars(self)["_lookup"] = lookup
        if name not in lookup.replaceable:
            return name
        _latest.lookup, _latest.implementation = lookup, name
        # At each use, since a program may put the registry back as it found it.
        AttentionInterface.register(_NAME, _attention_function)
        return _NAME

    def __reduce__(self) -> tuple[object, ...]:
        return pickled_as("config", self.config)


def swap_attention(module: nn.Module) -> None:
    config = vars(module).get("config")
    is_part = isinstance(config, PreTrainedConfig) and not isinstance(module, PreTrainedModel)
    if is_part and any(map(_looks_attention_up, type(module).__mro__)):
        module.config = AttentionConfig(config)  # type: ignore[assignment]


@cache
def _looks_attention_up(kind: type) -> bool:
    methods = (inspect.unwrap(v) for v in vars(kind).values() if isinstance(v, FunctionType))
    return any(
        isinstance(m, FunctionType) and _lookup_in(m.__code__, m.__globals__) for m in methods
    )


def _attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *more: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    config = getattr(module, "config", None)
    if not isinstance(config, AttentionConfig) or config._lookup is None:
        stock = _latest.lookup.function(_latest.implementation)
        return stock(module, query, key, value, attention_mask, *more, **options)
    attend = config.traced_attention or attend_as
    return attend(config._lookup, module, query, key, value, attention_mask, *more, **options)


def attend_as(
    lookup: _Lookup,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *more: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Compute what the model's own attention function would, on a kernel if one takes the call."""
    config = cast(AttentionConfig, module.config)
    implementation = config.config._attn_implementation
    stock = lookup.function(implementation)
    stock_call = partial(stock, module, query, key, value, attention_mask, *more, **options)
    is_eager = implementation == "eager"
    gives_weights = options.get("output_attentions") or (
        is_eager and (has_active_hooks(module) or config.config.output_attentions)
    )
    if more or gives_weights or options.get("dropout"):
        return stock_call()
    output = _on_kernel(stock, is_eager, module, query, key, value, attention_mask, options)
    if output is None:
        return stock_call()
    output = output.unflatten(2, (query.shape[1], value.shape[3]))
    if not is_eager:
        return output, None
    has_sinks = options.get("s_aux") is not None or options.get("sinks") is not None
    if attention_mask is not None and not (has_sinks or type(value) is PagedKV):
        output = _with_padding_as_eager(output, value, attention_mask)
    return output, _LazyWeights.of(stock_call, query, key)


def _with_padding_as_eager(output: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Give a fully masked query the mean of the values, as eager attention does, and not zeros."""
    may_read = mask.is_cpu and may_replay()
    if not (may_read or output.shape[1] == value.shape[2] > 1):
        return output  # for a step of a graph or on a device, whose tokens see themselves
    sees_nothing = mask.amax(-1, keepdim=True) <= torch.finfo(mask.dtype).min
    if may_read and not sees_nothing.any():
        return output
    average = value.mean(2).repeat_interleave(output.shape[2] // value.shape[1], 1)
    return torch.where(sees_nothing.transpose(1, 2), average[:, None], output).contiguous()


def _on_kernel(
    stock: AttentionFunction,
    is_eager: bool,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: Mapping[str, Any],
) -> Tensor | None:
    if not query.dim() == key.dim() == value.dim() == 4:
        return None
    scale, bias = options.get("scaling"), options.get("position_bias")
    if scale is None and getattr(module, "head_dim", query.shape[3]) != query.shape[3]:
        return None
    if is_eager:
        cap, sinks, causal = options.get("softcap"), options.get("s_aux"), False
        # It would add a bool mask as it does any other, and it may take the module's own sinks.
        is_bool = getattr(mask, "dtype", None) is torch.bool
        if is_bool or getattr(module, "sinks", sinks) is not sinks:
            return None
        if (by_query := options.get("sinks")) is not None:
            if sinks is not None or getattr(by_query, "shape", None) != (*query.shape[:3], 1):
                return None
            sinks = by_query[..., 0]
    else:
        cap, sinks, asked = None, None, options.get("is_causal")
        causal = bool(getattr(module, "is_causal", True) if asked is None else asked)
    call = Call.of(stock, is_eager, query.shape[1] != key.shape[1], options)
    if isinstance(scale, Tensor) or not computes_attention(call):
        return None
    return attend_on_kernel(query, key, value, mask, scale, causal, bias, cap, sinks)


class _LazyWeights(Tensor):
    """Eager attention's weights, which the model's own function computes only if they are read."""

    _attend: Callable[[], tuple[Tensor, Tensor | None]]

    @classmethod
    def of(
        cls, attend: Callable[[], tuple[Tensor, Tensor | None]], query: Tensor, key: Tensor
    ) -> Tensor:
        shape = (*query.shape[:3], key.shape[2])
        lazy = make_wrapper(cls, shape, dtype=query.dtype, device=query.device)
        lazy._attend = attend
        return lazy

    @cached_property
    def _weights(self) -> Tensor | None:
        with torch.no_grad():
            return self._attend()[1]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        args, kwargs = tree_map_only(cls, lambda lazy: lazy._weights, (args, kwargs or {}))
        return func(*args, **kwargs)

    # For the functions that ask no `__torch_function__`, such as `torch.tensor`.
    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]
