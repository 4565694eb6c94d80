"""The inputs on which every Adam kernel is checked."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opdeck.op_builder import Sample, copy_arguments
from opdeck.ops._sampling import FLOAT_TYPES, layouts, normal

from . import reference

_F32, _BF16 = torch.float32, torch.bfloat16
# A large rate, decay and eps lift every term above the tolerance.
_OPTIONS = reference.Options(lr=0.1, eps=1e-2, weight_decay=0.3, decoupled=True)


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    def tensors(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
        return [normal(generator, *shape, dtype=dtype) for shape in shapes]

    def sample(label: str, params: list[Tensor], **options: Any) -> Sample:
        return _sample(generator, label, params, **options)

    scaling = {"grad_scale": torch.tensor(3.0), "found_inf": torch.tensor(0.0)}
    everything = {**scaling, "lr_scale": torch.tensor([0.5]), "unscale_grads": True}
    everything |= {"amsgrad": True, "maximize": True, "decoupled": False}
    mixed = [normal(generator, 83, dtype=dtype) for dtype in FLOAT_TYPES]
    yield sample("three dtypes", mixed)
    yield sample("every option", mixed, **everything)
    yield sample("aligned", tensors(_F32, (256,), (4, 64)))
    yield sample("compensated", tensors(_BF16, (83,)), compensated=True, state=_F32)
    yield sample("an overflow", mixed[:1], **{**everything, "found_inf": torch.tensor(2.0)})
    yield _packed(sample("packed", tensors(_F32, (83,), (2, 3))))
    if quick:
        return

    for dtype in FLOAT_TYPES:
        params = tensors(dtype, (), (1,), (7,), (0, 4), (3, 64), (8193,), (300, 170))
        yield sample(f"many shapes, {dtype}", params)
        yield sample(f"many shapes and every option, {dtype}", params, **everything)
        yield _packed(sample(f"packed, with every option, {dtype}", params, **everything))
        few = tensors(dtype, (83,), (2, 16))
        yield sample(f"fp32 moments, {dtype}", few, state=_F32, amsgrad=True)
        for grad in FLOAT_TYPES:
            yield sample(f"{grad} gradients, {dtype}", few, grad=grad, **everything)
        if dtype is not _F32:
            yield sample(f"compensated {dtype}", few, compensated=True)
            yield sample(f"compensated {dtype} with every option", few, compensated=True,
                         state=_F32, **everything)  # fmt: skip
            yield sample(f"compensated {dtype} with an overflow", few, compensated=True,
                         found_inf=torch.tensor(1.0))  # fmt: skip

    few = tensors(_F32, (83,), (2, 16))
    yield sample("no decay", few, weight_decay=0.0, eps=1e-8)
    yield sample("no bias correction", few, bias_correction=False)
    yield sample("betas of zero", few, beta1=0.0, beta2=0.0)
    yield sample("gradients that stay scaled", few, **scaling)
    yield sample("many tensors", tensors(_F32, *[(n % 37,) for n in range(130)]))
    yield sample("an unaligned start", [tensors(_F32, (84,))[0][1:], tensors(_BF16, (84,))[0][3:]])
    images = tensors(_F32, (2, 5, 3, 3))[0].contiguous(memory_format=torch.channels_last)
    yield sample("channels last", [images], **everything)
    yield _packed(sample("packed, channels last", [few[0], images]))
    yield _packed(sample("packed, with an overflow", few, found_inf=torch.tensor(1.0)))
    for label, strided in layouts(generator, 40, _F32):
        if label != "expanded":
            yield sample(f"parameters with {label}", [strided, few[0]], **everything)
        with_grads = sample(f"gradients with {label}", tensors(_F32, (2, 3, 40)))
        with_grads.args[1][0] = strided
        yield with_grads
        yield _packed(with_grads)
    with_nan = sample("a NaN in one gradient", few, amsgrad=True)
    with_nan.args[1][0][5] = torch.nan
    yield with_nan


def _sample(
    generator: torch.Generator,
    label: str,
    params: list[Tensor],
    *,
    grad: torch.dtype | None = None,
    state: torch.dtype | None = None,
    amsgrad: bool = False,
    compensated: bool = False,
    **options: Any,
) -> Sample:
    def like_params(dtype: torch.dtype | None) -> list[Tensor]:
        empty = [torch.empty_like(p, dtype=dtype) for p in params]
        return [t.copy_(normal(generator, *t.shape, dtype=t.dtype)) for t in empty]

    def second_moments() -> list[Tensor]:
        return [t.square_().add_(0.01) for t in like_params(state)]

    args = (
        params,
        like_params(grad),
        like_params(state),
        second_moments(),
        second_moments() if amsgrad else [],
        [p * (torch.finfo(p.dtype).eps / 4) for p in params] if compensated else [],
        [torch.tensor((4.0, 0.0, 20000.0)[i % 3]) for i in range(len(params))],
        *_OPTIONS._replace(**options),
    )
    if options.get("found_inf"):
        return Sample("adam_", args, label, exact=True)
    if not compensated:
        return Sample("adam_", args, label)
    # A parameter near a tie may round either way, which moves its compensation by a whole unit.
    # So each part is held loosely, and their sum tightly.
    unit = 8 * torch.finfo(params[0].dtype).eps
    return Sample("adam_", args, label, check=_check_compensated, atol=unit)


def _packed(sample: Sample) -> Sample:
    params, grads, *moments, _, steps = sample.args[:7]
    rows = [torch.cat([tensor.flatten() for tensor in row]) for row in moments if row]
    args = (params, grads, torch.stack(rows), torch.stack(steps), *sample.args[7:])
    return replace(sample, operator="packed_adam_", args=args)


def _check_compensated(args: tuple[Any, ...], results: Sequence[Tensor]) -> None:
    exact = copy_arguments(args, floats=torch.float64)
    reference.adam_(*exact)
    count = len(args[0])
    compensations = results[-2 * count : -count]
    for param, rest, expected in zip(results, compensations, exact[0], strict=False):
        error = (param.double() + rest.double() - expected).abs().max()
        if not error <= (torch.finfo(param.dtype).eps ** 2 + 2e-6) * expected.abs().max():
            raise AssertionError(f"a parameter plus its compensation is off by {error:.3g}")
