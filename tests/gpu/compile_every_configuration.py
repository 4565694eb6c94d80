"""Compiles all that tuning can choose: `compile_every_configuration.py cuda:90 [OP ...]`."""

import re
import sys
import tempfile
from pathlib import Path

from tuned import TUNERS, example, op_of, real_classes

from opdeck.op_builder.gpu import ahead_of_time
from opdeck.ops._common.tensor_cores import has_tensor_cores

# What a program may have. GeForce cards, which run code like sm_80's, give less than an A100.
SHARED_KIB = {"cuda:80": 99, "cuda:90": 227}
LEAST_SHARED_KIB = 64
TENSOR_CORES = re.compile(r"\b(mma\.sync|wgmma\.mma_async|v_mfma_)")


def main(target, *ops):
    architecture, faults = ahead_of_time.Architecture.parse(target), []
    limit = 1024 * SHARED_KIB.get(target, LEAST_SHARED_KIB)
    for op, shapes in real_classes():
        if ops and op_of(op) not in ops:
            continue
        args = example(op, shapes).args
        with ahead_of_time._compiling_only(architecture):  # which tiles there are depends on it
            configurations, can_dot = TUNERS[op].configurations(shapes), has_tensor_cores()
        for name, function in configurations.items():
            with ahead_of_time._compiling_only(architecture) as kernels:
                function(*args)
            for kernel in kernels.values():
                with tempfile.TemporaryDirectory() as folder:
                    path, used = ahead_of_time._write(kernel, architecture, Path(folder, "kernel"))
                    has_dot = bool(TENSOR_CORES.search(path.read_text()))
                is_dot = kernel.name == "attend" and name.startswith("dot")
                wants_dot = can_dot and (is_dot or kernel.name.startswith("multiply"))
                shared = kernel.metadata.shared
                line = f"{kernel.name}, {name}, {shapes}: {used.registers} registers, "
                line += f"{used.spilled_bytes} bytes spilled, {shared} shared, dot: {has_dot}"
                print(line, flush=True)
                is_too_large = used.spilled_bytes or shared > limit
                if is_too_large or has_dot != wants_dot:
                    faults.append(line)
    assert not faults, "\n".join(faults)


if __name__ == "__main__":
    main(*sys.argv[1:])
