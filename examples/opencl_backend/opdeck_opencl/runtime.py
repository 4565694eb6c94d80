"""The calls into pyopencl, which is imported only once a device is asked for."""

import importlib.util
import os
import threading
from functools import cache

import numpy
import torch

from opdeck.op_builder import KernelError

_GROUP_SIZE = 64  # as in include/matrix.h, which also has these types
_TYPES = {None: 0, torch.float32: 1, torch.float16: 2, torch.bfloat16: 3}


@cache
def device():
    """The first one, unless PYOPENCL_CTX names another."""
    import pyopencl as cl

    # PoCL would otherwise compile each kernel once more, for the sizes of its first launch.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    # PoCL makes its LLVM's symbols global. Triton, which torch may import at any time, has an LLVM
    # of its own, and crashes if it is loaded second.
    if importlib.util.find_spec("triton"):
        importlib.import_module("triton")
    return cl.choose_devices(interactive=False)[0]


@cache
def _queue():
    import pyopencl as cl

    return cl.CommandQueue(cl.Context([device()]))


def compile_source(text, options):
    """The device's binary for a program in OpenCL C."""
    import pyopencl as cl

    program = cl.Program(_queue().context, text)
    try:
        program.build(options, cache_dir=False)
    except cl.RuntimeError as error:
        raise KernelError(f"it does not compile: {error}") from None
    return program.binaries[0]


class Program:
    """A loaded binary."""

    def __init__(self, binary):
        import pyopencl as cl

        program = cl.Program(_queue().context, [device()], [binary]).build()
        self._kernels = {kernel.function_name: kernel for kernel in program.all_kernels()}
        self._lock = threading.Lock()  # a kernel holds its arguments until it is enqueued

    def run(self, name, result, *arguments):
        """Run one work group for each row of the contiguous `result`, to fill it.

        A tensor or None arrives as a MATRIX, a float as a float, and any other number as a long.
        """
        import pyopencl as cl

        if not result.numel():
            return result
        queue = _queue()
        output = cl.Buffer(queue.context, cl.mem_flags.WRITE_ONLY, result.nbytes)
        values = [output, *_layout(result.view(-1, result.shape[-1]))]
        for argument in arguments:
            values += _as_values(argument)
        groups = result.shape[:-1].numel()
        with self._lock:
            self._kernels[name](queue, (groups * _GROUP_SIZE,), (_GROUP_SIZE,), *values)
        cl.enqueue_copy(queue, _memory_of(result), output)
        return result


def _as_values(argument):
    import pyopencl as cl

    if argument is None:
        return [None, *map(numpy.int64, (_TYPES[None], 0, 0))]
    if not isinstance(argument, torch.Tensor):
        return [numpy.float32(argument) if isinstance(argument, float) else numpy.int64(argument)]
    matrix = argument.detach().reshape(-1, argument.shape[-1])  # a view wherever strides allow one
    flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
    return [cl.Buffer(_queue().context, flags, hostbuf=_memory_of(matrix)), *_layout(matrix)]


def _layout(matrix):
    return map(numpy.int64, (_TYPES[matrix.dtype], *matrix.stride()))


def _memory_of(tensor):
    """The bytes from its first element to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in steps)
    return tensor.as_strided((span,), (1,)).view(torch.uint8).numpy()
