import json

from support import ROOT, run_python

from opdeck.op_builder import all_ops

CALLS = 100_000
# A process of its own has no freed memory that a leak could hide in.
MEASURE = """
    import ctypes, json, sys, psutil, torch
    from robustness.calls import dispatched
    from opdeck._utils.tensors import tensors_in
    from opdeck.op_builder import all_ops
    from opdeck.op_builder.selection.harness import copy_arguments, samples_of

    def growth(function, *args):
        def resident_after(calls):
            for _ in range(calls):
                function(*args)
            libc.malloc_trim(0)
            return psutil.Process().memory_info().rss

        before = resident_after(1000)
        return resident_after(int(sys.argv[1])) - before

    def size(sample):  # the smallest that does any work comes first
        counts = [tensor.numel() for tensor in tensors_in(sample.args)]
        return not all(counts), sum(counts)

    libc = ctypes.CDLL(None)
    grown = {}
    for builder in all_ops().values():
        assert builder.kernel().name == "cpp"
        functions = dispatched(builder).functions
        operators = builder.kernel_operators
        functions = {n: f for n, f in functions.items() if not operators[n].device_only}
        for sample in sorted(samples_of(builder, quick=True), key=size):
            if function := functions.pop(sample.operator, None):
                grown[sample.operator] = growth(function, *copy_arguments(sample.args))
    grown["a leak of one byte"] = growth(libc.malloc, 1)
    print(json.dumps(grown))
"""


def test_many_calls_of_each_operator_do_not_grow_memory():
    grown = json.loads(run_python(MEASURE, CALLS, PYTHONPATH=ROOT / "tests").stdout)
    operators = [op for builder in all_ops().values() for op in builder.kernel_operators.values()]
    assert len(grown) == 1 + sum(not operator.device_only for operator in operators)
    # The smallest block that malloc hands out takes 32 bytes.
    assert [name for name, size in grown.items() if size > 8 * CALLS] == ["a leak of one byte"], (
        grown
    )
