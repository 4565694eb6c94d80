"""Finds out whether a module would run on quantized weights without ever dequantizing them.

A copy of it, the probe, runs on fake tensors with quantized weights in place of its matrices. So
the check costs no memory, changes nothing, and also works on a model that is not loaded yet.
"""

import contextlib
import copy
import enum
import random
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.overrides import TorchFunctionMode

from opdeck._utils.devices import HOST_TYPES, traits_of
from opdeck._utils.errors import tolerating
from opdeck._utils.objects.methods import has_own_forward
from opdeck._utils.objects.module_copies import shallow_copy, structure_key
from opdeck._utils.tensors import FLOAT_TYPES, tensors_in
from opdeck._utils.torch_internals import (
    Args,
    Kwargs,
    OpOverload,
    TorchDispatchMode,
    fake_mode,
)
from opdeck.accelerator import UnsupportedError
from opdeck.accelerator.selection import accelerator_for
from opdeck.nn.layers import matrix_names
from opdeck.nn.libraries import foreign_layer
from opdeck.nn.state_dict import state_keys
from opdeck.quantization.algorithms.fitting import choose_layout
from opdeck.quantization.packings.matrix import PackedMatrix
from opdeck.quantization.weight import QuantizedWeight, from_matrix

_Fake = Callable[[Sequence[int], torch.dtype], Tensor]  # makes a tensor that has no values


class Use(enum.Enum):
    """What a module does with its matrices."""

    LINEAR = enum.auto()  # it multiplies its own input by its one `weight`
    INNER_LINEAR = enum.auto()  # it multiplies something else by them
    EMBEDDING = enum.auto()
    EXPERTS = enum.auto()


class Prober:
    """Probes modules, once for all that differ only in their values."""

    def __init__(self) -> None:
        self._found: dict[Hashable, Use | None] = {}

    def use_of(self, module: nn.Module) -> Use | None:
        """How the module uses its matrices, or None if it must stay in float."""
        weights = [module._parameters.get(name) for name in matrix_names(module)]
        if not weights or any(type(weight) is not nn.Parameter for weight in weights):
            return None
        if any(map(has_own_forward, module.modules())):
            return None
        if (foreign := foreign_layer(module)) is not None:
            return Use.EXPERTS if foreign.is_experts else Use.LINEAR
        if type(module) is nn.Linear:
            return Use.LINEAR
        if type(module) is nn.Embedding:
            return Use.EMBEDDING if module.max_norm is None else None
        if type(module) is NonDynamicallyQuantizableLinear:  # its attention never calls it
            return None
        stored = {key for name in matrix_names(module) for key in state_keys(name)}
        if stored & {*module._parameters, *module._buffers}:  # the codes' state-dict keys are taken
            return None
        key = tuple(map(structure_key, module.modules())), *(p.dtype for p in module.parameters())
        if key not in self._found:
            self._found[key] = _probe(module)
        return self._found[key]


def _probe(module: nn.Module) -> Use | None:
    weights = [module.get_parameter(name) for name in matrix_names(module)]
    if any(weight.dtype not in FLOAT_TYPES for weight in weights):
        return None
    device = weights[0].device  # code may take another path on each
    if device.type in HOST_TYPES or not traits_of(device.type).has_fake_tensors:
        device = torch.device("cpu")
    with _experimenting(device) as fake:
        for x in _inputs(module, weights, fake):
            with tolerating(Exception):  # it does not take such an input
                uses = {_use_on(module, x, is_training, fake) for is_training in (False, True)}
                return uses.pop() if len(uses) == 1 else None
    return None


@contextlib.contextmanager
def _experimenting(device: torch.device) -> Iterator[_Fake]:
    """Isolate a probe from the RNG states and warnings, and yield a maker of fake tensors.

    A tensor that the module itself creates is real, since it may go into a global cache.
    """
    with (
        contextlib.ExitStack() as stack,
        warnings.catch_warnings(),
        torch.random.fork_rng([], device_type="cpu"),
        torch.inference_mode(False),
        fake_mode() as mode,
        device,
    ):
        stack.callback(random.setstate, random.getstate())
        if device.type != "cpu" and (accelerator := accelerator_for(device.type)):
            with contextlib.suppress(UnsupportedError):  # its random state is hidden
                state = accelerator.get_rng_state(device.index)
                stack.callback(accelerator.set_rng_state, state, device.index)
        warnings.simplefilter("ignore")

        def fake(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            with mode:
                return torch.empty(shape, dtype=dtype, device=device)

        yield fake


def _inputs(module: nn.Module, weights: list[nn.Parameter], fake: _Fake) -> Iterator[Tensor]:
    if not isinstance(module, nn.Embedding):
        for width in dict.fromkeys(weight.shape[1] for weight in weights):
            yield fake((2, 3, width), weights[0].dtype)
            yield fake((2, width), weights[0].dtype)
    if not isinstance(module, nn.Linear):
        yield fake((2, 3), torch.int64)


def _use_on(module: nn.Module, x: Tensor, is_training: bool, fake: _Fake) -> Use | None:
    probe, weights = _fake_copy(module, fake), {}
    for name in matrix_names(module):
        floats = probe.get_parameter(name)
        layout = choose_layout(floats.shape[0], floats.shape[1], 8, None)
        tiles = PackedMatrix([fake(layout.shape, torch.uint8)], "tiles", layout)
        weights[name] = nn.Parameter(from_matrix(tiles, floats.dtype))
    recorder = _UseRecorder(weights, [probe.get_parameter(name) for name in weights], x)
    probe._parameters.update(weights)
    with contextlib.suppress(_NeedsFloatsError), torch.set_grad_enabled(is_training), recorder:
        probe.train(is_training)  # a module may merge an adapter into its weight here
        probe.forward(x)
    is_kept = all(probe._parameters.get(name) is weight for name, weight in weights.items())
    return recorder.use() if is_kept else None


def _fake_copy(module: nn.Module, fake: _Fake) -> nn.Module:
    """A deep copy with fake tensors, so that a call cannot change a cache in an attribute."""
    probe = shallow_copy(module)
    copies: dict[int, object] = {
        id(module.get_submodule(name)): part for name, part in probe.named_modules()
    }
    for parameter in module.parameters():
        copies[id(parameter)] = nn.Parameter(fake(parameter.shape, parameter.dtype), False)
    copies.update((id(part), part) for part in probe.modules())
    with _FakeCopies(fake):
        for part in probe.modules():
            attributes = vars(part)
            attributes.update(copy.deepcopy(attributes, copies))
    return probe


class _FakeCopies(TorchFunctionMode):
    """Makes `copy.deepcopy` return fake tensors. It copies a parameter through `clone`."""

    def __init__(self, fake: _Fake) -> None:
        self._fake = fake

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        if func in (Tensor.__deepcopy__, Tensor.clone):
            return self._fake(args[0].shape, args[0].dtype)
        return func(*args, **kwargs or {})


class _NeedsFloatsError(Exception):
    """Ends the call early, since a module with one bare matrix may be a whole model."""


class _UseRecorder(TorchDispatchMode):
    """Notes which of our kernels read each weight's codes, and what else happens to the weights."""

    # A router picks among experts, and a rounding error would change its pick.
    _CHOICES = ("aten::topk", "aten::argmax", "aten::max", "aten::sort")

    def __init__(
        self, weights: dict[str, nn.Parameter], replaced: Sequence[Tensor], x: Tensor
    ) -> None:
        super().__init__()
        self._codes = {name: weight.packed for name, weight in weights.items()}  # type: ignore[attr-defined]
        # Another attribute may still refer to a float weight. They are kept alive, so that no new
        # tensor reuses an id.
        self._replaced = {id(weight): weight for weight in replaced}
        self._x = x
        self._uses: dict[str, set[Use]] = {name: set() for name in weights}
        self._needs_floats = False

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs, operator = kwargs or {}, func.name().partition(".")[0]
        tensors = tensors_in((args, kwargs))
        if func.namespace in ("c10d", "_c10d_functional"):
            raise RuntimeError("no other rank takes part in a probe")
        has_weight = any(isinstance(t, QuantizedWeight) or id(t) in self._replaced for t in tensors)
        if operator in self._CHOICES or (has_weight and operator != "aten::detach"):
            self._needs_floats = True  # in case the module catches the error
            raise _NeedsFloatsError
        for name, codes in self._codes.items():
            if any(tensor is codes for tensor in tensors):
                if operator == "opdeck::weight_rows":
                    self._uses[name].add(Use.EMBEDDING)
                else:
                    is_direct = name == "weight" and tensors[0] is self._x
                    self._uses[name].add(Use.LINEAR if is_direct else Use.INNER_LINEAR)
        return func(*args, **kwargs)

    def use(self) -> Use | None:
        if self._needs_floats or not all(self._uses.values()):
            return None
        uses = set().union(*self._uses.values())
        return uses.pop() if len(uses) == 1 else Use.INNER_LINEAR
