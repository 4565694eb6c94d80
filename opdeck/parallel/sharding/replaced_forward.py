"""Checks that a `forward` which the user has set on a linear layer also works on its shards."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from opdeck._utils.errors import tolerating
from opdeck._utils.objects.methods import Method, own_method
from opdeck._utils.tensors import has_values
from opdeck.parallel.planning.modules import features, is_linear, output_dim, set_size
from opdeck.parallel.planning.tracing.trace import TOKENS, experiment
from opdeck.parallel.shards.spec import Ranges, ShardSpec, length, take_shard

_TOLERANCE = 1e-2  # of the outputs' norm, since such code may round to half precision


def has_replaced_forward(layer: nn.Module) -> bool:
    forward = own_method(layer, "forward")
    is_foreign = not (forward is None or isinstance(forward, Method))
    return is_foreign and is_linear(layer) and has_values(layer.get_parameter("weight"))


def works_on_shards(layer: nn.Linear, spec: ShardSpec) -> bool:
    """Whether the ranks' outputs would combine into the unsharded layer's output."""
    with experiment(), torch.no_grad(), tolerating(Exception):
        torch.default_generator.manual_seed(0)
        x = torch.randn(1, TOKENS, features(layer)[0]).to(layer.weight)
        with _sharded(layer, spec.dim, ((0, spec.size),)):
            whole = layer.forward(x).float()
        is_column, parts = spec.dim == output_dim(layer), []
        for ranges in spec.held:
            with _sharded(layer, spec.dim, ranges):
                parts.append(layer.forward(x if is_column else take_shard(x, -1, ranges)).float())
        if is_column:
            pairs = zip(parts, spec.held, strict=True)
            return all(_is_close(part, take_shard(whole, -1, ranges)) for part, ranges in pairs)
        extra = 0 if layer.bias is None else (len(parts) - 1) * layer.bias  # each rank adds it
        return _is_close(torch.stack(parts).sum(0) - extra, whole)
    return False


@contextlib.contextmanager
def _sharded(layer: nn.Linear, dim: int, ranges: Ranges) -> Iterator[None]:
    """Temporarily shards the layer itself, in eval mode, since its `forward` may be bound."""
    parameters, size = dict(layer._parameters), layer.weight.shape[dim]
    was_training = layer.training
    layer._parameters["weight"] = nn.Parameter(take_shard(layer.weight, dim, ranges))
    if layer.bias is not None and dim == output_dim(layer):
        layer._parameters["bias"] = nn.Parameter(take_shard(layer.bias, 0, ranges))
    set_size(layer, dim, length(ranges))
    layer.training = False
    try:
        yield
    finally:
        layer._parameters.update(parameters)
        set_size(layer, dim, size)
        layer.training = was_training


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= _TOLERANCE * expected.norm())
