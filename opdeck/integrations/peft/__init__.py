"""Makes peft's tuners merge into quantized layers, and its trained copies of layers float.

`import opdeck` installs it. peft has no registry for either, so its methods are wrapped. Adapters
themselves need nothing, since a quantized layer is an `nn.Linear`.
"""

import functools
from collections.abc import Callable
from typing import Any

from . import base_weights as _base_weights
from . import tensor_parallel as _split_models


@functools.cache
def install() -> None:
    from peft.utils.other import ModulesToSaveWrapper

    _base_weights.install()
    ModulesToSaveWrapper.update = _with_float_copy(ModulesToSaveWrapper.update)
    _split_models.install()


def _with_float_copy(update: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(update)
    def wrapped(self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        from opdeck.inject.quantize.dequantizing import dequantize_modules
        from opdeck.parallel.shards.placement import as_local_shards

        update(self, adapter_name, *args, **kwargs)
        copy = self.modules_to_save[adapter_name]
        with as_local_shards(copy):
            dequantize_modules(list(copy.modules()), trainable=adapter_name in self.active_adapters)

    return wrapped
