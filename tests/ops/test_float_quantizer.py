import pytest
import torch

from opdeck.op_builder import create_op_builder
from opdeck.ops import dequantize_float, quantize_float
from opdeck.ops.float_quantizer import reference
from opdeck.ops.float_quantizer.functions import FORMATS

CASTS = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@pytest.mark.parametrize(("format", "dtype"), CASTS.items())
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_gets_the_code_of_torchs_cast(format, dtype, source):
    x = torch.arange(-(2**15), 2**15).short().view(source)
    x = x[x.abs() <= torch.finfo(dtype).max]
    q = quantize_float(x, format)
    assert create_op_builder("float_quantizer").kernel().name == "cpp"
    assert q.scale.item() == 1 and q.data.equal(x.to(dtype).view(torch.uint8))
    assert dequantize_float(q).equal(x.to(dtype).to(source))


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2", "fp6_e3m2", "fp6_e2m3", "fp4_e2m1"])
def test_mx_blocks_are_torchaos(format):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    torch.manual_seed(0)
    x = torch.randn(50, 256) * (torch.randn(50, 1) * 8).exp2()
    element = {**CASTS, "fp4_e2m1": torch.float4_e2m1fn_x2}.get(format, format)
    theirs, ours = MXTensor.to_mx(x, element, 32), quantize_float(x, f"mx{format}")
    assert ours.scale.flatten().equal(theirs.scale.view(torch.uint8).flatten())
    assert dequantize_float(ours).equal(theirs.dequantize(torch.float32))


def test_stochastic_rounding_is_unbiased():
    torch.manual_seed(0)
    x = torch.tensor([6.0, 0.1, -2.2, 4.9]).repeat(20_000, 1)
    mean = dequantize_float(quantize_float(x, "fp4_e2m1", stochastic=True)).mean(0)
    torch.testing.assert_close(mean, x[0], rtol=0, atol=0.03)


@pytest.mark.parametrize(
    ("format", "size", "message"),
    [
        ("fp5", 8, "one of fp8_e4m3"),
        ("fp6_e3m2", 2, "whole bytes"),
        ("mxint8", None, "groups of 32"),
    ],
)
def test_refusals(format, size, message):
    with pytest.raises(ValueError, match=message):
        quantize_float(torch.ones(2, 40), format, size)


@pytest.mark.parametrize("format", FORMATS)
def test_subnormal_inputs_get_the_references_codes(format):
    """They are not among the op's samples, since some devices read them as zero."""
    x = torch.tensor([[1e-44], [3e-39]]) * torch.tensor([1, -0.5, 0.3, 0])
    expected = reference.encode_floats(x, None, 4, *FORMATS[format], format.startswith("mx"))
    q = quantize_float(x, format, 4)
    assert q.data.equal(expected[0]) and q.scale.equal(expected[1])
