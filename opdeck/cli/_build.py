"""Build the ops' kernels into the cache, so that no first call has to."""

import argparse
import time

from opdeck.op_builder import OpBuilder, all_ops, create_op_builder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="the ops to build (default: all)")


def run(options: argparse.Namespace) -> int:
    builders = [create_op_builder(name) for name in options.ops] or list(all_ops().values())
    return int(not all([_build(builder) for builder in builders]))


def _build(builder: OpBuilder) -> bool:
    start = time.perf_counter()
    kernel = builder.kernel()
    print(f"{builder.name}: {kernel.name} in {time.perf_counter() - start:.2f} s; {kernel.reason}")
    return not (kernel.name == "reference" and kernel.set_aside)
