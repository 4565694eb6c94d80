"""Ways of calling that a bare kernel would get wrong or refuse."""

import pytest
import torch
from torch.testing import assert_close

import opdeck
from opdeck.ops import decode_attention, fake_quantize, gated_silu, split_rotary

CACHE = torch.linspace(-1, 1, 96).view(1, 1, 4, 24)
FUNCTIONS = {
    "fake_quantize": lambda x: fake_quantize(x, 4),
    "gated_silu": gated_silu,
    "split_rotary": lambda x: split_rotary(x, x[..., :8].cos(), x[..., :8].sin(), 1, 1)[0],
    "decode_attention": lambda x: decode_attention(x[None], CACHE, CACHE),
    "quantized_linear": opdeck.nn.QuantizedLinear.from_float(torch.nn.Linear(24, 5)),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_every_mode_of_differentiation_agrees(function):
    x = torch.randn(1, 1, 24)
    expected = torch.autograd.functional.jacobian(function, x)
    assert expected.any()
    assert_close(torch.func.jacfwd(function)(x), expected)
    assert_close(torch.func.jacrev(function)(x), expected)
    assert_close(torch.func.jvp(function, (x,), (x,))[0], function(x))


def test_nested_tensors_and_export():
    layers = (torch.nn.LayerNorm(32), torch.nn.RMSNorm(32), torch.nn.Linear(32, 8))
    model = opdeck.inject_model(torch.nn.Sequential(*layers), quantize="int8")
    x = torch.randn(4, 32)
    nested = model(torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged))
    assert_close(nested.unbind()[0], model(x), atol=0.02, rtol=0)  # its input is not rounded
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


def test_torch_function_sees_a_norm_without_gradients():
    class Tagged(torch.Tensor):
        pass

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen = []
    plain = [torch.randn(3, 8), torch.randn(8), torch.randn(8)]
    expected = opdeck.ops.layer_norm(*plain)
    for tagged in plain:
        result = opdeck.ops.layer_norm(
            *(t.as_subclass(Tagged) if t is tagged else t for t in plain)
        )
        assert type(result) is Tagged
        assert torch.equal(result, expected)
    with Recorder():
        opdeck.ops.layer_norm(*plain)
    assert torch.ops.opdeck.norm.default in seen
