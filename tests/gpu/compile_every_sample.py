"""Compiles every kernel that any sample launches: `compile_every_sample.py cuda:90 [OP ...]`.

Triton compiles a kernel afresh for an argument that is 1, None or unaligned, and such a variant
can fail where the usual one does not. There are hundreds, so this takes minutes.
"""

import sys
import time

from opdeck.op_builder import all_ops
from opdeck.op_builder.gpu import ahead_of_time
from opdeck.op_builder.selection.harness import samples_of

SHARED_BYTES = 48 * 1024  # what every GPU gives a program


def main(target, *names):
    architecture = ahead_of_time.Architecture.parse(target)
    for name, builder in all_ops().items():
        if builder.kernel_module("triton") and (name in names or not names):
            start = time.perf_counter()
            compiled = list(ahead_of_time.compile_calls(builder, architecture, samples_of(builder)))
            for sample, kernel in compiled:
                assert kernel.metadata.shared <= SHARED_BYTES, (kernel.name, sample.label)
            print(
                f"{name}: {len(compiled)} kernels in {time.perf_counter() - start:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
