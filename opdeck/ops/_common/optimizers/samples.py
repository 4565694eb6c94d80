"""The inputs on which every optimizer's kernels are checked."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES, HALF_TYPES
from opdeck.op_builder import Sample
from opdeck.op_builder.selection.harness import copy_arguments
from opdeck.ops._common.sampling import layouts, normal, with_gaps

from . import blocks, reference
from .rule import FIRST_PASS, SECOND_PASS, Rule

_Settings = dict[str, Any]  # keyword arguments of `Sampler.sample`

_F32, _BF16, _CODES = torch.float32, torch.bfloat16, torch.uint8
# Three tensors, with tails along both dimensions and after two blocks of codes.
_RAGGED = ((19, 3), (83,), (3, 211))
_SCALES = (1.0, 1 / 16, 16.0)  # of the parameters in turn
_SCALING: dict[str, Any] = {"grad_scale": torch.tensor(4.0), "found_inf": torch.tensor(0.0)}


class Sampler:
    """The `samples` function of one optimizer's op.

    Args:
        rule: Its update rule.
        usual: Settings with a learning rate, decay and eps large enough for every term to show
            above the tolerance.
        unusual: Settings that differ from those in every value, and take the other branches.
        exact: Replaces usual settings in the samples with 8-bit moments. All kernels give the same
            codes only if fp32 rounds no moment, so these betas, like the unusual ones, have few
            bits.
        further: The rule's own cases, by label.
    """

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
        yield from self._quick(generator)
        if quick:
            return
        yield from self._for_every_rule(generator)
        # What the rules share is checked with Adam, and again where a second pass changes it.
        if self._rule.name == "adam":
            yield from self._in_every_dtype(generator)
        if self._rule.name == "adam" or self._rule.direction:
            yield from self._in_every_layout(generator)

    def _quick(self, generator: torch.Generator) -> Iterator[Sample]:
        """Each of the four operators is called with both the usual and the unusual settings."""
        sample, everything, packed = partial(self.sample, generator), self.everything, self.packed
        mixed = [normal(generator, 83, dtype=dtype) for dtype in FLOAT_TYPES]
        ragged, aligned = (
            _params(generator, _F32, *_RAGGED),
            _params(generator, _F32, (256,), (4, 64)),
        )
        halves = _params(generator, _BF16, (83,))
        yield sample("three dtypes", mixed)
        yield from self._and_packed(sample("every option", ragged, is_strided=True, **everything))
        # A loss scale that is not written back, and leaves gradients that are smaller than eps.
        scales: _Settings = {"grad_scale": torch.tensor(1024.0), "lr_scale": torch.tensor(3.0)}
        yield sample("aligned", aligned, **scales)
        yield packed(sample("aligned", aligned))
        yield sample("compensated", halves, compensated=True, state=_F32)
        yield sample("an overflow", mixed[:1], **{**everything, "found_inf": torch.tensor(2.0)})

        full = sample("8 bits, every option", ragged, state=_CODES, is_strided=True, **everything)
        yield from self._and_packed(full)
        yield from self._and_packed(self._with_every_range(generator))
        yield sample("8 bits, compensated", halves, compensated=True, state=_CODES)
        yield sample("8 bits, a skipped step", halves, state=_CODES, found_inf=torch.tensor(1.0))
        if self._rule.direction:
            for state, passes in ((None, FIRST_PASS), (_CODES, SECOND_PASS)):
                one_pass = sample(f"pass {passes}", aligned, state=state, passes=passes)
                yield from self._and_packed(one_pass)

    def _and_packed(self, sample: Sample) -> Iterator[Sample]:
        yield sample
        yield self.packed(sample)

    def _for_every_rule(self, generator: torch.Generator) -> Iterator[Sample]:
        sample, everything = partial(self.sample, generator), self.everything
        few = _params(generator, _F32, (83,), (2, 16))
        yield from (sample(label, few, **changes) for label, changes in self._further.items())
        scales: _Settings = {"grad_scale": torch.tensor(0.5), "lr_scale": torch.tensor(3.0)}
        for state, kind in ((None, "floats"), (_CODES, "8 bits")):
            with_nan = sample(f"{kind}, a NaN in one gradient", few, has_all=True, state=state)
            with_nan.args[1][0][5] = torch.nan
            yield with_nan
            both = [
                sample(f"{kind}, gradients that stay scaled", few, state=state, **scales),
                sample(f"{kind}, an overflow", few, state=state, found_inf=torch.tensor(1.0)),
            ]
            for dtype in HALF_TYPES:
                params = _params(generator, dtype, (300,), (83,))
                both.append(sample(f"{kind}, {dtype}", params, state=state, **everything))
            if self._rule.direction:
                passes = FIRST_PASS if state else SECOND_PASS
                both.append(sample(f"{kind}, pass {passes}", few, state=state, passes=passes))
            for each in both:
                yield from self._and_packed(each)
            params = [normal(generator, *shape, dtype=_BF16) for shape in _RAGGED]
            options: _Settings = {"state": state or _F32, "compensated": True, "is_strided": True}
            yield sample(f"{kind}, compensated", params, **options)
            many = _params(generator, _F32, *[(n % 5,) for n in range(67)])
            yield self.packed(sample(f"{kind}, many tensors", many, state=state))
        long = _params(generator, _F32, (7699,), (3,), (5,))
        yield sample("8 bits, 31 blocks", long, state=_CODES)
        # Far beyond 16-bit floats on both sides, as far as fp32 can square them.
        extreme = sample("extreme gradients", _params(generator, _F32, (3, 40)))
        call = self._rule.parsed(extreme.args, has_offsets=False)
        sizes = torch.tensor([[1e-15], [1.0], [1e15]], dtype=_F32)
        call.grads[0].mul_(sizes)
        for tensors, moment in zip(call.moments, self._rule.moments, strict=True):
            for tensor in tensors:
                tensor.mul_(sizes if moment.is_signed else sizes.square())
        yield extreme

    def _in_every_dtype(self, generator: torch.Generator) -> Iterator[Sample]:
        sample, everything = partial(self.sample, generator), self.everything
        for dtype in FLOAT_TYPES:
            params = _params(generator, dtype, (), (1,), (7,), (0, 4), (3, 64), (8193,), (300, 170))
            yield sample(f"many shapes, {dtype}", params)
            full = sample(f"many shapes and every option, {dtype}", params, **everything)
            yield from self._and_packed(full)
            coded = sample(f"8 bits, {dtype}", params[:-1], state=_CODES, **everything)
            yield from self._and_packed(coded)
            few = _params(generator, dtype, (83,), (2, 16))
            yield sample(f"fp32 moments, {dtype}", few, state=_F32, has_all=True)
            for grad in FLOAT_TYPES:
                yield sample(f"{grad} gradients, {dtype}", few, grad=grad, **everything)
            if dtype is not _F32:
                compensated = partial(sample, params=few, compensated=True)
                yield compensated(f"compensated {dtype}")
                yield compensated(f"compensated {dtype}, every option", state=_F32, **everything)
                yield compensated(f"compensated {dtype}, an overflow", found_inf=torch.tensor(1.0))

    def _in_every_layout(self, generator: torch.Generator) -> Iterator[Sample]:
        sample, everything, packed = partial(self.sample, generator), self.everything, self.packed
        tensors = partial(_params, generator)
        few, count = tensors(_F32, (83,), (2, 16)), 19 if self._rule.direction else 130
        yield sample("many tensors", tensors(_F32, *[(n % 37,) for n in range(count)]))
        yield sample("8 bits, many tensors", tensors(_F32, *[(3,)] * 19), state=_CODES)
        yield sample(
            "an unaligned start", [tensors(_F32, (84,))[0][1:], tensors(_BF16, (84,))[0][3:]]
        )
        yield sample("8 bits, shared among threads", tensors(_F32, (40000,)), state=_CODES)
        for params in (few[:1], few):
            late = sample(f"8 bits, the last step of {len(params)}", params, state=_CODES)
            self._rule.parsed(late.args, has_offsets=True).steps[0].fill_(blocks.LAST_STEP)
            yield late
        images = tensors(_F32, (2, 35, 3, 3))[0].contiguous(memory_format=torch.channels_last)
        yield sample("channels last", [images], **everything)
        yield sample("8 bits, channels last", [images], state=_CODES)
        yield packed(sample("packed, channels last", [few[0], images]))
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
        is_strided: bool = False,
        **options: Any,
    ) -> Sample:
        """A call on `params`, with random gradients and state.

        `grad` and `state` are their dtypes, where uint8 means 8-bit moments. `has_all` includes the
        optional moment. `options` override the usual settings.
        """
        rule, is_coded = self._rule, state is _CODES
        if is_coded:  # decay may be added to the gradients, which must have few bits
            params = [(param * 16).round() / 16 for param in params]

        def like_params(dtype: torch.dtype | None) -> list[Tensor]:
            empty = [torch.empty_like(p, dtype=dtype) for p in params]
            return [t.copy_(normal(generator, *t.shape, dtype=t.dtype)) for t in empty]

        grads, moments = like_params(grad), []
        for moment in rule.moments:
            values = like_params(_F32 if is_coded else state)
            if moment.is_optional and not has_all:
                values = []
            moments.append(values if moment.is_signed else [t.square_().add_(0.01) for t in values])
        compensations = [p * (torch.finfo(p.dtype).eps / 4) for p in params] if compensated else []
        lists = [*moments, compensations]
        offsets = []
        if is_coded:
            grads = [values.mul_(16).round_().div_(16) for values in grads]
            offsets = [[self._encode(moments, index) for index in range(len(params))]]
        if is_strided:
            params, grads, *lists = (list(map(with_gaps, each)) for each in (params, grads, *lists))
        steps = [torch.tensor((4.0, 0.0, 20000.0)[i % 3]) for i in range(len(params))]
        options = {**self._usual, "maximize": False, **(self._exact if is_coded else {}), **options}
        if rule.direction:
            squares = 0.5 + torch.rand(len(params), 2, generator=generator, dtype=_F32)
            options = {"squares": squares, "passes": FIRST_PASS | SECOND_PASS, **options}
            if options["passes"] == SECOND_PASS:  # the first has counted the step
                steps = [step + 1 for step in steps]
        scalars = map(options.get, ("lr_scale", "grad_scale", "found_inf"))
        settings = map(options.__getitem__, rule.settings._fields)
        args = (
            params,
            grads,
            *lists,
            *offsets,
            steps,
            *scalars,
            *settings,
            bool(options.get("unscale_grads")),
        )
        found = Sample(f"{rule.name}_8bit_" if is_coded else f"{rule.name}_", args, label)
        if options.get("found_inf"):
            return replace(found, exact=True)
        halves = [t.dtype for t in (*params, *moments[0]) if t.dtype in HALF_TYPES]
        unit = max((torch.finfo(dtype).eps for dtype in halves), default=0.0)
        if compensated:
            # A parameter near a tie may round either way, which moves its compensation by a whole
            # ULP. So each of the two gets a loose tolerance, and their sum a tight one.
            is_tight = not (rule.direction and state is None)
            check = partial(self._check_sums, is_coded) if is_tight else None
            return replace(found, check=check, atol=8 * unit)
        # A second pass reads the moments as they were rounded, which float64 does not do.
        return replace(found, atol=unit if rule.direction else 0.0)

    def _with_every_range(self, generator: torch.Generator) -> Sample:
        """Blocks that need each precision, or have negligible values. The last has version 1."""
        ends = [(0, 0), (0, 3), (-4, 3), (-9, 3), (0, 27), (-25, 25), (-15, 55), (-50, 0), (0, 0)]
        params = [normal(generator, len(ends), blocks.BLOCK, dtype=_F32)]
        found = self.sample(generator, "8 bits, every range", params, state=_CODES)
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
        """The same call, for the packed operator."""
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

    def _check_sums(self, is_coded: bool, args: tuple[Any, ...], results: Sequence[Tensor]) -> None:
        exact = self._rule.parsed(copy_arguments(args, floats=torch.float64), has_offsets=is_coded)
        reference.take_step(self._rule, exact)
        first = sum(map(len, exact.lists[:-3]))
        for param, rest, expected in zip(results, results[first:], exact.params, strict=False):
            error = (param.double() + rest.double() - expected).abs().max()
            # The update has fp32's error too, so a small parameter gets a unit normal one's share.
            size = expected.abs().max()
            if not error <= torch.finfo(param.dtype).eps ** 2 * size + 2e-6 * size.clamp(min=2):
                raise AssertionError(f"a parameter plus its compensation is off by {error:.3g}")


def _params(
    generator: torch.Generator, dtype: torch.dtype, *shapes: tuple[int, ...]
) -> list[Tensor]:
    scaled = zip(shapes, itertools.cycle(_SCALES), strict=False)
    return [normal(generator, *shape, dtype=dtype) * scale for shape, scale in scaled]
