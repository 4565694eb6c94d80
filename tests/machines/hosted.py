"""An op's real library as a `Kernel` that runs in host.cpp, on another machine's terms."""

import contextlib
import dataclasses
import functools
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import torch
from support import environment

from opdeck.op_builder import Kernel, all_ops
from opdeck.op_builder.build import cache, cpp, native
from opdeck.op_builder.build.digest import digest
from opdeck.op_builder.build.recipe import Recipe
from opdeck.op_builder.build.toolchain import Compiler, torch_include_dirs

HERE = Path(__file__).parent
_WORD, _TENSOR, _LIST, _OPTIONAL, _DTYPE = range(5)
_SANITIZER_OPTIONS = {
    # A graph's task outlives its call. And clang 14 guesses the bounds of a library's thread-local
    # memory from its address, which now and then crashes the search for leaks.
    "ASAN_OPTIONS": "detect_stack_use_after_return=1:intercept_tls_get_addr=0",
    "TSAN_OPTIONS": "halt_on_error=1",
    "UBSAN_OPTIONS": "halt_on_error=1:print_stacktrace=1",
}


class Refused(RuntimeError):
    """The kernel raised an error, as it should on bad input."""


class Crashed(Exception):
    """The host died. The message is what the sanitizer or the emulator printed."""


class HostedCpp(cpp.Cpp):
    def __init__(self, machine):
        self.machine = machine

    def find_compiler(self):
        return self.machine.find_compiler()

    def compile_flags(self, build):
        return (*super().compile_flags(build), *self.machine.flags)

    def link_flags(self, build):
        return build.op.link_flags


@dataclasses.dataclass(frozen=True)
class Machine:
    compiler: str
    flags: tuple = ()
    emulator: tuple = ()

    def find_compiler(self):
        return Compiler((program(self.compiler),))

    def host(self):
        sources = [(HERE / name).read_bytes() for name in ("host.cpp", "stand_in_torch.h")]
        flags = ["-std=c++20", "-O1", "-pthread", "-rdynamic", native.STABLE_ABI_FLAG, *self.flags]
        includes = [f"-I{folder}" for folder in torch_include_dirs()]
        compiler = self.find_compiler()

        def compile_to(output):
            compiler.run([*flags, *includes, HERE / "host.cpp", "-ldl", "-o", output])

        return cache.build(
            cache.cache_root() / f"host-{digest(*sources, *flags)}",
            digest(*compiler.identity),
            compile_to,
        )

    def library(self, builder, level):
        """Built as opdeck builds it, but with torch's functions left for the host to supply."""
        return Recipe(HostedCpp(self), builder, level.name).build_into(cache.cache_root())

    @contextlib.contextmanager
    def kernel(self, builder, level, replayed=False):
        """`replayed` runs each operator that allows it as a graph of one step."""
        emulator = [program(self.emulator[0]), *self.emulator[1:]] if self.emulator else []
        command = [*emulator, self.host(), self.library(builder, level)]
        direct = graphs = Host(command)
        if replayed:
            graphs = Host([*command, self.library(all_ops()["replay"], level)])
        functions = {
            name: functools.partial(
                (graphs if operator.replayable else direct).call, name, operator.overload._schema
            )
            for name, operator in cpu_operators(builder).items()
        }
        with contextlib.ExitStack() as stack:
            stack.callback(direct.stop)
            stack.callback(graphs.stop)
            yield Kernel("cpp", functions, level.name)


def cpu_operators(builder):
    return {name: op for name, op in builder.kernel_operators.items() if not op.device_only}


def program(name):
    found = shutil.which(name)
    assert found, f"{name} is not installed: docs/reference/testing.md lists what these tests need"
    return found


class Host:
    """Starts on the first call, and again after a crash, so that hypothesis can shrink one."""

    def __init__(self, command):
        self.command = command
        self.process = None

    def call(self, name, schema, *args):
        tensors = []
        pairs = zip(schema.arguments, args, strict=True)
        values = [_encode(value, argument.type, tensors) for argument, value in pairs]
        self._send(_words(1), _text(name), _words(len(args), len(schema.returns)), *values)
        error = self._blob().decode() if self._word() else None
        outputs = [] if error else [self._output() for _ in schema.returns]
        for tensor in tensors:
            stored(tensor).copy_(_as_tensor(self._blob(), torch.uint8))
        if error:
            raise Refused(error)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def stop(self):
        """Raises `Crashed` unless the host ends well, which a leak prevents."""
        if process := self.process:
            self.process = None
            try:
                process.communicate(_words(0), timeout=60)
            finally:
                process.kill()
            with self.log as log:
                log.seek(0)
                if process.returncode:
                    raise Crashed(f"exit {process.returncode}\n{log.read(6000)}")

    def _send(self, *parts):
        if not self.process:
            self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                env=environment(**_SANITIZER_OPTIONS),
                cwd=tempfile.gettempdir(),  # where qemu may leave a core file
            )
        with contextlib.suppress(BrokenPipeError):  # the next read tells why
            self.process.stdin.write(b"".join(parts))
            self.process.stdin.flush()

    def _read(self, count):
        data = self.process.stdout.read(count)
        if len(data) < count:
            self.stop()
            raise Crashed("the host ended in the middle of a call")
        return data

    def _word(self):
        return struct.unpack("<q", self._read(8))[0]

    def _blob(self):
        return self._read(self._word())

    def _output(self):
        dtype = getattr(torch, self._blob().decode())
        shape = _as_tensor(self._blob(), torch.int64).tolist()
        return _as_tensor(self._blob(), dtype).view(shape)


def stored(tensor):
    """All the bytes of the tensor's storage."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _encode(value, kind, tensors):
    if isinstance(kind, torch.OptionalType):
        if value is None:
            return _words(_WORD, 0)
        return _words(_OPTIONAL) + _encode(value, kind.getElementType(), tensors)
    if isinstance(kind, torch.ListType):
        items = [_encode(item, kind.getElementType(), tensors) for item in value]
        return _words(_LIST, len(items)) + b"".join(items)
    if isinstance(kind, torch.FloatType):
        return _words(_WORD) + struct.pack("<d", value)
    if isinstance(value, torch.dtype):
        return _words(_DTYPE) + _dtype(value)
    if not isinstance(value, torch.Tensor):
        return _words(_WORD, value)
    tensors.append(value)
    data = stored(value).numpy().tobytes()
    layout = (value.dim(), *value.shape, value.dim(), *value.stride(), value.storage_offset())
    return _words(_TENSOR) + _dtype(value.dtype) + _words(*layout, len(data)) + data


def _words(*values):
    return struct.pack(f"<{len(values)}q", *values)


def _text(text):
    return _words(len(text)) + text.encode()


def _dtype(dtype):
    return _text(str(dtype).removeprefix("torch."))


def _as_tensor(data, dtype):
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
