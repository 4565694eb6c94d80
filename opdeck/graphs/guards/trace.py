"""Records the Python that a pass runs, and tells library code from user code.

A fast path skips Python, so it may replace only code that does nothing but call torch. User code
may count, log or read state that no guard can see. It is unsupported until that is ruled out.
"""

import enum
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import NamedTuple

from opdeck._utils.devices import driver_packages, on_new_drivers
from opdeck._utils.errors import is_signal_handler
from opdeck._utils.torch_internals import module_call
from opdeck.accelerator import get_accelerator
from opdeck.graphs.garbage import collecting_no_garbage

from .bytecode import Mentions, mentions_by_line

Namespace = dict[str, object]
# The ids of code and of its globals, and a line. A copy of a file has code equal to the original's.
LineKey = tuple[int, int, int]
_TraceFunction = Callable[[FrameType, str, object], "_TraceFunction | None"]

# Their code is traced, and a guard watches what it reads.
_libraries = {"opdeck", "torch"}
# The libraries use these, and they only pass calls on, so their code is not recorded.
_helpers = {"numpy", "packaging", "typing_extensions"}
# What runs below these is an operator's kernel, which a replay runs too, or no part of the pass.
_OPAQUE = (
    *("opdeck.ops", "opdeck.op_builder", "opdeck.backends", "opdeck.accelerator"),
    *("opdeck.quantization.packings", "opdeck.quantization.algorithms"),
    *("opdeck.graphs.recording", "opdeck.graphs.replay", "opdeck.graphs.passes"),
    *("torch._ops", "torch._native", "triton", "importlib", "logging", "warnings"),
    "torch._library.simple_registry",
)


class _Origin(enum.Enum):
    LIBRARY = enum.auto()
    HELPER = enum.auto()
    OPAQUE = enum.auto()
    USER = enum.auto()


@cache
def _origin(module_name: str) -> _Origin:
    package = module_name.partition(".")[0]
    if any(module_name == name or module_name.startswith(f"{name}.") for name in _OPAQUE):
        return _Origin.OPAQUE
    if package in _libraries:
        return _Origin.LIBRARY
    is_standard = package in sys.stdlib_module_names or package.startswith("namedtuple_")
    if package in _helpers or (is_standard and package != "unittest"):  # a mock counts its calls
        return _Origin.HELPER
    return _Origin.OPAQUE if package in driver_packages else _Origin.USER


on_new_drivers.append(_origin.cache_clear)


def trust(*libraries: str, helpers: Iterable[str] = ()) -> None:
    """Declares that the code of these packages does nothing but call torch.

    The code of `libraries` is recorded and guarded. That of `helpers` is passed over.
    """
    _libraries.update(libraries)
    _helpers.update(helpers)
    _origin.cache_clear()


@cache
def is_own_name(module_name: str) -> bool:
    """Whether a module's name is opdeck's, which includes plain "opdeck" for a public class."""
    return module_name.partition(".")[0] == "opdeck"


def is_mode_frame(frame: FrameType) -> bool:
    """A torch-function mode only passes a call on, so it counts as part of its caller."""
    return frame.f_code.co_name == "__torch_function__"


def is_library_name(module_name: str) -> bool:
    return _origin(module_name) is _Origin.LIBRARY


def is_user_module_name(module_name: str) -> bool:
    return _origin(module_name) is _Origin.USER


def is_user_object(instance: object) -> bool:
    """Whether its class comes from user code."""
    return is_user_module_name(type(instance).__module__)


def is_library_function(function: object) -> bool:
    """Whether it is no user code. Its globals decide, since `functools.wraps` copies names."""
    while (namespace := getattr(function, "__globals__", None)) is not None:
        if _origin(namespace.get("__name__", "")) is _Origin.USER:
            return False
        if (function := getattr(function, "__wrapped__", None)) is None:
            return True
    return isinstance(function, BuiltinFunctionType)


def user_callee(
    function: FunctionType, owner: object, *, besides: Collection[str] = ()
) -> str | None:
    """The name of user code that a method of `owner` is or refers to, or None.

    This is for a method that a fast path replaces without ever running it, so that it has no trace.
    """
    if not is_library_function(function):
        return getattr(function, "__name__", "method")
    names = set(function.__code__.co_names).difference(besides)
    namespaces = [function.__globals__, vars(owner), *map(vars, type(owner).__mro__)]
    seen = set()
    for namespace in namespaces:
        for name in names.intersection(namespace):
            value = namespace[name]
            if isinstance(value, staticmethod):
                value = value.__func__
            if isinstance(value, ModuleType):
                if is_library_name(value.__name__) and value not in seen:
                    seen.add(value)
                    namespaces.append(vars(value))
            elif isinstance(value, type):
                if is_library_name(value.__module__) and _has_user_method(value):
                    return name
            elif callable(value) and not is_library_function(value):
                return name
    return None


def _has_user_method(kind: type) -> bool:
    methods = (value for value in vars(kind).values() if isinstance(value, FunctionType))
    return not all(map(is_library_function, methods))


class UnsupportedCode(BaseException):
    """Ends a strict recording. It is no `Exception`, so that the recorded code cannot catch it."""


class _Recording(threading.local):
    trace: "Trace | None" = None


_recording = _Recording()


def is_recording() -> bool:
    return _recording.trace is not None


@contextmanager
def unrecorded() -> Iterator[None]:
    """Leaves out of the trace work that is done once, and that no later pass repeats."""
    trace, tracer = _recording.trace, sys.gettrace()
    if trace is not None:
        sys.settrace(None)
    _recording.trace = None
    try:
        yield
    finally:
        _recording.trace = trace
        if trace is not None:
            sys.settrace(tracer)


class UserLine(NamedTuple):
    """A line of user code that has run."""

    code: CodeType
    namespace: Namespace
    mentions: Mentions

    @property
    def function(self) -> str:
        return _name_of(self.code, self.namespace)


def _name_of(code: CodeType, namespace: Namespace) -> str:
    return f"{namespace.get('__name__', '')}.{getattr(code, 'co_qualname', code.co_name)}"


class Trace:
    """The library code that ran, with its globals, and the classes of its arguments.

    `unsupported` names the first user function that no fast path may skip, and says why. By default
    that is any user function. With `allows_user_code`, the lines that run within a module's call go
    into `user_lines` instead, unless their bytecode shows a side effect. A `Guard` then decides
    whether the values that they use are harmless.
    """

    def __init__(self, *, allows_user_code: bool = False) -> None:
        self.allows_user_code = allows_user_code
        # By code and the id of its globals, since two files may hold equal code.
        self.functions: dict[tuple[CodeType, int], Namespace] = {}
        self.types: set[type] = set()
        self.user_lines: dict[LineKey, UserLine] = {}
        # The ids of the user objects that user code was given and that are older than the pass,
        # each with the function's name.
        self.arguments: dict[int, str] = {}
        self.unsupported: str | None = None

    @property
    def size(self) -> int:
        return len(self.functions) + len(self.types) + len(self.user_lines) + len(self.arguments)

    @property
    def code(self) -> set[CodeType]:
        return {code for code, _ in self.functions}

    def add_code(self, code: CodeType, namespace: Namespace) -> None:
        self.functions[code, id(namespace)] = namespace

    def include(self, other: "Trace") -> None:
        self.functions.update(other.functions)
        self.types.update(other.types)
        self.user_lines.update(other.user_lines)
        self.arguments.update(other.arguments)

    def count_as_run(self) -> None:
        """Adds this trace to the one being recorded, for a fast path that replaces this code."""
        if (outer := _recording.trace) is not None:
            outer.include(self)

    def recording(
        self,
        *,
        strict: bool = False,
        admits: Callable[[FrameType], bool] | None = None,
        lines: Collection[LineKey] | None = None,
    ) -> AbstractContextManager[None]:
        """Records the code that runs in the `with` block.

        Args:
            strict: Raise `UnsupportedCode` in place of running unsupported code.
            admits: Says, as a user function is entered, whether all of it is supported.
            lines: The only lines of user code that are supported.
        """
        return _Tracer(self, strict, admits, lines)


class _Tracer:
    """It is a class, since with a generator a coverage tool would see one return too many."""

    def __init__(
        self,
        trace: Trace,
        strict: bool,
        admits: Callable[[FrameType], bool] | None,
        lines: Collection[LineKey] | None,
    ) -> None:
        self._trace, self._strict, self._admits, self._lines = trace, strict, admits, lines
        self._is_skipping = self._is_in_module = False
        self._made: set[int] = set()  # the ids of the objects that the pass has constructed
        # Library code that is recorded already, so that only its arguments can be new. Code is slow
        # to hash, so its id is the key.
        self._known: dict[int, tuple[CodeType, Namespace]] = {}
        # A plugin's device may have kernels in Python, which torch calls from anywhere.
        self._backend = type(get_accelerator()).__module__.partition(".")[0]

    def __enter__(self) -> None:
        self._outer_trace, self._outer_tracer = _recording.trace, sys.gettrace()
        self._pause = collecting_no_garbage()  # a collection would run other objects' finalizers
        self._pause.__enter__()
        _recording.trace = self._trace
        sys.settrace(self._on_call)

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._outer_tracer)
        _recording.trace = self._outer_trace
        self._pause.__exit__(None, None, None)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> _TraceFunction | None:
        if self._is_skipping:
            return None
        if (known := self._known.get(id(frame.f_code))) and known[1] is frame.f_globals:
            self._trace.types.update(map(type, frame.f_locals.values()))
            return None
        return self._judge_call(frame)

    def _judge_call(self, frame: FrameType) -> _TraceFunction | None:
        code, module_name = frame.f_code, frame.f_globals.get("__name__", "")
        origin = _origin(module_name)
        if code.co_name == "__init__" and code.co_argcount:
            self._made.add(id(frame.f_locals.get(code.co_varnames[0])))
        if origin is _Origin.LIBRARY and code.co_name != "__torch_dispatch__":
            self._trace.add_code(code, frame.f_globals)
            self._trace.types.update(map(type, frame.f_locals.values()))
            if code is module_call.__code__:
                return None if self._is_in_module else self._enter_module(frame)
            if code.co_name != "__init__":
                self._known[id(code)] = code, frame.f_globals
            return None
        if origin is _Origin.HELPER:
            return None
        is_backend = module_name.partition(".")[0] == self._backend
        if origin is _Origin.USER and not (is_backend or is_signal_handler(frame)):
            if self._admits is not None and self._admits(frame):
                self._enter_user_code(frame, mentions_by_line(code))
                return None
            if self._trace.allows_user_code and self._is_in_module and not self._trace.unsupported:
                self._enter_user_code(frame, [code.co_firstlineno])
                self._note_arguments(frame)
                return self._on_line
            is_apart = self._trace.allows_user_code and not self._is_in_module
            self._refuse(frame, "is no part of a module's call" if is_apart else None)
        self._is_skipping, frame.f_trace_lines = True, False
        return self._until_return

    def _enter_module(self, frame: FrameType) -> _TraceFunction:
        self._is_in_module, frame.f_trace_lines = True, False
        return self._until_module_returns

    def _enter_user_code(self, frame: FrameType, lines: Iterable[int]) -> None:
        self._trace.types.update(map(type, frame.f_locals.values()))
        for line in lines:
            self._take_line(frame, line)

    def _note_arguments(self, frame: FrameType) -> None:
        code, variables = frame.f_code, frame.f_locals
        for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            value = variables.get(name)
            if (
                is_user_object(value)
                and id(value) not in self._made
                and not isinstance(value, tuple)
            ):
                self._trace.arguments[id(value)] = _name_of(code, frame.f_globals)

    def _on_line(self, frame: FrameType, event: str, argument: object) -> _TraceFunction:
        if event == "line":
            for variable, attribute in self._take_line(frame, frame.f_lineno).stores:
                if id(frame.f_locals.get(variable)) not in self._made:
                    self._refuse(frame, f"sets {attribute}")
        return self._on_line

    def _take_line(self, frame: FrameType, line: int) -> Mentions:
        key = (id(frame.f_code), id(frame.f_globals), line)
        if self._lines is not None and key not in self._lines:
            self._refuse(frame, f"reaches line {line} in some steps only")
        if key not in self._trace.user_lines:
            mentions = mentions_by_line(frame.f_code).get(line, Mentions())
            self._trace.user_lines[key] = UserLine(frame.f_code, frame.f_globals, mentions)
        mentions = self._trace.user_lines[key].mentions
        if mentions.obstacle:
            self._refuse(frame, mentions.obstacle)
        return mentions

    def _refuse(self, frame: FrameType, reason: str | None) -> None:
        if self._trace.unsupported is None:
            name = _name_of(frame.f_code, frame.f_globals)
            self._trace.unsupported = name if reason is None else f"{name}, which {reason}"
        if self._strict:
            raise UnsupportedCode(self._trace.unsupported)

    def _until_return(self, frame: FrameType, event: str, argument: object) -> _TraceFunction:
        if event == "return":
            self._is_skipping = False
        return self._until_return

    def _until_module_returns(self, frame: FrameType, event: str, _: object) -> _TraceFunction:
        if event == "return":
            self._is_in_module = False
        return self._until_module_returns
