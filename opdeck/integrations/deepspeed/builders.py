"""Builders under DeepSpeed's names, whose `load()` gives its functions on opdeck's kernels."""

from functools import partial
from types import ModuleType
from typing import Any, ClassVar

import torch

from opdeck.accelerator import get_accelerator
from opdeck.op_builder import Kernel, OpBuilder, create_op_builder
from opdeck.op_builder.contract.target import target_for

from .extensions import (
    cpu_adam,
    fake_quantizer,
    files,
    float_quantizer,
    fused_adam,
    optimizers,
    quantizer,
    shared_memory,
    token_dropping,
)
from .inference import attention, kv_cache, norms, pointwise, products
from .own import own_accelerator

# The endings of the functions that a module lists in `TYPED`.
_TYPES = {"fp32": torch.float32, "fp16": torch.half, "bf16": torch.bfloat16, "int8": torch.half}


class ServedOp:
    """What stands for one of DeepSpeed's extension modules. `kernel` is the opdeck kernel."""

    def __init__(self, builder: "ServedBuilder", kernel: Kernel | None) -> None:
        self._builder, self.kernel = builder, kernel
        for module in builder.modules:
            vars(self).update({name: getattr(module, name) for name in module.__all__})
            for name in getattr(module, "TYPED", ()):
                for ending, dtype in _TYPES.items():
                    function = getattr(module, name)
                    typed = partial(function, dtype=dtype) if name == "dequantize" else function
                    setattr(self, f"{name}_{ending}", typed)

    def __getattr__(self, name: str) -> Any:
        """The rest of DeepSpeed's own extension, built on first use where the device has one."""
        if name.startswith("__") or "_builder" not in vars(self):
            raise AttributeError(name)
        builder = self._builder
        if builder.left_to_deepspeed is not None and name.startswith(builder.left_to_deepspeed):
            own = own_accelerator().get_op_builder(type(builder).__name__)
            if own is not None and own.__name__ != "NotImplementedBuilder":
                return builder.borrow(own().load(), name)
        raise AttributeError(f"opdeck does not serve {name!r} of DeepSpeed's {builder.NAME} op")


class ServedBuilder:
    NAME: ClassVar[str]
    op: ClassVar[str | None] = None  # opdeck's, if it has a kernel
    is_on_host: ClassVar[bool] = False
    modules: ClassVar[tuple[ModuleType, ...]]  # whose `__all__` make up the extension
    left_to_deepspeed: ClassVar[str | None] = None  # how those functions' names start

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.NAME

    def absolute_name(self) -> str:
        return f"opdeck.ops.{self.op}" if self.op else self.modules[0].__name__

    def is_compatible(self, verbose: bool = False) -> bool:
        return self.op is None or bool(self._builder(self.op).is_compatible(verbose))

    def load(self, verbose: bool = False) -> ServedOp:
        return ServedOp(self, self._builder(self.op).load(verbose).kernel if self.op else None)

    def jit_load(self, verbose: bool = False) -> ServedOp:
        return self.load(verbose)

    def borrow(self, extension: Any, name: str) -> Any:
        """A member of DeepSpeed's own extension."""
        return getattr(extension, name)

    def _builder(self, op: str) -> OpBuilder:
        if self.is_on_host:
            return create_op_builder(op, target_for("cpu"))
        return get_accelerator().create_op_builder(op)


class FusedAdamBuilder(ServedBuilder):
    NAME = "fused_adam"
    op = "adam"
    modules = (fused_adam,)


class CPUAdamBuilder(ServedBuilder):
    NAME = "cpu_adam"
    op = "adam"
    modules = (cpu_adam,)
    is_on_host = True
    left_to_deepspeed = "zenflow_"

    def borrow(self, extension: Any, name: str) -> Any:
        if name == "zenflow_adam_create":  # it looks its optimizer up in that extension's table
            cpu_adam.create_all_in(extension)
        return super().borrow(extension, name)


class QuantizerBuilder(ServedBuilder):
    NAME = "quantizer"
    op = "quantizer"
    modules = (quantizer, fake_quantizer)


class InferenceBuilder(ServedBuilder):
    NAME = "transformer_inference"
    op = "norm"
    modules = (norms, pointwise, products, attention, kv_cache)
    left_to_deepspeed = ""


class FusedLionBuilder(ServedBuilder):
    NAME = "fused_lion"
    op = "lion"
    modules = (optimizers,)


class CPULionBuilder(ServedBuilder):
    NAME = "cpu_lion"
    op = "lion"
    modules = (optimizers,)
    is_on_host = True


class CPUAdagradBuilder(ServedBuilder):
    NAME = "cpu_adagrad"
    op = "adagrad"
    modules = (optimizers,)
    is_on_host = True


class FusedLambBuilder(ServedBuilder):
    NAME = "fused_lamb"
    op = "lamb"
    modules = (optimizers,)


class FPQuantizerBuilder(ServedBuilder):
    NAME = "fp_quantizer"
    op = "float_quantizer"
    modules = (float_quantizer,)

    @staticmethod
    def get_default_quant_dtype() -> torch.dtype:
        return torch.uint8

    @staticmethod
    def get_quant_range(q_bits: int | None = None) -> float:
        for (exponent, digits), largest in float_quantizer.LARGEST.items():
            if 1 + exponent + digits == q_bits:
                return largest
        raise ValueError(f"q_bits must be 4, 6, 8 or 12, not {q_bits}")


class SpatialInferenceBuilder(ServedBuilder):
    NAME = "spatial_inference"
    op = "activation"
    modules = (pointwise,)


class RandomLTDBuilder(ServedBuilder):
    NAME = "random_ltd"
    modules = (token_dropping,)


class AsyncIOBuilder(ServedBuilder):
    NAME = "async_io"
    modules = (files,)


class PinMemoryBuilder(ServedBuilder):
    NAME = "pin_memory"
    modules = (files,)


class UtilsBuilder(ServedBuilder):
    NAME = "utils"
    modules = (files,)


class ShareMemCommBuilder(ServedBuilder):
    NAME = "deepspeed_shm_comm"
    modules = (shared_memory,)

    def is_compatible(self, verbose: bool = False) -> bool:
        """Where it is, DeepSpeed sends it every tensor."""
        return get_accelerator().device_type == "cpu"


SERVED = {builder.__name__: builder for builder in ServedBuilder.__subclasses__()}
