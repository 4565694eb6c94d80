"""Checks, by running it, that a feed-forward module treats its hidden features independently."""

import torch
from torch import Tensor, nn

from opdeck._utils.errors import tolerating
from opdeck._utils.objects.module_copies import shallow_copy

from .modules import features, is_linear
from .policy import Policy


def feed_forward_policy(module: nn.Module, row: str) -> Policy | None:
    """A policy with all other linear children as columns, or None if that would change results."""
    linears = {name: child for name, child in module.named_children() if is_linear(child)}
    held = {id(parameter) for child in linears.values() for parameter in child.parameters()}
    if row not in linears or any(id(parameter) not in held for parameter in module.parameters()):
        return None
    hidden = features(linears.pop(row))[0]
    widths = {name: features(child)[1] for name, child in linears.items()}
    if not widths or hidden < 2 or any(width % hidden for width in widths.values()):
        return None
    fused = {name: (1,) * (width // hidden) for name, width in widths.items()}
    policy = Policy(columns=tuple(widths), row=row, fused=fused)
    with (
        tolerating(Exception),
        torch.no_grad(),
        torch.device("cpu"),
        torch.random.fork_rng(devices=[]),
    ):
        _assert_separable(module, policy, hidden)
        return policy
    return None  # it mixes features, takes other arguments, or depends on the width


def _assert_separable(module: nn.Module, policy: Policy, hidden: int) -> None:
    """Runs the module on random column outputs: all the features at once, and then in two parts."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn((2, 3, *shape), generator=generator, dtype=torch.float32)

    x = random(features(getattr(module, policy.columns[0]))[0])
    y = random(features(getattr(module, policy.row))[1])
    columns = {name: random(len(parts), hidden) for name, parts in policy.fused.items()}

    def run(part: slice) -> tuple[Tensor, object]:
        """What the row received; and what must be the same on every rank."""
        stubs = {name: _Stub(values[..., part].flatten(-2)) for name, values in columns.items()}
        copy, row = shallow_copy(module), _Stub(y)
        copy._modules.update({**stubs, policy.row: row})
        result = copy.forward(x.clone())
        (received,) = row.inputs
        return received, [result, *(stub.inputs for stub in stubs.values())]

    whole, expected = run(slice(None))
    for part in (slice(1), slice(1, None)):  # a lone feature exposes any grouping of features
        torch.testing.assert_close(run(part), (whole[..., part], expected))


class _Stub(nn.Module):
    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self.output = output
        self.inputs: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        self.inputs.append(x.clone())
        return self.output.clone()
