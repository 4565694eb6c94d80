"""Builds a block's program from two recordings, and checks it against the block's own code."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from torch import Tensor

from opdeck._utils.errors import is_interruption
from opdeck._utils.torch_internals import Args, Kwargs, without_function_modes
from opdeck.graphs.guards.check import GuardedCheck, Recording
from opdeck.graphs.guards.trace import Trace, UnsupportedCode
from opdeck.graphs.passes.dataflow import Dataflow
from opdeck.graphs.passes.pipeline import optimize

from .arguments import Signature, TrialArguments
from .placeholders import Placeholder, TensorPlaceholder, Untraceable
from .recording import BlockRecorder
from .source import SHAPES, Source, compiled

_TRIAL_SHAPES = (1, 1), (3, 5)
# Off the CPU, a joined product may sum in another order. So may a placeholder's arithmetic, on
# other shapes.
_TOLERANCE = 0.03


class BlockCopy(Protocol):
    """A copy of a block, with a `Placeholder` for each part that the program must call as it is."""

    modules: list[Any]
    attend: Callable[..., object]  # a substitute for attention, which treats each token on its own

    def forward(self, args: Args, kwargs: Kwargs) -> object: ...

    def placeholder(self, source: str, kind: type) -> object:
        """The placeholder for an argument of that class."""


class BlockProgram:
    """The program for one signature, for blocks of one structure with parameters like `tensors`.

    If `check.passed`, then `run(args, kwargs, modules, tensors, attend, batch, tokens)` returns
    what the block's code would. `is_row_wise` says that the block takes one tensor and returns one,
    and that only `attend` mixes different tokens.
    """

    run: Callable[..., Any]
    is_row_wise = False

    def __init__(
        self,
        new_copy: Callable[[BlockRecorder], BlockCopy],
        signature: Signature,
        tensors: list[Tensor],
    ) -> None:
        def experiment(tracing: Recording) -> bool:
            trials = _Trials(new_copy, signature, tensors)
            with without_function_modes():
                try:
                    self.run = trials.build()
                except (UnsupportedCode, Exception) as error:
                    if isinstance(error, UnsupportedCode) or not is_interruption(error):
                        trials.own_result(1, 1, tracing())  # so that the guard notices a change
                    raise
                self.is_row_wise = trials.is_row_wise(self.run)
                # The guard gets a run of its own, without what runs only at first use or in a mode.
                trials.own_result(1, 1, tracing(), is_harmless=True)
            return True

        self.check = GuardedCheck(experiment)


class _Trials:
    def __init__(
        self,
        new_copy: Callable[[BlockRecorder], BlockCopy],
        signature: Signature,
        tensors: list[Tensor],
    ) -> None:
        self._new_copy, self._signature, self._tensors = new_copy, signature, tensors

    def build(self) -> Callable[..., object]:
        # These come first, so that no check of a kernel or a norm runs during a recording.
        expected = [self.own_result(*shape, _strictly()) for shape in _TRIAL_SHAPES]
        run = compiled(*(self._source(*shape) for shape in SHAPES))
        for shape, own in zip(_TRIAL_SHAPES, expected, strict=True):
            copy = self._new_copy(BlockRecorder())
            given = TrialArguments(self._signature, *shape, copy.placeholder)
            ours = run(given.args, given.kwargs, copy.modules, self._tensors, copy.attend, *shape)
            if not _agree(ours, own, is_exact=self._signature.device.type == "cpu"):
                raise Untraceable("its program gives other results")
        return run

    def is_row_wise(self, run: Callable[..., object]) -> bool:
        copy, (batch, tokens) = self._new_copy(BlockRecorder()), _TRIAL_SHAPES[-1]
        given = TrialArguments(self._signature, batch, tokens, copy.placeholder)
        if list(given.rows) != ["args[0]"] or not self._signature.has_batch:
            return False
        x, *others = given.args
        rest = (given.kwargs, copy.modules, self._tensors, copy.attend)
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
        """Runs the block's own code. Unless it `is_harmless`, a write or a random draw stops it."""
        copy = self._new_copy(recorder := BlockRecorder())
        given = TrialArguments(self._signature, batch, tokens, copy.placeholder)
        with nullcontext() if is_harmless else recorder, tracing:
            return copy.forward(given.args, given.kwargs)

    def _source(self, batch: int, tokens: int) -> Source:
        copy = self._new_copy(recorder := BlockRecorder())
        given = TrialArguments(self._signature, batch, tokens, copy.placeholder)
        with recorder.tracing_sizes(), _strictly():
            recorder.add_return(copy.forward(given.args, given.kwargs))
        graph = Dataflow(recorder.steps, self._signature.device)
        optimize(graph)
        parameters = {f"tensors[{at}]": tensor for at, tensor in enumerate(self._tensors)}
        return Source(graph, recorder, given.rows, parameters)


def _strictly() -> AbstractContextManager[None]:
    """Stops a trial before it runs user code, which must not notice it."""
    return Trace().recording(strict=True)


def _reversed_rows(x: Tensor) -> Tensor:
    return x.flatten(0, 1).flip(0)[None]


def _agree(ours: object, own: object, *, is_exact: bool) -> bool:
    if type(ours) is not type(own):
        return False
    if type(own) is Placeholder and type(ours) is Placeholder:
        return _agree(ours.values, own.values, is_exact=is_exact)
    if type(own) is TensorPlaceholder:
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
