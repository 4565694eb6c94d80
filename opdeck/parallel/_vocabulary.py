"""Finds the output head and the token embeddings that can be split by vocabulary."""

import contextlib
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from opdeck._stand_ins import skeleton

from ._modules import has_plain_weight


def vocabulary_layers(model: nn.Module, ranks: int) -> list[nn.Module]:
    """Layers that share a weight are split all together or not at all."""
    ties = []
    for getter in ("get_output_embeddings", "get_input_embeddings"):
        found: Any = None
        with contextlib.suppress(AttributeError, NotImplementedError):
            found = getattr(model, getter)()
        if isinstance(found, nn.Module) and has_plain_weight(found):
            weight: Any = found.weight
            tied = [m for m in model.modules() if any(p is weight for p in m._parameters.values())]
            if len(weight) >= ranks and all(map(_splits, tied)) and tied not in ties:
                ties.append(tied)
    return [layer for tied in ties if _are_only_called(model, tied) for layer in tied]


def _splits(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Embedding):
        return type(layer) is nn.Linear
    known = type(layer) is nn.Embedding or type(layer).__name__.endswith("ScaledWordEmbedding")
    return known and layer.max_norm is None and not layer.scale_grad_by_freq


def _are_only_called(model: Any, layers: list[nn.Module]) -> bool:
    """Whether a trial shows that nothing else uses the layers' weight, and so needs all of it.

    It runs a copy whose parameters are zeros without memory. If that fails, the answer is no.
    """
    twin, uses = skeleton(model), []
    if any("forward" in vars(module) for module in twin.modules()):  # it would run the original
        return False

    class Watched(Tensor):
        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            uses.append(getattr(func, "__self__", None) not in (Tensor.dtype, Tensor.device))
            return super().__torch_function__(func, types, args, kwargs)

    for path, module in twin.named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if name in module._buffers and tensor is not None and not tensor.is_meta:
                module._buffers[name] = tensor.to("cpu", copy=True)
            elif tensor is not None:
                zeros = torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
                (module._buffers if name in module._buffers else module._parameters)[name] = zeros
        if model.get_submodule(path) in layers:
            module.forward = skeleton(module).forward
            module._parameters["weight"] = module.weight.as_subclass(Watched)

    ids = torch.ones(1, 2, dtype=torch.int64, device="cpu")
    takes = inspect.signature(twin.forward).parameters
    more = {"decoder_input_ids": ids} if "decoder_input_ids" in takes else {}
    with torch.no_grad(), torch.device("cpu"), torch.random.fork_rng(devices=[]):
        try:
            twin(ids, **more)
        except Exception:
            return False
        with contextlib.suppress(Exception):  # a loss may use the weight, or take other labels
            twin.train()(ids, **more, **{"labels": ids} if "labels" in takes else {})
    return not any(uses)
