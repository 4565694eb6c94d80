"""The op builders that opdeck implements ("serves") under DeepSpeed's names."""

from functools import partial
from types import ModuleType
from typing import ClassVar

import torch

from opdeck._utils.patching import Feature, require_feature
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
from .inference import attention, gemm, kv_cache, norms, pointwise
from .own import own_builder


class ServedOp:
    """Takes the place of one of DeepSpeed's extension modules. `kernel` is the opdeck kernel."""

    def __init__(self, builder: "ServedBuilder", kernel: Kernel | None) -> None:
        self._builder, self.kernel = builder, kernel
        for name, member in builder.members().items():
            setattr(self, name, member)

    def __getattr__(self, name: str) -> object:
        """Falls back to DeepSpeed's own extension, which is built on first use if it exists."""
        if name.startswith("__") or name == "_builder":  # a copy asks before it has a builder
            raise AttributeError(name)
        builder, class_name = self._builder, type(self._builder).__name__
        prefix = builder.left_to_deepspeed
        if prefix is not None and name.startswith(prefix) and (own := own_builder(class_name)):
            return builder.borrow(own().load(), name)
        raise AttributeError(f"opdeck does not serve {name!r} of DeepSpeed's {builder.NAME} op")


class ServedBuilder:
    NAME: ClassVar[str]
    op: ClassVar[str | None] = None  # the opdeck op that supplies its kernel, if any
    is_on_host: ClassVar[bool] = False
    modules: ClassVar[tuple[ModuleType, ...]]  # whose `__all__` make up the extension
    left_to_deepspeed: ClassVar[str | None] = None  # the prefix of functions that stay DeepSpeed's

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

    def members(self) -> dict[str, object]:
        return {name: getattr(module, name) for module in self.modules for name in module.__all__}

    def borrow(self, extension: ModuleType, name: str) -> object:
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

    def borrow(self, extension: ModuleType, name: str) -> object:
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
    modules = (norms, pointwise, gemm, attention, kv_cache)
    left_to_deepspeed = ""

    def load(self, verbose: bool = False) -> ServedOp:
        require_feature(Feature.KERNEL_INJECTION)  # the layers would ignore their model
        return super().load(verbose)

    def members(self) -> dict[str, object]:
        """DeepSpeed has a function for each dtype. Ours take any dtype, except `dequantize`."""
        members = super().members()
        dtypes = {
            "fp32": torch.float32,
            "fp16": torch.half,
            "bf16": torch.bfloat16,
            "int8": torch.half,
        }
        for suffix, dtype in dtypes.items():
            for module in (pointwise, gemm, attention, kv_cache):
                members |= {f"{name}_{suffix}": getattr(module, name) for name in module.SUFFIXED}
            members[f"dequantize_{suffix}"] = partial(gemm.dequantize, dtype=dtype)
        return members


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
        for (exponent, mantissa), largest in float_quantizer.LARGEST.items():
            if 1 + exponent + mantissa == q_bits:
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
        """Only on the CPU, since DeepSpeed sends a compatible op every tensor."""
        return get_accelerator().device_type == "cpu"


SERVED = {builder.__name__: builder for builder in ServedBuilder.__subclasses__()}
