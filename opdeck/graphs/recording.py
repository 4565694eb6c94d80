"""Graphs for devices with no hardware support: torch's operators are recorded and run again.

The rules are those of CUDA graphs. A capture changes no existing tensor, and a replay reads and
writes the same memory as the capture did. Reading a value on the host during a capture is an error,
and so is a collective of `torch.distributed`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch.overrides import TorchFunctionMode

from opdeck._utils.schemas import is_composite, is_view, written_tensors
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import Args, Kwargs, OpOverload, TorchDispatchMode
from opdeck.accelerator import Accelerator
from opdeck.ops.paged_attention.operators import write_pages_

from .capture_state import is_capturing, this_thread
from .passes.values import mapped
from .step import UNDISPATCHED_READS, Step, run_steps

_ASSERTION = torch.ops.aten._assert_async


class RecordedGraph:
    """`plan` turns the recorded steps into the function that replays them."""

    def __init__(self, plan: Callable[[list[Step]], Callable[[], None]] | None = None) -> None:
        self._plan = plan or (lambda steps: partial(run_steps, steps))
        self._replay: Callable[[], None] | None = None

    def replay(self) -> None:
        if self._replay is None:
            raise RuntimeError("this graph has no successful capture to replay")
        self._replay()

    def reset(self) -> None:
        self._replay = None

    def pool(self) -> int:
        """A token for `capture_to_graph(pool=...)`. Recorded graphs share no memory."""
        return id(self)

    @contextmanager
    def capture(self, accelerator: Accelerator) -> Iterator[None]:
        if is_capturing():
            raise RuntimeError("a graph capture is already under way")
        self.reset()
        recorder = _Recorder(accelerator.device_type)
        rng_state = accelerator.get_rng_state()
        this_thread.under_way = True
        try:
            with _RefuseHostReads(accelerator.device_type), recorder:
                yield
        finally:
            this_thread.under_way = False
            recorder.undo_writes()
            if recorder.is_random:  # otherwise it would only take back other threads' draws
                accelerator.set_rng_state(rng_state)
        self._replay = self._plan(recorder.steps)


def _refuse(what: object) -> RuntimeError:
    return RuntimeError(
        f"{what} needs a tensor's values on the host, which a graph cannot replay: "
        "move it out of the capture"
    )


class _RefuseHostReads(TorchFunctionMode):
    """These calls never reach the dispatcher."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type = device_type

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        if func in UNDISPATCHED_READS and args[0].device.type == self.device_type:
            raise _refuse(f"{func.__name__}()")
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    """Runs each operator and records it as a `Step`. It saves what is overwritten, to undo that."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self.device_type = device_type
        self.steps: list[Step] = []
        self.is_random = False
        self._remembered: set[object] = set()
        self._undos: list[Callable[[], object]] = []

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        if func is torch.ops.aten.lift_fresh.default:  # torch.tensor(data): new at each replay
            func = torch.ops.aten.lift_fresh_copy.default
        # Inference mode does not decompose these, and a part may be a view or an item().
        if is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        if func.namespace in ("c10d", "_c10d_functional"):
            raise RuntimeError(f"{func} is a collective, which this graph cannot replay")
        if is_view(func):
            return func(*args, **kwargs)
        written = written_tensors(func, args, kwargs)
        if func is write_pages_.overload:
            self._remember_slots(*args)
        else:
            for tensor in written:
                self._remember(_part_written(func, tensor, args))
        self.is_random |= torch.Tag.nondeterministic_seeded in func.tags
        result = func(*args, **kwargs)
        outputs = tensors_in(result)
        if not any(tensor.device.type == self.device_type for tensor in inputs + outputs):
            return result
        if torch.Tag.data_dependent_output in func.tags:
            raise _refuse(f"{func} (item(), bool() or the like)")
        is_device_assertion = func.overloadpacket is _ASSERTION and not inputs[0].is_cpu
        if written or outputs or is_device_assertion:
            # Aliases keep this moment's shapes and strides, whatever happens to the tensors later.
            args, kwargs = mapped((args, kwargs), torch.Tensor, torch.Tensor.detach)
            fresh = [None if any(o is t for t in written) else o.detach() for o in outputs]
            self.steps.append(Step(func, tuple(args), kwargs, fresh))
        return result

    def _remember(self, tensor: torch.Tensor) -> None:
        if tensor.device.type == self.device_type and tensor.numel():
            key = (
                tensor.untyped_storage()._cdata,
                tensor.storage_offset(),
                tensor.shape,
                tensor.stride(),
                tensor.dtype,
            )
            if key not in self._remembered:
                self._remembered.add(key)
                self._undos.append(partial(tensor.detach().copy_, tensor.detach().clone()))

    def _remember_slots(self, *args: torch.Tensor) -> None:
        """Saves only the written slots, since a copy of all pages would double their memory."""
        write_pages_.check(*args)
        keys, values, _, _, slots = args
        if keys.device.type != self.device_type:
            return
        count, _, size, _ = keys.shape
        slots = slots.clamp(0, count * size - 1)  # the operator refuses any other
        where = (slots // size, slice(None), slots % size)
        for pages in (keys.detach(), values.detach()):
            self._undos.append(partial(pages.__setitem__, where, pages[where]))

    def undo_writes(self) -> None:
        with torch.inference_mode():
            while self._undos:
                self._undos.pop()()
        self._remembered.clear()


def _part_written(func: OpOverload, tensor: torch.Tensor, args: Args) -> torch.Tensor:
    """Only one token of a KV cache is written, and the whole is too large to copy."""
    if func is torch.ops.aten.index_copy_.default and args[2].numel() == 1 and args[2].is_cpu:
        return tensor.narrow(args[1], int(args[2]), 1) if tensor.dim() else tensor
    return tensor
