"""Measures linear layers' inputs on samples, for error-compensated rounding."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from opdeck._utils.tensors import is_conv1d
from opdeck.inject.verification import run_on
from opdeck.nn import QuantizedLinear

from .layers import quantized_class
from .planning import Plan, output_head

# The measurements of one pass may hold so many bytes, or a quarter of the layers' if that is more.
_LEAST_BUDGET = 256 << 20


def check_samples(calibration: Any, quantize: str | None) -> list[Any]:
    if quantize is None:
        raise ValueError("calibration needs quantize='int8' or 'int4'")
    is_many = isinstance(calibration, Iterable) and not isinstance(
        calibration, (Tensor, Mapping, str)
    )
    samples = list(calibration) if is_many else [calibration]
    if not samples:
        raise ValueError("calibration holds no sample")
    for sample in samples:
        if not isinstance(sample, (Tensor, tuple, Mapping)):
            raise TypeError(
                "a calibration sample is the model's input: a tensor, such as a tokenizer's ids, "
                f"a tuple of arguments or a dict of keyword arguments, not {type(sample).__name__}"
            )
    return samples


def in_passes(model: nn.Module, plan: Plan) -> list[list[str]]:
    """The names of the layers with the fewest bits, in runs that one pass measures together.

    Ranks must agree on them, so this sees the model before it is split.
    """
    least, head = min(bits for bits, _ in plan.values()), output_head(model)
    layers: Any = {name: model.get_submodule(name) for name in plan if plan[name][0] == least}
    layers = {n: layer for n, layer in layers.items() if quantized_class(layer) is QuantizedLinear}
    budget = max(_LEAST_BUDGET, sum(layer.weight.nbytes for layer in layers.values()) // 4)
    passes: list[list[str]] = [[]]
    held = 0
    for name, layer in layers.items():
        if layer is not head:  # it may be a table of embeddings too
            size = 4 * layer.weight.shape[0 if is_conv1d(layer) else 1] ** 2
            if held and held + size > budget:
                passes.append([])
                held = 0
            passes[-1].append(name)
            held += size
    return passes


def measure(
    model: nn.Module, passes: list[list[str]], samples: list[Any]
) -> Iterator[tuple[str, Tensor | None]]:
    """Each layer's `x.T @ x`, or None if no sample reaches it.

    A pass runs only when its first layer is asked for, and so sees the errors of those before.
    """
    for names in passes:
        moments: dict[str, Tensor] = {}
        for sample in samples:
            mask = sample.get("attention_mask") if isinstance(sample, Mapping) else None
            with contextlib.ExitStack() as hooks:
                for name in names:
                    register = model.get_submodule(name).register_forward_pre_hook
                    hooks.enter_context(
                        register(partial(_add, moments, name, mask), with_kwargs=True)
                    )
                run_on(model, sample)
        for name in names:
            if name in moments and not moments[name].isfinite().all():
                raise ValueError(f"calibration: the input of {name} holds a NaN or an infinity")
            yield name, moments.pop(name, None)


def _add(moments: dict[str, Tensor], name: str, mask: Any, _: Any, args: Any, kwargs: Any) -> None:
    x = (*args, *kwargs.values())[0]
    if isinstance(mask, Tensor) and mask.shape == x.shape[:-1]:
        x = x[mask.to(x.device).bool()]
    x = x.reshape(-1, x.shape[-1]).float()
    if name not in moments:
        moments[name] = x.new_zeros(x.shape[1], x.shape[1])
    with torch.autocast(x.device.type, enabled=False):
        moments[name].addmm_(x.T, x)
