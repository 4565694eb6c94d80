"""How far each value of a result may be from the exact one.

The tolerance is one ULP of the result's dtype, the sample's `atol`, and two measured terms.

Rounding errors grow with the terms of a sum and not with its total, which may cancel. So the
relative tolerance applies to a value's *scale*: the largest magnitude that it reaches when the
inputs are negated or shrunk at random, up to the result's largest value. That undoes cancellation,
and still gives a row of tiny values a tiny tolerance.

Some inputs are ill-conditioned, such as a norm's row with a large mean. So a value may also be off
by four times its *sensitivity*: how far the reference moves, in fp32, when the inputs are perturbed
in their last bits.

Both are measured by running the reference again, so they work for any operator.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from opdeck._utils.errors import tolerating
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import tree_map_only

from .arguments import Arguments

FP32_RTOL = 1e-5  # the relative error of a long sum in fp32
# One random draw misses a value's scale half of the time at worst, and a result has many values.
_DRAWS = 24
_FIRST_PERTURBED_DRAW = 4  # most comparisons end before this draw
_PERTURBATION = 2.0**-22  # two to four ULPs of fp32
_SENSITIVITY_FACTOR = 4
_NEIGHBOURS_FRACTION = 1 / 16  # with FP32_RTOL, five fp32 ULPs of the row's median
_NEIGHBOURS_LIMIT = 1000  # with FP32_RTOL, at most 1% of the value's own scale
_COTANGENT = 4.0  # about the largest cotangent that the gradient check draws
_GRADIENT_LIMIT = 1 / 8  # as a fraction of the gradient's largest value
_FP32_TINY = torch.finfo(torch.float32).tiny  # devices may flush smaller values to zero

Reference = Callable[[Arguments], list[Tensor]]


@dataclass(frozen=True)
class ToleranceRule:
    """`rtol` is relative to each value's scale.

    `is_strict` caps the measured terms at `rtol` times the result's largest value, however
    ill-conditioned the input is. `is_gradient` uses one scale for a whole row, and accepts either
    one-sided derivative at a point that is not differentiable.
    """

    rtol: float = FP32_RTOL
    atol: float | Tensor = 0.0
    is_strict: bool = False
    is_gradient: bool = False


class Tolerance:
    """The tolerances of one call's results, which start at their tightest and widen on demand.

    Each widening runs the reference, so a comparison stops at the first tolerance that passes.
    """

    def __init__(
        self, rule: ToleranceRule, reference: Reference, args: Arguments, expected: Sequence[Tensor]
    ) -> None:
        self._rule, self._reference, self._args, self._expected = rule, reference, args, expected
        self._generator = torch.Generator().manual_seed(0)
        # An integer tensor may hold packed values, which cannot be shrunk. The largest value of
        # each row of the result is then the scale.
        self._by_row = rule.is_gradient or any(map(_is_integer, tensors_in(args)))
        self._shrunk: list[list[Tensor]] = []
        self._perturbed: list[tuple[Sequence[Tensor], Sequence[Tensor]]] = []

    def widening(self, index: int, dtype: torch.dtype) -> Iterator[Tensor]:
        """Ever wider tolerances of a result that is stored as `dtype`, in float64."""
        rule, info, exact = self._rule, torch.finfo(dtype), _magnitudes(self._expected[index])
        least = info.eps * (exact + info.tiny) + min(info.tiny, _FP32_TINY)
        if index == 0 or not isinstance(rule.atol, Tensor):
            least = least + rule.atol
        scale = self._scale_of(exact)
        most = float(exact.max())
        if rule.is_gradient:
            # A whole gradient may cancel, so its terms may be as large as the cotangents. Past that
            # a limit is needed, since shrinking an input makes the gradient of 1 / x far larger.
            most = max(_COTANGENT, most * _GRADIENT_LIMIT / rule.rtol)
        sensitivity = torch.zeros_like(exact)

        def total() -> Tensor:
            loss = rule.rtol * scale.clamp(max=most) + _SENSITIVITY_FACTOR * sensitivity
            return least + (loss.clamp(max=rule.rtol * most) if rule.is_strict else loss)

        yield total()
        if negated := self._on_negated:
            scale = scale.maximum(
                self._scale_of(_magnitudes(negated[index]).clamp(max=self._largest))
            )
            yield total()
        for draw in range(_DRAWS):
            if shrunk := self._on_shrunk(draw):
                scale = torch.maximum(scale, self._scale_of(_magnitudes(shrunk[index])))
                yield total()
            if draw < _FIRST_PERTURBED_DRAW:
                continue
            pair = self._on_perturbed(draw - _FIRST_PERTURBED_DRAW)
            if all(pair):
                first, second = (results[index] for results in pair)
                if second.dtype.itemsize >= 4:  # a 16-bit result would move by whole ULPs
                    sensitivity = torch.maximum(
                        sensitivity, _magnitudes(first.double() - second.double())
                    )
                    yield total()

    def _scale_of(self, magnitudes: Tensor) -> Tensor:
        if magnitudes.dim() and self._by_row:
            return magnitudes.amax(-1, keepdim=True)
        if magnitudes.dim() and not self._rule.is_strict:
            # A fast tanh errs as much at a value that is near zero by chance as at its neighbours.
            neighbours = magnitudes.median(-1, keepdim=True).values * _NEIGHBOURS_FRACTION
            return magnitudes.maximum(neighbours.minimum(magnitudes * _NEIGHBOURS_LIMIT))
        return magnitudes

    @cached_property
    def _on_negated(self) -> list[Tensor]:
        """gelu(-x) is gelu(x) - x, and is computed with an error of that size."""
        return self._on_changed(torch.neg)

    @cached_property
    def _largest(self) -> float:
        """The inputs' largest magnitude. Without this cap, exp(-x) would get exp(x)'s tolerance."""
        floats = (t for t in tensors_in(self._args) if t.is_floating_point() and t.numel())
        return max((float(_magnitudes(tensor).max()) for tensor in floats), default=0.0)

    def _on_shrunk(self, draw: int) -> list[Tensor]:
        def shrink(tensor: Tensor) -> Tensor:
            powers = torch.randint(-3, 1, tensor.shape, generator=self._generator)
            return (tensor.double() * powers.double().exp2()).to(tensor.dtype)

        if draw == len(self._shrunk):
            self._shrunk.append(self._on_changed(shrink))
        return self._shrunk[draw]

    def _on_perturbed(self, draw: int) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The results at two points near the sample."""
        if draw == len(self._perturbed):
            # Where the reference rounds, a sample may lie on a tie. Two points on the same side
            # of it leave that jump out.
            first = self._expected if self._rule.is_gradient else self._after_perturbing(1, draw)
            self._perturbed.append((first, self._after_perturbing(2, draw)))
        return self._perturbed[draw]

    def _after_perturbing(self, count: int, seed: int) -> list[Tensor]:
        return self._on_changed(partial(self._perturb, count, torch.Generator().manual_seed(seed)))

    def _perturb(self, count: int, generator: torch.Generator, tensor: Tensor) -> Tensor:
        signs = torch.randint(2, tensor.shape, generator=generator) * 2 - 1
        values = tensor.float()
        step = values.abs().nan_to_num(0.0, 0.0) * _PERTURBATION
        if self._rule.is_gradient:
            # `backward` reads tensors that were saved in this dtype, so perturb by its precision.
            # The tiny term moves zeros, where functions such as ReLU are not differentiable.
            step = step * max(1.0, torch.finfo(tensor.dtype).eps / 2 / _PERTURBATION) + _FP32_TINY
        return values + count * signs * step

    def _on_changed(self, change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        def copy(tensor: Tensor) -> Tensor:
            return change(tensor.detach()) if tensor.is_floating_point() else tensor.clone()

        with tolerating(Exception):  # the change may have left the reference's domain
            results = self._reference(tree_map_only(Tensor, copy, self._args))
            if [t.shape for t in results] == [t.shape for t in self._expected]:
                return results
        return []


def _magnitudes(values: Tensor) -> Tensor:
    return values.double().abs().nan_to_num(0.0, 0.0)


def _is_integer(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype is not torch.bool
