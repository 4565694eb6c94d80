"""How far each value of a result may be from the exact one.

Rounding errors grow with the terms of a sum, and not with its total, which may cancel. So a value
is allowed a share of its *usual size*: the largest that it gets when the inputs are negated or
shrunk at random, which undoes any cancellation and leaves a tiny row tiny.

Some inputs are also ill-conditioned, such as a norm's row with a large mean. So a value may move as
far as the reference itself does, in fp32, when the inputs change in their last bits.

Both are measured by running the reference again, so they hold for any operator.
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

FP32_SHARE = 1e-5  # what a long sum in fp32 may lose
# A draw misses a value's usual size one time in two at worst, and a result has many values.
_DRAWS = 24
_NUDGES_FROM = 4  # most comparisons end before this draw
_NUDGE = 2.0**-22  # two to four units in fp32's last place
_NUDGE_MARGIN = 4
_NEIGHBOURS_SHARE = 1 / 16  # so five units in their last place
_NEIGHBOURS_LIMIT = 1000  # so a value keeps two digits, whatever stands beside it
_COTANGENT = 4.0  # about the largest of those that the gradient's check draws
_GRADIENT_LIMIT = 1 / 8  # of its largest value
_FP32_TINY = torch.finfo(torch.float32).tiny  # devices may flush smaller values to zero

Reference = Callable[[Arguments], list[Tensor]]


@dataclass(frozen=True)
class Rule:
    """`share` is of each value's usual size.

    `is_strict` allows no value more than that share of the largest, however ill-conditioned it is.
    `is_gradient` takes a row as a whole, and allows either side of a kink.
    """

    share: float = FP32_SHARE
    atol: float | Tensor = 0.0
    is_strict: bool = False
    is_gradient: bool = False


class Tolerance:
    """The tolerances of one call's results. They start at their least, and `growth` widens them.

    Each step of growth runs the reference, so a comparison takes no more steps than it needs.
    """

    def __init__(
        self, rule: Rule, reference: Reference, args: Arguments, expected: Sequence[Tensor]
    ) -> None:
        self._rule, self._reference, self._args, self._expected = rule, reference, args, expected
        self._generator = torch.Generator().manual_seed(0)
        # Integers may be packed values, which cannot be shrunk. Their row then stands in.
        self._by_row = rule.is_gradient or any(map(_is_integer, tensors_in(args)))
        self._shrunk: list[list[Tensor]] = []
        self._nudged: list[tuple[Sequence[Tensor], Sequence[Tensor]]] = []

    def growth(self, index: int, dtype: torch.dtype) -> Iterator[Tensor]:
        """Ever wider tolerances of a result that is stored as `dtype`, in float64."""
        rule, info, exact = self._rule, torch.finfo(dtype), _sizes(self._expected[index])
        least = info.eps * (exact + info.tiny) + min(info.tiny, _FP32_TINY)
        if index == 0 or not isinstance(rule.atol, Tensor):
            least = least + rule.atol
        usual = self._usual(exact)
        most = float(exact.max())
        if rule.is_gradient:
            # A whole gradient may cancel, so its terms may be as large as the cotangents. Past that
            # a limit is needed, since shrinking an input makes the gradient of 1 / x far larger.
            most = max(_COTANGENT, most * _GRADIENT_LIMIT / rule.share)
        movement = torch.zeros_like(exact)

        def total() -> Tensor:
            loss = rule.share * usual.clamp(max=most) + _NUDGE_MARGIN * movement
            return least + (loss.clamp(max=rule.share * most) if rule.is_strict else loss)

        yield total()
        if mirrored := self._on_mirrored:
            usual = usual.maximum(self._usual(_sizes(mirrored[index]).clamp(max=self._largest)))
            yield total()
        for draw in range(_DRAWS):
            if shrunk := self._on_shrunk(draw):
                usual = torch.maximum(usual, self._usual(_sizes(shrunk[index])))
                yield total()
            if draw >= _NUDGES_FROM and all(pair := self._on_nudged(draw - _NUDGES_FROM)):
                first, second = (results[index] for results in pair)
                if second.dtype.itemsize >= 4:  # or else it moves by whole units of a half
                    movement = torch.maximum(movement, _sizes(first.double() - second.double()))
                    yield total()

    def _usual(self, sizes: Tensor) -> Tensor:
        if sizes.dim() and self._by_row:
            return sizes.amax(-1, keepdim=True)
        if sizes.dim() and not self._rule.is_strict:
            # A fast tanh errs as much at a value that is near zero by chance as at its neighbours.
            neighbours = sizes.median(-1, keepdim=True).values * _NEIGHBOURS_SHARE
            return sizes.maximum(neighbours.minimum(sizes * _NEIGHBOURS_LIMIT))
        return sizes

    @cached_property
    def _on_mirrored(self) -> list[Tensor]:
        """gelu(-x) is gelu(x) - x, and is computed with an error of that size."""
        return self._on_changed(torch.neg)

    @cached_property
    def _largest(self) -> float:
        """Of the inputs. Without this limit, exp(-x) would be allowed the error of exp(x)."""
        floats = (t for t in tensors_in(self._args) if t.is_floating_point() and t.numel())
        return max((float(_sizes(tensor).max()) for tensor in floats), default=0.0)

    def _on_shrunk(self, draw: int) -> list[Tensor]:
        def shrink(tensor: Tensor) -> Tensor:
            powers = torch.randint(-3, 1, tensor.shape, generator=self._generator)
            return (tensor.double() * powers.double().exp2()).to(tensor.dtype)

        if draw == len(self._shrunk):
            self._shrunk.append(self._on_changed(shrink))
        return self._shrunk[draw]

    def _on_nudged(self, draw: int) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The results at two points near the sample."""
        if draw == len(self._nudged):
            # Where the reference rounds, a sample may lie on a tie. Two points on the same side
            # of it leave that jump out.
            first = self._expected if self._rule.is_gradient else self._after_nudges(1, draw)
            self._nudged.append((first, self._after_nudges(2, draw)))
        return self._nudged[draw]

    def _after_nudges(self, count: int, seed: int) -> list[Tensor]:
        return self._on_changed(partial(self._nudge, count, torch.Generator().manual_seed(seed)))

    def _nudge(self, count: int, generator: torch.Generator, tensor: Tensor) -> Tensor:
        signs = torch.randint(2, tensor.shape, generator=generator) * 2 - 1
        values = tensor.float()
        step = values.abs().nan_to_num(0.0, 0.0) * _NUDGE
        if self._rule.is_gradient:
            # `backward` starts from what was saved in this dtype, and zero is the usual kink.
            step = step * max(1.0, torch.finfo(tensor.dtype).eps / 2 / _NUDGE) + _FP32_TINY
        return values + count * signs * step

    def _on_changed(self, change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        def copy(tensor: Tensor) -> Tensor:
            return change(tensor.detach()) if tensor.is_floating_point() else tensor.clone()

        with tolerating(Exception):  # the change may have left the reference's domain
            results = self._reference(tree_map_only(Tensor, copy, self._args))
            if [t.shape for t in results] == [t.shape for t in self._expected]:
                return results
        return []


def _sizes(values: Tensor) -> Tensor:
    return values.double().abs().nan_to_num(0.0, 0.0)


def _is_integer(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype is not torch.bool
