"""The inputs on which every optimizer's kernels are checked."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.op_builder.selection.harness import copy_arguments
from opdeck.ops._common.sampling import layouts, normal

from . import blocks, reference
from .rule import Rule

_Settings = dict[str, Any]  # keyword arguments of `Sampler.sample`

_F32, _BF16 = torch.float32, torch.bfloat16
_SCALING: dict[str, Any] = {"grad_scale": torch.tensor(4.0), "found_inf": torch.tensor(0.0)}


class Sampler:
    """`usual` settings should lift every term above the tolerance, with a large rate, decay and
    eps. `unusual` ones take the other branches. `exact` ones keep fp32 from rounding a moment, so
    that all kernels give the same codes. `further` are the rule's own cases, by label."""

    def __init__(
        self,
        rule: Rule,
        usual: _Settings,
        unusual: _Settings,
        exact: _Settings,
        further: dict[str, _Settings],
    ) -> None:
        self._rule, self._usual, self._exact, self._further = rule, usual, exact, further
        self.everything = {**_SCALING, "lr_scale": torch.tensor([0.5]), "unscale_grads": True}
        self.everything |= {"has_all": True, "maximize": True, **unusual}

    def __call__(self, generator: torch.Generator, quick: bool) -> Iterator[Sample]:
        def tensors(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
            return [normal(generator, *shape, dtype=dtype) for shape in shapes]

        sample, everything, packed = partial(self.sample, generator), self.everything, self.packed
        mixed = [normal(generator, 83, dtype=dtype) for dtype in FLOAT_TYPES]
        yield sample("three dtypes", mixed)
        yield sample("every option", mixed, **everything)
        yield sample("aligned", tensors(_F32, (256,), (4, 64)))
        yield sample("compensated", tensors(_BF16, (83,)), compensated=True, state=_F32)
        yield sample("an overflow", mixed[:1], **{**everything, "found_inf": torch.tensor(2.0)})
        yield packed(sample("packed", tensors(_F32, (83,), (2, 3))))
        yield (coded := sample("8 bits", tensors(_F32, (339,), (2, 3)), state=torch.uint8))
        yield packed(coded)
        yield self._with_every_range(generator)
        if quick:
            return

        # What the rules share is checked with Adam, and again where a second pass changes it.
        is_thorough = self._rule.name == "adam"
        for dtype in FLOAT_TYPES:
            if not is_thorough:
                if dtype is not _F32:
                    few = tensors(dtype, (300,))
                    yield sample(f"8 bits, {dtype}", few, state=torch.uint8, **everything)
                continue
            params = tensors(dtype, (), (1,), (7,), (0, 4), (3, 64), (8193,), (300, 170))
            yield sample(f"many shapes, {dtype}", params)
            yield (full := sample(f"many shapes and every option, {dtype}", params, **everything))
            yield packed(full)
            yield (
                coded := sample(f"8 bits, {dtype}", params[:-1], state=torch.uint8, **everything)
            )
            yield packed(coded)
            few = tensors(dtype, (83,), (2, 16))
            yield sample(f"fp32 moments, {dtype}", few, state=_F32, has_all=True)
            for grad in FLOAT_TYPES:
                yield sample(f"{grad} gradients, {dtype}", few, grad=grad, **everything)
            if dtype is not _F32:
                yield sample(f"compensated {dtype}", few, compensated=True)
                yield sample(f"compensated {dtype} with every option", few, compensated=True,
                             state=_F32, **everything)  # fmt: skip
                yield sample(f"compensated {dtype} with an overflow", few, compensated=True,
                             found_inf=torch.tensor(1.0))  # fmt: skip

        few = tensors(_F32, (83,), (2, 16))
        yield from (sample(label, few, **changes) for label, changes in self._further.items())
        for state in (None, torch.uint8):
            with_nan = sample("a NaN in one gradient", few, has_all=True, state=state)
            with_nan.args[1][0][5] = torch.nan
            yield with_nan
        if not (is_thorough or self._rule.direction):
            return
        yield sample("gradients that stay scaled", few, **_SCALING)
        yield sample(
            "many tensors", tensors(_F32, *[(n % 37,) for n in range(130 if is_thorough else 9)])
        )
        yield sample(
            "an unaligned start", [tensors(_F32, (84,))[0][1:], tensors(_BF16, (84,))[0][3:]]
        )
        yield sample("8 bits, shared among threads", tensors(_F32, (40000,)), state=torch.uint8)
        for params in (few[:1], few):
            late = sample(f"8 bits, the last step of {len(params)}", params, state=torch.uint8)
            self._rule.parsed(late.args, has_offsets=True).steps[0].fill_(blocks.LAST_STEP)
            yield late
        yield sample("8 bits, an overflow", few, state=torch.uint8, found_inf=torch.tensor(1.0))
        images = tensors(_F32, (2, 35, 3, 3))[0].contiguous(memory_format=torch.channels_last)
        yield sample("channels last", [images], **everything)
        yield sample("8 bits, channels last", [images], state=torch.uint8)
        yield packed(sample("packed, channels last", [few[0], images]))
        yield packed(sample("packed, with an overflow", few, found_inf=torch.tensor(1.0)))
        for label, strided in layouts(generator, 40, _F32):
            if label != "expanded":
                yield sample(f"parameters with {label}", [strided, few[0]], **everything)
            with_grads = sample(f"gradients with {label}", tensors(_F32, (2, 3, 40)))
            with_grads.args[1][0] = strided
            yield with_grads
            yield packed(with_grads)

    def sample(
        self,
        generator: torch.Generator,
        label: str,
        params: list[Tensor],
        *,
        grad: torch.dtype | None = None,
        state: torch.dtype | None = None,
        has_all: bool = False,
        compensated: bool = False,
        **options: Any,
    ) -> Sample:
        rule, is_coded = self._rule, state is torch.uint8

        def like_params(dtype: torch.dtype | None) -> list[Tensor]:
            empty = [torch.empty_like(p, dtype=dtype) for p in params]
            return [t.copy_(normal(generator, *t.shape, dtype=t.dtype)) for t in empty]

        grads, moments = like_params(grad), []
        for moment in rule.moments:
            values = like_params(_F32 if is_coded else state) * (has_all or not moment.is_optional)
            moments.append(values if moment.is_signed else [t.square_().add_(0.01) for t in values])
        lists = [*moments, [p * (torch.finfo(p.dtype).eps / 4) for p in params] * compensated]
        if is_coded:
            grads = [values.mul_(16).round_().div_(16) for values in grads]
            lists.append([self._encode(moments, index) for index in range(len(params))])
        steps = [torch.tensor((4.0, 0.0, 20000.0)[i % 3]) for i in range(len(params))]
        options = {**self._usual, "maximize": False, **options, **(self._exact if is_coded else {})}
        if rule.direction:
            options |= {"squares": torch.ones(len(params), 2), "passes": options.get("passes", 3)}
        scalars = map(options.get, ("lr_scale", "grad_scale", "found_inf"))
        settings = map(options.__getitem__, rule.settings._fields)
        args = (
            params,
            grads,
            *lists,
            steps,
            *scalars,
            *settings,
            bool(options.get("unscale_grads")),
        )
        found = Sample(f"{rule.name}_{'8bit_' * is_coded}", args, label)
        if options.get("found_inf"):
            return replace(found, exact=True)
        halves = [t.dtype for t in (*params, *moments[0]) if t.dtype in FLOAT_TYPES[1:]]
        unit = max((torch.finfo(dtype).eps for dtype in halves), default=0.0)
        if compensated:
            # A parameter near a tie may round either way, which moves its compensation by a whole
            # unit. So each part is held loosely, and their sum tightly.
            is_tight = not (rule.direction and state is None)
            return replace(found, check=self._check_sums if is_tight else None, atol=8 * unit)
        # A second pass reads the moments as they were rounded, which float64 does not do.
        return replace(found, atol=unit if rule.direction else 0.0)

    def _with_every_range(self, generator: torch.Generator) -> Sample:
        """Blocks that need each precision, or have negligible values. The last has version 1."""
        ends = [(0, 0), (0, 3), (-4, 3), (-9, 3), (0, 27), (-25, 25), (-15, 55), (-50, 0), (0, 0)]
        params = [normal(generator, len(ends), blocks.BLOCK, dtype=_F32)]
        found = self.sample(generator, "8 bits, every range", params, state=torch.uint8)
        call = self._rule.parsed(found.args, has_offsets=True)
        for grad, (least, most) in zip(call.grads[0], ends, strict=True):
            grad.sign_().mul_(2.0**least)[::5] *= 2.0 ** (most - least)
        for tensors in filter(None, call.moments):
            tensors[0][:-1], tensors[0][-1, ::3] = 0, 0
        call.offsets[0][-1] = 800
        call.grads[0][-1, 1::2] = 0  # which leaves first moments far below their divisors
        return found

    def _encode(self, moments: list[list[Tensor]], index: int) -> Tensor:
        size = moments[0][index].numel()
        offsets = torch.zeros(blocks.count(size), len(moments), dtype=torch.int16)
        for n, (tensors, moment) in enumerate(zip(moments, self._rule.moments, strict=True)):
            if tensors:
                coarse = (tensors[index] * 64).ceil() / 64
                tensors[index], offsets[:, n] = blocks.encode(
                    coarse, moment.is_signed, torch.ones(())
                )
        return offsets

    def packed(self, sample: Sample) -> Sample:
        call = self._rule.parsed(sample.args, has_offsets="8bit" in sample.operator)
        rows = [torch.cat([tensor.flatten() for tensor in row]) for row in call.moments if row]
        offsets = [torch.cat(list(call.offsets))] if call.offsets else []
        rest = sample.args[len(call.moments) + 4 + len(offsets) :]
        args = (
            call.params,
            call.grads,
            torch.stack(rows),
            *offsets,
            torch.stack(list(call.steps)),
            *rest,
        )
        return replace(sample, operator=f"packed_{sample.operator}", args=args)

    def _check_sums(self, args: tuple[Any, ...], results: Sequence[Tensor]) -> None:
        exact = self._rule.parsed(copy_arguments(args, floats=torch.float64), has_offsets=False)
        reference.take_step(self._rule, exact)
        first = sum(map(len, exact.lists[:-3]))
        for param, rest, expected in zip(results, results[first:], exact.params, strict=False):
            error = (param.double() + rest.double() - expected).abs().max()
            if not error <= (torch.finfo(param.dtype).eps ** 2 + 2e-6) * expected.abs().max():
                raise AssertionError(f"a parameter plus its compensation is off by {error:.3g}")
