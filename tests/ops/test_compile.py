"""The public functions under torch.compile, with no graph break."""

import pytest
import torch
from torch.testing import assert_close

import opdeck


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer_norm, self.rms_norm = opdeck.nn.LayerNorm(48), opdeck.nn.RMSNorm(48)
        self.linear = opdeck.nn.QuantizedLinear.from_float(torch.nn.Linear(48, 96), 4)

    def forward(self, x):
        ops = opdeck.ops
        y, total = ops.add_layer_norm(self.layer_norm(x), x)
        y, total = ops.add_rms_norm(self.rms_norm(y), total)
        y = ops.fake_quantize_(ops.fake_quantize(y, 4, 16).clone(), 8)
        y = ops.gated_silu(self.linear(y.to(self.linear.weight.dtype)))
        return y + ops.dequantize(ops.quantize(total, 2, symmetric=False))


@pytest.mark.parametrize(("training", "backend"), [(False, "inductor"), (True, "aot_eager")])
def test_a_block_of_every_op(training, backend):
    block = Block()
    compiled = torch.compile(block, fullgraph=True, backend=backend)
    for rows in (3, 5):  # the second size makes the shapes dynamic
        x = torch.randn(rows, 48, requires_grad=training)
        with torch.set_grad_enabled(training):
            actual, expected = compiled(x), block(x)
        assert_close(actual, expected)
        if training:
            leaves = (x, block.layer_norm.bias, block.rms_norm.weight)
            assert_close(*(torch.autograd.grad(y.sum(), leaves) for y in (actual, expected)))


def test_stochastic_rounding_stays_random_and_seeded():
    compiled = torch.compile(opdeck.ops.fake_quantize, fullgraph=True, backend="aot_eager")
    x, runs = torch.randn(500), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(compiled(x, 2, stochastic=True))
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])
