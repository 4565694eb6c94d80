"""Every op, on the kernel that this backend gets, against its reference."""

import importlib

import pytest
import torch

from opdeck._utils.text import unknown
from opdeck.accelerator import Accelerator, get_accelerator
from opdeck.nn import QuantizedWeight
from opdeck.op_builder import Technology, all_ops
from opdeck.ops.linear.compact_samples import random_codes
from opdeck.ops.linear.packings.layout import Layout
from opdeck.ops.linear.packings.schemes import SCHEMES
from opdeck.quantization.weight import in_scheme

from .assessment import assess
from .summary import record

_OPS = sorted(all_ops(get_accelerator().op_target()))


def _own_technologies(accelerator: Accelerator) -> list[Technology]:
    return [entry for entry in accelerator.technologies if isinstance(entry, Technology)]


def test_its_own_kernels_are_for_ops_that_exist(accelerator: Accelerator) -> None:
    """At run time, a name that resembles no op's is ignored, as an op that is not installed."""
    served = [*accelerator.kernels]
    served += [op for technology in _own_technologies(accelerator) for op in technology.sources]
    if missing := [unknown(op, "op", _OPS) for op in served if op not in _OPS]:
        pytest.fail("\n".join(f"it has kernels for {op}" for op in missing), pytrace=False)
    importlib.import_module(accelerator.op_builder_dir())


def test_an_unknown_builder_is_an_error(accelerator: Accelerator) -> None:
    with pytest.raises(Exception, match="NoSuchBuilder"):
        accelerator.create_op_builder("NoSuchBuilder")


def test_a_quantized_weight_is_repacked_without_loss(accelerator: Accelerator) -> None:
    weight = QuantizedWeight.from_float(torch.randn(20, 70), bits=4)
    moved = weight.to(accelerator.current_device_name())
    assert isinstance(moved, QuantizedWeight)
    assert accelerator.weight_packing in (None, moved.packing)
    assert torch.equal(moved.cpu().dequantize(), weight.dequantize())


@pytest.mark.parametrize(
    ("packing", "bits", "group_size"),
    [("iq4, multiples", 4, 32), ("offsets, multiples", 5, 32), ("signed, multiples", 6, 16)],
)
def test_a_compact_weight_multiplies_and_comes_back_unchanged(
    accelerator: Accelerator, packing: str, bits: int, group_size: int
) -> None:
    layout, scheme = Layout(20, 288, bits, group_size), SCHEMES[packing]
    codes = random_codes(torch.Generator().manual_seed(0), layout, scheme)
    weight, x = in_scheme(codes, layout, scheme, torch.float32), torch.randn(3, 288)
    moved = weight.to(accelerator.current_device_name())
    assert isinstance(moved, QuantizedWeight)
    assert torch.equal(moved.dequantize().cpu(), weight.dequantize())
    exact = x @ weight.dequantize().T
    assert (moved.linear(x.to(moved.device)).cpu() - exact).norm() < exact.norm() / 127
    (back,) = moved.matrix.to(torch.device("cpu")).parts
    assert torch.equal(back, weight.matrix.unprepared().parts[0])


@pytest.mark.parametrize("op", _OPS)
def test_op(accelerator: Accelerator, op: str, request: pytest.FixtureRequest) -> None:
    builder = accelerator.create_op_builder(op)
    assert type(builder) is accelerator.get_op_builder(type(builder).__name__)
    assert builder.is_compatible()
    kernel = builder.load().kernel
    rows = assess(builder, kernel)
    record(request.node, accelerator, rows)

    problems = [row.error for row in rows if row.error]
    # A wrong kernel is rejected when it is loaded, and the one that replaces it would pass.
    problems += [f"a kernel was rejected: {v.reason}" for v in kernel.verdicts if v.is_fault]
    own = accelerator.kernels.get(op, ())
    is_unused = any(kernel.operators.get(name) != accelerator.name for name in own)
    for technology in _own_technologies(accelerator):
        outcomes = {v.outcome for v in kernel.verdicts if v.kernel == technology.name}
        is_unused |= bool(outcomes) and "passed" not in outcomes
    if is_unused and not problems:
        problems.append(f"its own kernel is not in use: {kernel.reason}")
    if problems:
        pytest.fail("\n\n".join(dict.fromkeys(problems)), pytrace=False)
