"""What holds for every op's Triton kernel, on the samples that its C++ kernel is checked on."""

from collections import defaultdict

import pytest
import torch
from gpu.harness import DEVICE, INTERPRETED, OPS, each_op
from torch.overrides import TorchFunctionMode

from opdeck._utils.tensors import tensors_in
from opdeck.op_builder.selection.harness import check_bad_arguments, copy_arguments, samples_of

SHARES = 4  # compiling takes most of a GPU's time, so workers split an op's samples


def samples_for(op, quick=False):
    return [
        s for s in samples_of(OPS[op], quick) if not OPS[op].kernel_operators[s.operator].host_only
    ]


@each_op
def test_bad_arguments_are_refused_as_the_reference_refuses_them(harness, op):
    for sample in samples_for(op, quick=True):
        check_bad_arguments(OPS[op], harness.kernel(op), sample)


@each_op
@pytest.mark.parametrize("share", range(SHARES))
def test_every_operator_has_a_kernel_that_passes_its_samples(harness, op, share):
    assert set(harness.kernel(op).functions) == {
        n for n, o in OPS[op].kernel_operators.items() if not o.host_only
    }
    harness.check(op, *samples_for(op)[share::SHARES])


@each_op
def test_the_registry_chooses_it(harness, op):
    kernel = OPS[op].kernel()
    assert (kernel.name, kernel.set_aside) == ("triton", ())


@pytest.fixture
def launches(monkeypatch):
    """Counts launches in place of making them."""
    from triton.runtime import KernelInterface

    made = []
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *a, **k: made.append(a))
    return made


class NoWaiting(TorchFunctionMode):
    WAITS = ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in self.WAITS, f"{function.__name__} waits for the device"
        return function(*args, **(kwargs or {}))


@each_op
def test_the_host_reads_no_value(harness, launches, op):
    functions = harness.kernel(op).functions
    for sample in samples_for(op):
        # An embedding lookup without a status asks for an error at once.
        if sample.operator != "embedding_lookup" or sample.args[6] is not None:
            args = copy_arguments(sample.args, DEVICE)
            with NoWaiting():
                functions[sample.operator](*args)
    assert launches


@pytest.mark.parametrize("op", [op for op in OPS if op not in ("adam", "adagrad", "lamb", "lion")])
def test_an_empty_result_launches_nothing(harness, launches, op):
    empty = 0
    for sample in samples_for(op):
        launches.clear()
        results = tensors_in(harness.call(op, sample.operator, *sample.args))
        # Offsets are checked even if they hold no index.
        has_bags = sample.operator == "embedding_lookup" and len(sample.args[4]) > 1
        if results and not results[0].numel() and not has_bags:
            empty += 1
            assert not launches, sample.label
    assert empty


# Tensors that may have any length, or whose length a kernel reads for itself.
ANY_LENGTH = {
    "quantize": ["x"],
    "fake_quantize": ["x"],
    "fake_quantize_": ["x"],
    "group_range": ["x"],
    "encode": ["x"],
    "causal_conv_": ["weight", "state"],
    "rotate_pairs": ["x"],
    "decode_attention": ["value"],
    "adjusted_decode_attention": ["value"],
    "narrow_decode_attention": ["value"],
    "pack_heads": ["x"],
    "paged_attention": ["values", "table"],
    "weight_rows": ["indices"],
    "expert_linear": ["choices"],
    "compact_rows": ["indices"],
    "compact_experts": ["choices"],
    "compact_device_experts": ["choices"],
    "planar_rows": ["indices"],
    "planar_experts": ["choices"],
    "pool_rows": ["tables", "indices"],
    "update_rows_": ["indices"],
    "embedding_lookup": ["weights", "remapping", "indices"],
}


@each_op
def test_a_wrong_tensor_is_refused_before_any_launch(harness, launches, op):
    functions, tried = harness.kernel(op).functions, defaultdict(int)
    for sample in samples_for(op, quick=True):
        schema = getattr(torch.ops.opdeck, sample.operator).default._schema
        args = copy_arguments(sample.args, DEVICE)
        for index, (parameter, arg) in enumerate(zip(schema.arguments, args, strict=True)):
            for tensor in tensors_in(arg)[-1:]:
                faults = {"dtype": tensor.to(torch.complex64)}
                if len(tensors_in(args)) > 1:
                    faults["device"] = tensor.to("meta")
                # Nothing fixes the width of an x that has no weight or bias beside it.
                is_bare = len(tensors_in(args)) == 1 and any(each is None for each in args)
                if not is_bare and parameter.name not in ANY_LENGTH.get(sample.operator, ()):
                    faults["shape"] = tensor[..., :-1] if tensor.dim() else tensor.expand(2)
                for fault, wrong in faults.items():
                    wrong = [*arg[:-1], wrong] if isinstance(arg, list) else wrong
                    with pytest.raises(RuntimeError, match="opdeck: "):
                        functions[sample.operator](*args[:index], wrong, *args[index + 1 :])
                        pytest.fail(f"{sample.operator} took {parameter.name} of a wrong {fault}")
                    tried[sample.operator] += 1
    assert not launches
    assert set(tried) == set(functions)


@pytest.mark.skipif(not INTERPRETED, reason="these faults would end the process on a GPU")
@pytest.mark.parametrize("fault", ["outside every tensor", "unaligned", "races", "multiple_of"])
def test_the_strict_interpreter_catches(harness, fault):
    from gpu.faulty_programs import faulty

    with pytest.raises(Exception, match=fault):
        faulty[(2,)](torch.zeros(64)[:8], fault)
