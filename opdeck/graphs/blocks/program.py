"""Builds a block's program from two recordings, and tries it beside the block's own code."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from torch import Tensor

from opdeck._utils.errors import is_interruption
from opdeck._utils.torch_internals import Args, Kwargs, without_function_modes
from opdeck.graphs.guards.trace import ForeignCode, Trace
from opdeck.graphs.guards.verdict import Recording as Tracing
from opdeck.graphs.guards.verdict import Verdict
from opdeck.graphs.passes.dataflow import Dataflow
from opdeck.graphs.passes.pipeline import optimize

from .arguments import Signature, TrialArguments
from .recording import Recording
from .source import SHAPES, Source, compiled
from .stand_ins import StandIn, TensorStandIn, Untraceable

_TRIAL_SHAPES = (1, 1), (3, 5)
# Off the CPU, a joined product may sum in another order. So may a stand-in, on other shapes.
_TOLERANCE = 0.03


class Twin(Protocol):
    """A copy of a block. What must stay Python's call is a stand-in that tells the recording."""

    modules: list[Any]
    attend: Callable[..., object]  # for the program; a token's result depends on that token alone

    def forward(self, args: Args, kwargs: Kwargs) -> object: ...

    def stand_in(self, source: str, kind: type) -> object:
        """For an argument of that class."""


class BlockProgram:
    """For calls of one signature, on blocks of one structure whose parameters are like `tensors`.

    If `verdict.passed`, then `run(args, kwargs, modules, tensors, attend, batch, tokens)` gives
    what the block's code does. `is_row_wise` says that it takes one tensor and gives one, and that
    only `attend` lets their rows meet.
    """

    run: Callable[..., Any]
    is_row_wise = False

    def __init__(
        self, new_twin: Callable[[Recording], Twin], signature: Signature, tensors: list[Tensor]
    ) -> None:
        def experiment(tracing: Tracing) -> bool:
            trials = _Trials(new_twin, signature, tensors)
            with without_function_modes():
                try:
                    self.run = trials.build()
                except (ForeignCode, Exception) as error:
                    if isinstance(error, ForeignCode) or not is_interruption(error):
                        trials.own_result(1, 1, tracing())  # to see when its code changes
                    raise
                self.is_row_wise = trials.is_row_wise(self.run)
                # The guard gets a run of its own, without what runs only at first use or in a mode.
                trials.own_result(1, 1, tracing(), is_harmless=True)
            return True

        self.verdict = Verdict(experiment)


class _Trials:
    def __init__(
        self, new_twin: Callable[[Recording], Twin], signature: Signature, tensors: list[Tensor]
    ) -> None:
        self._new_twin, self._signature, self._tensors = new_twin, signature, tensors

    def build(self) -> Callable[..., object]:
        # These come first, so that no check of a kernel or a norm runs during a recording.
        expected = [self.own_result(*shape, _strictly()) for shape in _TRIAL_SHAPES]
        run = compiled(*(self._source(*shape) for shape in SHAPES))
        for shape, own in zip(_TRIAL_SHAPES, expected, strict=True):
            twin = self._new_twin(Recording())
            given = TrialArguments(self._signature, *shape, twin.stand_in)
            ours = run(given.args, given.kwargs, twin.modules, self._tensors, twin.attend, *shape)
            if not _agree(ours, own, is_exact=self._signature.device.type == "cpu"):
                raise Untraceable("its program gives other results")
        return run

    def is_row_wise(self, run: Callable[..., object]) -> bool:
        twin, (batch, tokens) = self._new_twin(Recording()), _TRIAL_SHAPES[-1]
        given = TrialArguments(self._signature, batch, tokens, twin.stand_in)
        if list(given.rows) != ["args[0]"] or not self._signature.has_batch:
            return False
        x, *others = given.args
        rest = (given.kwargs, twin.modules, self._tensors, twin.attend)
        apart = run([x, *others], *rest, batch, tokens)
        if type(apart) is not Tensor or apart.shape[:-1] != (batch, tokens):
            return False
        # In one sequence, and in another order.
        together = run([_reversed_rows(given.rows["args[0]"]), *others], *rest, 1, batch * tokens)
        return _agree(together, _reversed_rows(apart), is_exact=False)

    def own_result(
        self,
        batch: int,
        tokens: int,
        tracing: AbstractContextManager[None],
        *,
        is_harmless: bool = False,
    ) -> object:
        """Unless it is known to be harmless, a recording stops it before a write or a draw."""
        twin = self._new_twin(recording := Recording())
        given = TrialArguments(self._signature, batch, tokens, twin.stand_in)
        with nullcontext() if is_harmless else recording, tracing:
            return twin.forward(given.args, given.kwargs)

    def _source(self, batch: int, tokens: int) -> Source:
        twin = self._new_twin(recording := Recording())
        given = TrialArguments(self._signature, batch, tokens, twin.stand_in)
        with recording.watching(), _strictly():
            recording.add_return(twin.forward(given.args, given.kwargs))
        graph = Dataflow(recording.steps, self._signature.device)
        optimize(graph)
        parameters = {f"tensors[{at}]": tensor for at, tensor in enumerate(self._tensors)}
        return Source(graph, recording, given.rows, parameters)


def _strictly() -> AbstractContextManager[None]:
    """Foreign code must not see a trial."""
    return Trace().recording(strict=True)


def _reversed_rows(x: Tensor) -> Tensor:
    return x.flatten(0, 1).flip(0)[None]


def _agree(ours: object, own: object, *, is_exact: bool) -> bool:
    if type(ours) is not type(own):
        return False
    if type(own) is StandIn and type(ours) is StandIn:
        return _agree(ours.values, own.values, is_exact=is_exact)
    if type(own) is TensorStandIn:
        return True
    if isinstance(own, Tensor) and isinstance(ours, Tensor):
        if (ours.shape, ours.dtype) != (own.shape, own.dtype):
            return False
        first, second = (tensor.float().nan_to_num(0, 0, 0) for tensor in (ours, own))
        return bool((first - second).norm() <= (0 if is_exact else _TOLERANCE) * second.norm())
    if isinstance(own, (tuple, list)) and isinstance(ours, (tuple, list)):
        pairs = zip(ours, own, strict=True)
        return all(_agree(*pair, is_exact=is_exact) for pair in pairs)
    return ours == own
