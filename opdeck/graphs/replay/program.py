"""Hands a graph's steps to the native executor, and runs from Python those that it cannot take."""

import ctypes
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_int64, c_void_p
from functools import cache, partial

import torch
from torch import Tensor

from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import tensor_handles, without_autocast
from opdeck.accelerator.selection import accelerator_for
from opdeck.graphs.passes.buffer_planning import assign_buffers
from opdeck.graphs.passes.dataflow import Dataflow
from opdeck.graphs.passes.lowering import lower
from opdeck.graphs.passes.pipeline import optimize
from opdeck.graphs.passes.values import is_plain
from opdeck.graphs.step import KNOWN_NAMESPACES, Step, run_steps
from opdeck.op_builder.checks import PREFIX, refusal
from opdeck.op_builder.selection.dispatch import replayable_library

from .boxing import encode

_MOVED = -1
# A larger call of torch's may use torch's thread pool, so the executor releases its threads for it.
_MOST_VALUES_IN_TEAM = 32768
# Each function's result and arguments. Those that build give null or false if memory runs out.
_BUILDING = {
    "new_program": (c_void_p,),
    "begin_step": (c_bool, c_void_p, c_void_p, c_int64, c_int64),
    "leave_step": (c_bool, c_void_p),
    "add_call": (c_bool, c_void_p, c_char_p, c_char_p, *(c_void_p, c_int64) * 2, c_int64),
    "watch": (c_bool, c_void_p, c_void_p, c_int64),
}
_SIGNATURES = {
    **_BUILDING,
    "run": (c_int64, c_void_p, c_int64),
    "delete_program": (None, c_void_p),
}


def native_library() -> ctypes.CDLL | None:
    """The `replay` op's library, or None if the CPU runs without native kernels."""
    cpu = accelerator_for("cpu")
    return None if cpu is None else cpu.create_op_builder("replay").kernel().library


def plan(recorded: list[Step]) -> Callable[[], None]:
    """Returns a function that replays the steps.

    It empties `recorded`, to find out which tensors nothing else refers to.
    """
    library = native_library()
    with torch.inference_mode(), without_autocast():
        graph = Dataflow(recorded, torch.device("cpu"))
        if library is not None:
            optimize(graph)
        steps, outside = assign_buffers(graph)
        if library is None:
            return partial(run_steps, steps)
        lowered = [part for step in steps for part in lower(step)]
    return Program(lowered, outside, _interface(library._name))


@cache
def _interface(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)  # unlike the kernel's own handle, its calls let go of the GIL
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"opdeck_{name}")
        function.restype, function.argtypes = result, arguments
        if name in _BUILDING:
            function.errcheck = _require_success
    return library


def _require_success(result: int | None, *_call: object) -> int:
    if not result:
        raise RuntimeError("opdeck failed: there is not enough memory for a graph")
    return result


class Program:
    """A graph in the native executor. Calling it replays the graph.

    `ways` says how each step runs: as opdeck's "kernel", through torch's "dispatcher" or in
    "python".
    """

    def __init__(self, steps: list[Step], outside: list[Tensor], library: ctypes.CDLL) -> None:
        self.steps, self._outside, self._library = steps, outside, library
        self._one_at_a_time = threading.Lock()
        self._bind()

    def __call__(self) -> None:
        try:
            self._run()
        except RuntimeError as error:  # a refusal gets the type that it has outside a graph
            if str(error).startswith(PREFIX):
                raise refusal(error) from None
            raise

    def _run(self) -> None:
        run, count = self._library.opdeck_run, len(self.steps)
        with self._one_at_a_time, torch.inference_mode(), without_autocast():
            at = run(self._handle, 0)
            if at == _MOVED:  # a tensor's storage was resized or shared since
                for tensor in filter(is_plain, tensors_in(self.steps)):
                    _require_memory(tensor)
                self._delete()
                self._bind()
                at = run(self._handle, 0)
            while at < count:
                self.steps[at].run()
                at += 1
                if at < count and self.ways[at] != "python":
                    at = run(self._handle, at)

    def _bind(self) -> None:
        library = self._library
        self._handle = library.opdeck_new_program()
        self._delete = weakref.finalize(self, library.opdeck_delete_program, self._handle)
        self._delete.atexit = False  # another thread may still be replaying
        self.ways: list[str] = []
        with torch.inference_mode(), without_autocast():
            for step in self.steps:
                self.ways.append(way := self._add(step))
                if way == "python":
                    library.opdeck_leave_step(self._handle)
        with tensor_handles(self._outside) as handles:
            library.opdeck_watch(self._handle, handles, len(self._outside))

    def _add(self, step: Step) -> str:
        tensors = tensors_in(step[1:])
        are_plain = all(map(is_plain, tensors))
        if are_plain and (kernel := replayable_library(step.operator)):
            with tensor_handles(step.outputs) as results:
                self._library.opdeck_begin_step(self._handle, results, len(step.outputs), False)
                return "kernel" if self._record(step, kernel) else "python"
        alone = sum(tensor.numel() for tensor in tensors) > _MOST_VALUES_IN_TEAM
        self._library.opdeck_begin_step(self._handle, None, 0, alone)
        # Another library's operator may be Python, or may have done half its work when it fails.
        is_known = step.operator.namespace in KNOWN_NAMESPACES
        if not (are_plain and is_known and (encoded := encode(step, self._library))):
            return "python"
        (code, inputs), schema = encoded, step.operator._schema
        with tensor_handles([*inputs, *step.outputs]) as handles:
            self._library.opdeck_add_call(
                *(self._handle, schema.name.encode(), schema.overload_name.encode()),
                *((c_int64 * len(code))(*code), len(code), handles, len(inputs), len(step.outputs)),
            )
        return "dispatcher"

    def _record(self, step: Step, kernel: ctypes.CDLL) -> bool:
        kernel.opdeck_record_into(c_void_p(self._handle))
        try:
            results = tensors_in(step.operator(*step.args, **step.kwargs))
        except RuntimeError:
            return False
        finally:
            kernel.opdeck_record_into(None)
        return _addresses(results) == _addresses(step.outputs)


def _addresses(tensors: Sequence[Tensor | None]) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def _require_memory(tensor: Tensor) -> None:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    if tensor.numel() and needed > tensor.untyped_storage().nbytes():
        raise RuntimeError("this graph cannot be replayed: one of its tensors has lost its memory")
