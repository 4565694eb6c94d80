"""`kernelize`, and the configuration that has transformers do the same."""

from collections.abc import Iterator
from types import MethodType
from typing import TypeVar

import transformers
from torch import nn

from opdeck._utils.objects.methods import is_class_forward
from opdeck.inject.activations import KernelActivation

from .hooks import HOOKS
from .layers import (
    DEVICE_TYPES,
    KernelRepository,
    apply_mapping,
    is_our_forward,
    kernel_mapping,
)

Model = TypeVar("Model", bound=nn.Module)


def kernelize(model: Model) -> Model:
    """Put opdeck's ops behind the kernel hooks of `model`, in place, and return it.

    They serve inference and training, on whichever device the model is later called. No class,
    weight or state dict changes. It needs the `kernels` extra, and downloads nothing.

    - `RMSNorm`, `RMSNormZeroCentered` and `RMSNormGated` run the operator `norm`, or `norm_forward`
      and `norm_backward` in training.
    - `rotary_pos_emb` runs `rotate`, for heads that rotate their two halves as Llama's do. With
      transformers 5.17 all models share that function, so it is left alone.
    - `NewGELU` and `FastGELU` run `bias_activation`. So does `GeluTanh` on the CPU, from 32,768
      values.

    The first time that a kind of call is met, a copy of the module runs beside the op, and their
    values, gradients, dtypes and strides must agree. A module runs its own code:

    - if they disagree, or if its `forward` is patched or overridden in a subclass;
    - on a device that has no kernel for the op;
    - in a decoding step of fewer than 32,768 values on the CPU, where the op would be slower;
    - for float64 and tensor subclasses, and in `nn.DataParallel`'s replicas of a norm;
    - under `torch.compile`, `torch.export`, `torch.jit.trace`, `torch.func` or a
      `TorchFunctionMode`.

    Pass the whole model, since transformers sets its hooks again at each `train()` and `eval()`. It
    works before or after `inject_model`. A deep copy stays kernelized. Call it again after
    unpickling, or after `copy.copy` of a hooked module. `kernel_report` says what ran.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"kernelize takes a torch.nn.Module, not {type(model).__name__}")
    mapping = kernel_mapping()
    # The package would also undo the other hooks' kernels, and any forward that a user has set.
    chosen = [
        module
        for module, _ in hooked_modules(model)
        if module.kernel_layer_name in mapping and not has_replaced_forward(module)
    ]
    wrappers = {module: module.forward for module in chosen if _is_dispatched(module)}
    apply_mapping(_Flat(chosen), mapping)
    for module, wrapper in wrappers.items():
        if module.forward is not wrapper:
            vars(module).update(_old_forward=module.forward, forward=wrapper)
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.kernel_config = _with_our_layers(getattr(part, "kernel_config", None))
    _prepare_for_replicas(model)
    return model


def _prepare_for_replicas(model: nn.Module) -> None:
    """`nn.DataParallel` would copy a kernel's forward, which is bound to the original's weight."""
    for module, _ in hooked_modules(model):
        if module.kernel_layer_name in HOOKS and hasattr(module, "weight"):
            method = MethodType(_replicate_for_data_parallel, module)
            vars(module)[method.__name__] = method


def _replicate_for_data_parallel(module: nn.Module) -> nn.Module:
    """It has the name of torch's method, so a pickle holds that one."""
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    if is_our_forward(vars(replica).get("forward")):
        del replica.forward
    return replica


class _Flat(nn.Module):
    """Shows the `kernels` package these modules, and none of their children."""

    def __init__(self, chosen: list[nn.Module]) -> None:
        super().__init__()
        self._chosen = chosen

    def named_modules(self, *_: object, **__: object) -> Iterator[tuple[str, nn.Module]]:
        return (("", module) for module in self._chosen)


def _with_our_layers(config: transformers.KernelConfig | None) -> transformers.KernelConfig:
    """transformers kernelizes a loaded model again at each `train()`, by its configuration."""
    config = config or transformers.KernelConfig()
    mapping = {**config.kernel_mapping, **kernel_mapping()}
    return transformers.KernelConfig(mapping, config.use_local_kernel, config.inherit_mapping)


class KernelConfig(transformers.KernelConfig):
    """Does what `kernelize` does, in `from_pretrained(..., use_kernels=True, kernel_config=...)`.

    Args:
        inherit_mapping: Whether the hooks that opdeck does not serve get transformers' default
            kernels, which it fetches from the hub.
    """

    __module__ = KernelRepository.__module__

    def __init__(self, *, inherit_mapping: bool = True) -> None:
        super().__init__(inherit_mapping=inherit_mapping)

    def create_compatible_mapping(self, model: nn.Module, compile: bool = False) -> None:
        # This object stays empty, so that it can load another model: the loader accepts only hub
        # names.
        model.kernel_config = _with_our_layers(self)
        _prepare_for_replicas(model)


def needs_direct_call(model: transformers.PreTrainedModel, config: object) -> bool:
    """Whether `config` asks for our layers, on a device that the `kernels` package would refuse."""
    if model.device.type in (*DEVICE_TYPES, "meta"):  # an offloaded model's weights are on "meta"
        return False
    by_hook = getattr(config, "kernel_mapping", {}).values()
    repositories = (each.get("cpu") for each in by_hook if isinstance(each, dict))
    is_ours = any(isinstance(repository, KernelRepository) for repository in repositories)
    return is_ours or isinstance(config, KernelConfig)


def hooked_modules(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield each hooked module and its owner, which for a hooked function is its caller."""
    for module in model.modules():
        if hasattr(type(module), "kernel_layer_name"):
            yield module, module
        for function in vars(module).get("_kernel_funcs", {}).values():
            yield function, module


def _is_dispatched(module: nn.Module) -> bool:
    """With a `device_map`, Accelerate wraps a module's forward to move its inputs."""
    return "_hf_hook" in vars(module) and "_old_forward" in vars(module)


def instance_forward(module: nn.Module) -> object:
    return vars(module).get("_old_forward" if _is_dispatched(module) else "forward")


def has_replaced_forward(module: nn.Module) -> bool:
    """Whether the instance has a `forward` that is neither its class's nor a kernel's."""
    method = instance_forward(module)
    if method is None or is_our_forward(method) or is_class_forward(method, module):
        return False
    if isinstance(method, KernelActivation):  # a hook serves training too
        return False
    repository = vars(module).get("_kernel_repo")
    return repository is None or isinstance(repository, KernelRepository)
