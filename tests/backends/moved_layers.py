"""What the checks of each lazy device ask of a quantized layer."""

import copy

import torch
from models import error


def assert_as_on_the_cpu(layer, x, device):
    """Its results, its input's gradient, a view of its weight and its state, once it is moved.

    Only the CPU rounds the input, so the results are compared with the exact product.
    """
    moved, weight = copy.deepcopy(layer).to(device), layer.dequantize(torch.float64)
    inputs = x.detach().to(device).requires_grad_()
    (y := moved(inputs)).sum().backward()
    tolerance = 2 * torch.finfo(x.dtype).eps
    assert y.dtype is x.dtype and error(y.cpu(), x.double() @ weight.T + layer.bias) < tolerance
    assert error(inputs.grad.cpu(), weight.sum(0).expand_as(x)) < tolerance
    torch.testing.assert_close(moved.weight.T[5:9].cpu(), layer.weight.T[5:9].cpu())
    torch.testing.assert_close(moved.cpu().state_dict(), layer.state_dict(), rtol=0, atol=0)


def assert_as_its_float_twin(layer, x, device):
    """The device's own sums are the measure, since their error grows with the width."""
    moved, results = copy.deepcopy(layer).to(device), []
    for weight in (moved.weight, layer.dequantize().to(device)):
        inputs = x.detach().to(device).requires_grad_()
        (y := torch.nn.functional.linear(inputs, weight, moved.bias)).sum().backward()
        results.append((y.cpu(), inputs.grad.cpu()))
    assert max(map(error, *results)) < 2 * torch.finfo(x.dtype).eps
    assert torch.equal(moved.dequantize().cpu(), layer.dequantize())
    torch.testing.assert_close(moved.cpu().state_dict(), layer.state_dict(), rtol=0, atol=0)
