"""opdeck's kernels as the `kernels` package takes them: layers, repositories and a mapping."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar

from torch import nn
from torch.compiler import is_compiling

from opdeck._utils.imports import require
from opdeck._utils.objects.methods import is_class_forward
from opdeck.integrations.transformers.release import recent_transformers

from .hooks import HOOKS, ROTARY
from .planning import on_our_op

# The `kernels` package refuses any other. A layer of ours serves whichever device its input is on.
DEVICE_TYPES = ("cpu", "cuda", "mps", "neuron", "npu", "rocm", "xpu")
_PUBLIC_MODULE = "opdeck.integrations.transformers"
_NO_FUNCTION = nn.Module()

Forward = Callable[..., object]


def kernels_package() -> ModuleType:
    """Without a release that it accepts, transformers makes its classes with no hooks."""
    utils, kernels = recent_transformers().utils, require("kernels", "kernels")
    if not utils.is_kernels_available():
        raise ImportError(
            f"this transformers has no hooks with kernels {kernels.__version__}: "
            'pip install "transformers[kernels]" brings a release that it accepts'
        )
    return kernels


def _layer_for(name: str) -> type[nn.Module]:
    def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
        own_code = type(self).forward
        # A compiler fuses the code into its neighbours, and an export must run without opdeck.
        if is_compiling():
            # The wrapper of a hooked function would look its kernel up by `self`, and come back.
            is_function = own_code.__module__.startswith("kernels.")
            return own_code(_NO_FUNCTION if is_function else self, *args, **kwargs)
        results = on_our_op(name, self, args, kwargs)
        return own_code(self, *args, **kwargs) if results is None else results

    by_name = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(each, by_name) for each in ("self", *HOOKS[name].parameters)]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    members = {"forward": forward, "can_torch_compile": True, "has_backward": True}
    return type(name, (nn.Module,), members)


_LAYERS = {name: _layer_for(name) for name in HOOKS}
_FORWARDS = {layer.forward for layer in _LAYERS.values()}


@dataclass(frozen=True)
class KernelRepository:
    """opdeck's layer for one hook, to put in a mapping of the `kernels` package.

    Args:
        layer_name: The hook's name, such as `"RMSNorm"`. `opdeck.kernelize` lists them.
    """

    layer_name: str
    _rotary: ClassVar[Forward] = _LAYERS[ROTARY].forward

    def __post_init__(self) -> None:
        if self.layer_name not in _LAYERS:
            raise ValueError(f"opdeck serves the hooks {', '.join(HOOKS)}, not {self.layer_name!r}")

    def load(self) -> type[nn.Module]:
        """Return the layer's class. The `kernels` package calls this."""
        return _LAYERS[self.layer_name]


# A model's pickle names its repositories, and the forward of each hooked function.
KernelRepository.__module__ = KernelRepository._rotary.__module__ = _PUBLIC_MODULE
KernelRepository._rotary.__qualname__ = "KernelRepository._rotary"


def kernel_mapping() -> dict[str, dict[str, KernelRepository]]:
    """Return opdeck's layers for every hook, mode and device, for `kernels.use_kernel_mapping`.

    `kernels.kernelize` refuses a device type that it does not know. Pass it `device="cpu"` then,
    since opdeck's layers follow the device of each call.
    """
    names = [name for name in HOOKS if name != ROTARY or has_functions_of_its_own()]
    mapping = {name: dict.fromkeys(DEVICE_TYPES, KernelRepository(name)) for name in names}
    # The package checks a layer's signature once, against the first class that it meets, and raises
    # if they differ. Let it meet a matching class first, and not a user's subclass.
    firsts = [type(name, (_LAYERS[name],), {"kernel_layer_name": name})() for name in names]
    apply_mapping(nn.ModuleList(firsts), mapping)
    return mapping


def apply_mapping(module: nn.Module, mapping: dict[str, dict[str, KernelRepository]]) -> None:
    kernels = kernels_package()
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(module, mode=kernels.Mode.TRAINING, device="cpu")


@functools.cache
def has_functions_of_its_own() -> bool:
    """Whether each model has its own hooked functions. Earlier releases of `kernels` share them."""
    kernels = kernels_package()
    function = kernels.use_kernel_forward_from_hub(ROTARY)(lambda: None)
    owner = kernels.use_kernelized_func(function)(type("Owner", (nn.Module,), {}))()
    return function not in owner._kernel_funcs.values()


def is_our_forward(method: object) -> bool:
    return getattr(method, "__func__", None) in _FORWARDS


@contextlib.contextmanager
def without_our_forwards(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Remove opdeck's forwards for the block, and restore them on modules that keep their class."""
    taken = []
    for module in modules:
        method = vars(module).get("forward")
        is_hooked = hasattr(module, "kernel_layer_name")
        if is_hooked and (is_our_forward(method) or is_class_forward(method, module)):
            names = vars(module).keys() & {"forward", "_kernel_repo"}
            taken.append((module, type(module), {name: vars(module).pop(name) for name in names}))
    try:
        yield
    finally:
        for module, kind, attributes in taken:
            # An `OnKernels` subclass serves only inference, so the hook is still needed for
            # training.
            is_kernel = is_our_forward(attributes.get("forward"))
            if type(module) is kind or (is_kernel and isinstance(module, kind)):
                vars(module).update(attributes)
