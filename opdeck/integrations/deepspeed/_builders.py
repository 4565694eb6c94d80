"""Builders under DeepSpeed's names, whose `load()` gives its functions on opdeck's kernels."""

from types import ModuleType
from typing import Any, ClassVar

from opdeck.accelerator import get_accelerator
from opdeck.op_builder import Kernel, OpBuilder, create_op_builder, target_for

from . import _cpu_adam, _fake_quantizer, _fused_adam, _norms, _quantizer
from ._own import own_accelerator


class ServedOp:
    """What stands for one of DeepSpeed's extension modules. `kernel` is the opdeck kernel."""

    def __init__(self, builder: "ServedBuilder", kernel: Kernel) -> None:
        self._builder, self.kernel = builder, kernel
        for module in builder.modules:
            vars(self).update({name: getattr(module, name) for name in module.__all__})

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
    op: ClassVar[str]  # opdeck's
    modules: ClassVar[tuple[ModuleType, ...]]  # whose `__all__` make up the extension
    left_to_deepspeed: ClassVar[str | None] = None  # how those functions' names start

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.NAME

    def absolute_name(self) -> str:
        return f"opdeck.ops.{self.op}"

    def is_compatible(self, verbose: bool = False) -> bool:
        return bool(self._builder().is_compatible(verbose))

    def load(self, verbose: bool = False) -> ServedOp:
        return ServedOp(self, self._builder().load(verbose).kernel)

    def jit_load(self, verbose: bool = False) -> ServedOp:
        return self.load(verbose)

    def borrow(self, extension: Any, name: str) -> Any:
        """A member of DeepSpeed's own extension."""
        return getattr(extension, name)

    def _builder(self) -> OpBuilder:
        return get_accelerator().create_op_builder(self.op)


class FusedAdamBuilder(ServedBuilder):
    NAME = "fused_adam"
    op = "adam"
    modules = (_fused_adam,)


class CPUAdamBuilder(ServedBuilder):
    NAME = "cpu_adam"
    op = "adam"
    modules = (_cpu_adam,)
    left_to_deepspeed = "zenflow_"

    def borrow(self, extension: Any, name: str) -> Any:
        if name == "zenflow_adam_create":  # it looks its optimizer up in that extension's table
            _cpu_adam.create_all_in(extension)
        return super().borrow(extension, name)

    def _builder(self) -> OpBuilder:
        return create_op_builder(self.op, target_for("cpu"))


class QuantizerBuilder(ServedBuilder):
    NAME = "quantizer"
    op = "quantizer"
    modules = (_quantizer, _fake_quantizer)


class InferenceBuilder(ServedBuilder):
    NAME = "transformer_inference"
    op = "norm"
    modules = (_norms,)
    left_to_deepspeed = ""


SERVED: dict[str, type[ServedBuilder]] = {
    builder.__name__: builder
    for builder in (FusedAdamBuilder, CPUAdamBuilder, QuantizerBuilder, InferenceBuilder)
}
