"""What the checks of each lazy device ask of a quantized layer."""

import copy

import torch


def assert_as_on_the_cpu(layer, x, device):
    """Its results, its input's gradient, a view of its weight and its state, once it is moved."""
    moved, results = copy.deepcopy(layer).to(device), []
    for each, place in ((layer, "cpu"), (moved, device)):
        inputs = x.detach().to(place).requires_grad_()
        y = each(inputs)
        y.sum().backward()
        results.append([y.detach().cpu(), inputs.grad.cpu()])
    torch.testing.assert_close(*results)
    torch.testing.assert_close(moved.weight.T[5:9].cpu(), layer.weight.T[5:9].cpu())
    torch.testing.assert_close(moved.cpu().state_dict(), layer.state_dict(), rtol=0, atol=0)
