"""The copy of a block that is traced, with placeholders for its KV cache and attention."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from opdeck._utils.objects.methods import own_method
from opdeck._utils.objects.module_copies import shallow_copy
from opdeck._utils.torch_internals import Args, Kwargs
from opdeck.graphs.blocks.placeholders import Placeholder, Untraceable
from opdeck.graphs.blocks.recording import BlockRecorder
from opdeck.inject.batch_invariant.forward import invariant_forward
from opdeck.inject.methods import FastPath
from opdeck.integrations.transformers.position_attributes import extension as position_attributes
from opdeck.parallel.shards.quantized import local_shard

from .attention import AttentionConfig
from .block_parts import PLAIN_DATA, Parts


class BlockCopy:
    """`modules` are the copies of the block and its parts, in their order."""

    def __init__(self, block: nn.Module, parts: Parts, recording: BlockRecorder) -> None:
        self._parts, self._recording = parts, recording
        self.attend: Callable[..., object] = partial(_attend, recording)
        self.modules: list[Any] = []
        self._copy(block)

    def forward(self, args: Args, kwargs: Kwargs) -> object:
        before = self._attributes()
        result = self.modules[0].forward(*args, **kwargs)
        if self._attributes() != before:
            raise Untraceable("it sets an attribute")
        return result

    def _attributes(self) -> list[list[int]]:
        tables = (
            t for m in self.modules if type(m) is not Placeholder for t in (vars(m), m._buffers)
        )
        return [list(map(id, table.values())) for table in tables]

    def _copy(self, module: nn.Module) -> Any:
        source = f"modules[{len(self.modules)}]"
        if module in self._parts.called:
            call = partial(_call_layer, self._recording, source)
            self.modules.append(Placeholder(source, forward=call))
            return self.modules[-1]
        self.modules.append(copied := object.__new__(type(module)))
        self._recording.names[id(copied)] = source
        attributes = vars(copied)
        attributes.update(vars(module), **vars(nn.Module().eval()))  # which has no hooks
        attributes.update(_parameters=dict(module._parameters), _buffers=dict(module._buffers))
        attributes.pop("forward", None)
        # On a module with children, an instance `forward` is a fused block's or wraps the original,
        # so the copy does not get it.
        forward = own_method(module, "forward")
        if isinstance(forward, FastPath) and forward.is_batch_invariant:
            attributes["forward"] = partial(_invariant_forward, weakref.ref(copied))
        elif forward is not None and not module._modules:
            attributes["forward"] = forward
        elif isinstance(module, nn.Linear):  # a sharded layer's own code alone sees its shards
            layer = shallow_copy(copied)
            shards = {name: local_shard(p) for name, p in module.named_parameters(recurse=False)}
            vars(layer)["_parameters"].update(shards)
            attributes["forward"] = layer.forward
        for name in position_attributes:
            if attributes.get(name) is not None:
                attributes[name] = Placeholder(f"{source}.{name}")
        if type(config := attributes.get("config")) is AttentionConfig:
            attributes["config"] = _TracedConfig(config.config)
            vars(copied.config)["traced_attention"] = self.attend
        for name, child in module._modules.items():
            copied._modules[name] = None if child is None else self._copy(child)
        return copied

    def placeholder(self, source: str, kind: type) -> object:
        if issubclass(kind, Cache):
            return Placeholder(source, kind=kind, update=partial(_update, self._recording, source))
        return Placeholder(source)


def _invariant_forward(copied: Callable[[], Any], /, *args: object, **kwargs: object) -> object:
    """`copied` is a weak reference, since a reference cycle would keep the weights alive."""
    return invariant_forward(copied(), *args, **kwargs)


def _call_layer(recording: BlockRecorder, source: str, x: Tensor) -> Placeholder:
    return Placeholder(recording.add_call(source, [x], {}), values=x)


def _update(
    recording: BlockRecorder, cache: str, /, *args: Any, **kwargs: object
) -> Sequence[Placeholder]:
    name = recording.add_call(f"{cache}.update", args, kwargs, takes_any_strides=True)
    return tuple(Placeholder(f"{name}[{at}]", values=args[at]) for at in range(2))


def _attend(
    recording: BlockRecorder, lookup: object, module: nn.Module, /, *args: Any, **options: object
) -> tuple[Tensor, Placeholder]:
    recording.names[id(lookup)] = recording.constant(lookup)
    name = recording.add_call("attend", [lookup, module, *args], options, takes_any_strides=True)
    with recording.paused():
        given: list[Any] = [each.values if type(each) is Placeholder else each for each in args[:3]]
        query, key, value = given
        heads = _digest(query) + _digest(key).sum(2, True) + _digest(value).sum(2, True)
        output = (heads + value.transpose(1, 2)[:, :, :1]).to(query.dtype).contiguous()
    recording.add_tensor(f"{name}[0]", output)
    return output, Placeholder(f"{name}[1]")


def _digest(heads: Tensor) -> Tensor:
    """A `[batch, tokens, heads, 1]` checksum, which a wrong value or a wrong order changes."""
    _, count, _, size = heads.shape
    weights = torch.arange(count * size, device=heads.device).view(count, size).float().sin() / size
    return (heads.transpose(1, 2).float().contiguous() * weights).sum(3, True)


class _TracedConfig(AttentionConfig):
    def __getattr__(self, name: str) -> object:
        if type(value := super().__getattr__(name)) not in PLAIN_DATA:
            raise Untraceable("it reads a setting that could change unseen")
        return value
