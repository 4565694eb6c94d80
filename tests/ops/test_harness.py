"""Every op's kernels and the operator contract, on the op's own samples."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_unflatten

from opdeck._utils.tensors import tensors_in
from opdeck.op_builder import all_ops, check_kernel
from opdeck.op_builder.build import cpp
from opdeck.op_builder.build.isa import runnable_levels
from opdeck.op_builder.selection.harness import copy_arguments, samples_of
from opdeck.op_builder.selection.technologies import reference_kernel

OPS = all_ops()
# The best level, the commonest one and the portable one. `make test-machines` takes the rest.
LEVELS = [
    level
    for index, level in enumerate(runnable_levels())
    if index == 0 or level.name in ("avx2", "baseline")
]
each_op = pytest.mark.parametrize("builder", OPS.values(), ids=OPS)


@each_op
def test_the_best_native_kernel_is_chosen(builder):
    kernel = builder.kernel()
    assert (kernel.name, kernel.variant, kernel.set_aside) == ("cpp", LEVELS[0].name, ())


@each_op
def test_samples_cover_every_operator(builder):
    for quick in (True, False):
        assert {s.operator for s in samples_of(builder, quick)} == set(builder.kernel_operators)


@each_op
@pytest.mark.parametrize("level", LEVELS, ids=lambda level: level.name)
def test_native_kernel_against_float64(builder, level):
    kernel = cpp.recipe(builder, level).candidate().load()
    assert set(kernel.functions) == {
        n for n, o in builder.kernel_operators.items() if not o.device_only
    }
    assert check_kernel(builder, kernel) > 0


@each_op
def test_opcheck(builder):
    first_samples = {s.operator: s for s in reversed(list(samples_of(builder, quick=True)))}
    for name, sample in first_samples.items():
        operator = getattr(getattr(torch.ops, builder.namespace), name).default
        torch.library.opcheck(operator, copy_arguments(sample.args))


@each_op
def test_fake_results_have_the_references_shapes(builder):
    for sample in samples_of(builder):
        operator = builder.kernel_operators[sample.operator]
        results = (
            operator(*copy_arguments(sample.args)),
            operator(*copy_arguments(sample.args, "meta")),
        )
        real, fake = (
            [(t.shape, t.dtype, t.is_contiguous()) for t in tensors_in(r)] for r in results
        )
        assert real == fake and all(contiguous for *_, contiguous in real), sample.label


@each_op
def test_float64_runs_on_the_reference(builder):
    for sample in samples_of(builder, quick=True):
        operator = builder.kernel_operators[sample.operator]
        if sample.operator in (
            "encode",
            "dequantize",
            "decode_floats",
            "shared_sum",
            "shared_gather",
        ):
            continue  # their formats fix a float's size
        ours, theirs = (copy_arguments(sample.args, floats=torch.float64) for _ in range(2))
        if sample.operator == "encode_floats":  # the noise stays in fp32
            ours, theirs = ((a[0], sample.args[1], *a[2:]) for a in (ours, theirs))
        if sample.operator.startswith("packed_"):
            at = 3 + ("8bit" in sample.operator)  # the steps
            ours, theirs = ((*a[:at], a[at].float(), *a[at + 1 :]) for a in (ours, theirs))
        results = (operator(*ours), ours), (operator.reference(*theirs), theirs)
        assert_close(*map(tensors_in, results), rtol=0, atol=0, equal_nan=True)


PRODUCTS = {"quantized_linear", "expert_linear", "planar_linear", "planar_experts"}
PRODUCTS |= {"compact_linear", "compact_experts", "compact_device_linear", "compact_device_experts"}
PRODUCTS |= {"per_token_linear"}


def dtype_under_autocast(sample):
    """The first argument's by the manual, whatever the operator declares."""
    x, is_rms = sample.args[0], sample.args[-1]
    if sample.operator in PRODUCTS:
        return torch.bfloat16
    if sample.operator == "norm":
        with torch.autocast("cpu"):
            return (F.rms_norm if is_rms else F.layer_norm)(x, x.shape[-1:]).dtype
    return None


def check_autocast(builder):
    references = reference_kernel(builder).functions
    for sample in samples_of(builder, quick=True):
        operator, dtype = builder.kernel_operators[sample.operator], dtype_under_autocast(sample)
        for function, cast in ((operator, dtype), (references[sample.operator], None)):
            ours, theirs = (list(copy_arguments(sample.args)) for _ in range(2))
            with torch.autocast("cpu"):
                results = function(*ours)
            expected = function(theirs[0].to(cast) if cast else theirs[0], *theirs[1:])
            both = (results, ours), (expected, theirs)
            assert_close(*map(tensors_in, both), rtol=0, atol=0, equal_nan=True)


@each_op
def test_autocast_casts_what_the_manual_says_and_changes_nothing_else(builder):
    check_autocast(builder)


@pytest.mark.parametrize("fault", ["no cast", "another cast", "it reaches the reference"])
def test_the_autocast_check_finds_a_fault(monkeypatch, fault):
    linear = OPS["linear"].kernel_operators["quantized_linear"]
    if fault == "it reaches the reference":
        monkeypatch.setattr("opdeck.op_builder.contract.operator.is_autocasting", lambda x: False)
    else:
        monkeypatch.setattr(
            linear, "autocast", None if fault == "no cast" else lambda *_: torch.half
        )
    with pytest.raises(AssertionError):
        check_autocast(OPS["attention" if fault == "it reaches the reference" else "linear"])


WRITERS = {
    name: builder
    for builder in OPS.values()
    for name, o in builder.kernel_operators.items()
    if o.writes
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("how", ["functionalize", "export", "aot_eager"])
def test_a_mutating_operator_under_functionalization(name, how):
    builder = WRITERS[name]
    operator = builder.kernel_operators[name]
    sample = [s for s in samples_of(builder, quick=True) if s.operator == name][:2][
        -1
    ]  # with options
    leaves, tree = tree_flatten(list(sample.args))

    class Call(torch.nn.Module):
        def forward(self, *tensors):
            given = iter(tensors)
            args = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            return operator(*tree_unflatten(args, tree))

    def fresh():
        return [tensor.clone() for tensor in tensors_in(leaves)]

    if how == "functionalize":
        function = make_fx(torch.func.functionalize(Call()))(*fresh())
        targets = [node.target for node in function.graph.nodes if "opdeck" in str(node.target)]
        assert targets and not any(target._schema.is_mutable for target in targets)
    elif how == "export":
        function = torch.export.export(Call(), tuple(fresh())).run_decompositions().module()
    else:
        torch.compiler.reset()
        function = torch.compile(Call(), fullgraph=True, backend=how)
    ours, theirs = fresh(), fresh()
    assert_close(tensors_in(function(*ours)), tensors_in(Call()(*theirs)), rtol=0, atol=0)
    assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert not all(map(torch.equal, ours, fresh()))
