"""Measures the inputs of linear layers on sample data, for GPTQ rounding."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from opdeck._utils.torch_internals import Args, Kwargs
from opdeck.inject.verification import Sample, run_on
from opdeck.nn.layers import matrices

from .planning import Plan
from .probing import Prober, Use
from .structure import output_head

# One pass may hold this many bytes of `x.T @ x`, or a quarter of the weights' bytes if that is
# more.
_LEAST_BUDGET = 256 << 20


def check_samples(calibration: Sample | Iterable[Sample], quantize: str | None) -> list[Sample]:
    if quantize is None:
        raise ValueError("calibration needs quantize='int8' or 'int4'")
    if isinstance(calibration, (Tensor, Mapping, str)) or not isinstance(calibration, Iterable):
        calibration = [calibration]
    samples: list[Sample] = list(calibration)  # type: ignore[arg-type]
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
    """Group the layers to calibrate by forward pass, within a memory budget.

    Those are the layers under 8 bits, or all of them in an int8 model. Ranks must agree on the
    groups, so this runs before the model is sharded.
    """
    head = output_head(model)
    narrow = [name for name, precisions in plan.items() if precisions[0].bits < 8]
    prober, weights = Prober(), {}
    for name in narrow or plan:
        layer = model.get_submodule(name)
        if prober.use_of(layer) is Use.LINEAR:
            weights[name] = matrices(layer)["weight"]
    budget = max(_LEAST_BUDGET, sum(weight.nbytes for weight in weights.values()) // 4)
    passes: list[list[str]] = [[]]
    held = 0
    for name, weight in weights.items():
        if model.get_submodule(name) is not head:  # the head may be tied to the embeddings
            size = 4 * weight.shape[1] ** 2
            if held and held + size > budget:
                passes.append([])
                held = 0
            passes[-1].append(name)
            held += size
    return passes


def measure(
    model: nn.Module, passes: list[list[str]], samples: list[Sample]
) -> Iterator[tuple[str, Tensor | None]]:
    """Yield each layer's name and `x.T @ x`, which is None if no sample reaches the layer.

    A pass runs only when its first layer is asked for, so it sees the errors of the layers that the
    caller has quantized by then.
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


def _add(
    moments: dict[str, Tensor], name: str, mask: object, _: nn.Module, args: Args, kwargs: Kwargs
) -> None:
    x = (*args, *kwargs.values())[0]
    if isinstance(mask, Tensor) and mask.shape == x.shape[:-1]:
        x = x[mask.to(x.device).bool()]
    x = x.reshape(-1, x.shape[-1]).float()
    if name not in moments:
        moments[name] = x.new_zeros(x.shape[1], x.shape[1])
    with torch.autocast(x.device.type, enabled=False):
        moments[name].addmm_(x.T, x)
