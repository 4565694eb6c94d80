"""Expert parallelism: each rank holds some of a mixture's experts, unsharded."""

from typing import Any

import torch
from torch import Tensor, nn

from opdeck.parallel.collectives.mappings import (
    copy_to_tensor_parallel_region,
    reduce_from_tensor_parallel_region,
)

from .base import Arguments, StandaloneLayer, parameter_names


class ParallelExperts(StandaloneLayer, kind="experts"):
    """For a module that takes tokens, each token's chosen experts, and their routing weights.

    A rank runs it only on the pairs of a token and an expert that the rank holds.
    """

    is_replayable = is_standalone = False

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        if len(args) < 3:
            names = parameter_names(type(module).forward)[len(args) : 3]
            args = (*args, *(kwargs[name] for name in names))
        return self.before(module, *args[:3]), {}

    def before(
        self, module: nn.Module, x: Tensor, choices: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        x = copy_to_tensor_parallel_region(x, self.group, shared=True)
        weights = copy_to_tensor_parallel_region(weights, self.group).flatten()
        local = choices.flatten() - self.start
        is_own = (local >= 0) & (local < self.stop - self.start)
        # Every rank runs the first pair, weighted by zero if need be, so that backward reaches it.
        pairs = torch.cat([torch.ones_like(is_own[:1]), is_own[1:]]).nonzero()[:, 0]
        self._tokens, self._count = pairs // choices.shape[-1], len(x)
        if module.training:
            self.group.rng.use_local(x.device)
        return x[self._tokens], (local * is_own)[pairs, None], (weights * is_own)[pairs, None]

    def after(self, module: nn.Module, y: Tensor) -> Tensor:
        self.group.rng.use_shared()
        wide = torch.promote_types(y.dtype, torch.float)
        by_token = y.new_zeros(self._count, y.shape[-1], dtype=wide)
        by_token = by_token.index_add(0, self._tokens, y.to(wide))
        return reduce_from_tensor_parallel_region(by_token, self.group).to(y.dtype)
