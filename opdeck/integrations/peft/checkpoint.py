"""Tells checkpoints which adapters are merged, so that a loaded layer does not add them twice."""

from collections.abc import Sequence

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn


class _MergedAdapters:
    def merged_into(self, module: nn.Module) -> Sequence[str] | None:
        return module.merged_adapters if isinstance(module, BaseTunerLayer) else None

    def expect_merged(self, module: nn.Module, adapters: Sequence[str]) -> None:
        assert isinstance(module, BaseTunerLayer)
        if module.merged_adapters:
            module.unmerge()  # so that it forgets the weights that it had before its own merge
        module.merged_adapters = list(adapters)


extension = _MergedAdapters()
