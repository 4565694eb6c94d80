"""Checks each op's C++ kernel on its samples, and prints what it says to spoiled arguments."""

from opdeck.op_builder import all_ops, check_kernel
from opdeck.op_builder.selection.harness import copy_arguments, corrupted_calls, samples_of
from opdeck.ops.all_reduce.layout import TIMED_OUT

for name, builder in all_ops().items():
    kernel = builder.kernel()
    assert set(kernel.operators.values()) == {"cpp"} and not kernel.set_aside, kernel.reason
    print(f"{name} for {kernel.variant}: {check_kernel(builder, kernel)} samples right", flush=True)
    for sample in {s.operator: s for s in samples_of(builder, quick=True)}.values():
        for position, args in corrupted_calls(sample.args):
            try:
                builder.kernel_operators[sample.operator](*copy_arguments(args))
            except Exception as error:
                if TIMED_OUT not in str(error):
                    print(sample.operator, position, repr(error))
