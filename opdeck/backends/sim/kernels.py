"""The device's kernels: torch's CPU kernels, run under a GPU's rules."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

from opdeck._utils import torch_internals as internals
from opdeck._utils.schemas import written_tensors
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import Args, OpOverload

from . import captures, memory, timeline
from .memory import block_of, is_sim, on_device, on_host
from .races import History

# A GPU takes these operators' indices from the host. Their first argument must be on the device.
_HOST_INDICES = {"aten::index", "aten::index_put_", "aten::_index_put_impl_"}
# These accept more dtypes on a GPU than on the CPU, and libraries rely on that.
_AS_ON_A_GPU = {torch.ops.aten.histc.default: lambda x, *rest: x.double().histc(*rest).to(x.dtype)}


@cache
def generator(index: int) -> captures.Generator:
    own = captures.Generator()
    own.manual_seed(torch.initial_seed())
    return own


def run(operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Run any operator on sim tensors."""
    name = operator._schema.name
    inputs = tensors_in((args, kwargs))
    written = written_tensors(operator, args, kwargs)
    device = next((t.device for t in (*written, *inputs) if is_sim(t)), kwargs.get("device"))
    _check_same_device(name, args, inputs, written, device)
    hosts = {id(tensor): on_host(tensor) for tensor in inputs if is_sim(tensor)}
    host_args = _numbers_as_tensors(operator, _map(lambda t: hosts.get(id(t), t), args))
    host_kwargs = {key: _map(lambda t: hosts.get(id(t), t), value) for key, value in kwargs.items()}
    if "device" in host_kwargs:
        host_kwargs["device"] = torch.device("cpu")
    is_random = torch.Tag.nondeterministic_seeded in operator.tags

    with timeline.working_on(device), internals.without_autocast():
        tick = launch(name, [tensor for tensor in inputs if is_sim(tensor)], written)
        with _device_generator() if is_random else nullcontext():
            result = _AS_ON_A_GPU.get(operator, operator)(*host_args, **host_kwargs)
        for tensor in written:
            if _follow_resize(tensor, hosts[id(tensor)]):
                _use(tensor, name, tick)
        result = _results_on_device(result, inputs, hosts, name, tick)
        if _needs_values(operator, inputs):
            timeline.current_stream().synchronize()
    return result


def launch(name: str, tensors: list[torch.Tensor], written: list[torch.Tensor]) -> int:
    """Put an op on the current stream, unless it would race with another stream's."""
    uses = [(t, history_of(t), any(t is w for w in written)) for t in tensors if t.numel()]
    for tensor, history, writes in uses:
        history.check(tensor, writes, name)
    tick = timeline.current_stream().launch()
    for tensor, history, writes in uses:
        history.note(tensor, writes, name, tick)
    return tick


def history_of(tensor: torch.Tensor) -> History:
    if is_sim(tensor):
        return block_of(tensor).history
    history = memory.PINNED.get(tensor.untyped_storage())
    assert history is not None  # of the host's memory, only what is pinned is tracked
    return history


def _use(tensor: torch.Tensor, name: str, tick: int) -> None:
    if tensor.numel():
        history_of(tensor).check(tensor, True, name)
        history_of(tensor).note(tensor, True, name, tick)


def _check_same_device(
    name: str,
    args: Args,
    inputs: list[torch.Tensor],
    written: list[torch.Tensor],
    device: torch.device | None,
) -> None:
    on_devices = [tensor for tensor in inputs if is_sim(tensor)]
    if name in _HOST_INDICES:
        inputs, written = tensors_in(args[2:]), [args[0]]
    arrays = (tensor for tensor in inputs if tensor.dim())  # a scalar may stay on the host
    for tensor in (*written, *arrays, *on_devices):
        if tensor.device != device:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{device} and {tensor.device}: {name} got a {tensor.device} tensor of shape "
                f"{list(tensor.shape)}"
            )


def _map(function: Callable[[torch.Tensor], torch.Tensor], value: object) -> Any:
    """Like `tree_map_only`, which takes several times as long."""
    if isinstance(value, (list, tuple)) and not isinstance(value, torch.Size):
        items = [_map(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value) if isinstance(value, torch.Tensor) else value


def _numbers_as_tensors(operator: OpOverload, args: Args) -> Args:
    """torch unwraps the scalar of `x % 2` for a Python kernel, but may then refuse a number."""
    converted = list(args)
    for position in _tensor_positions(operator):
        if position < len(args) and isinstance(number := args[position], (int, float, complex)):
            dtype = torch.result_type(tensors_in(args)[0], number)
            converted[position] = torch.tensor(number, dtype=dtype, device="cpu")
    return tuple(converted)


@cache
def _tensor_positions(operator: OpOverload) -> list[int]:
    schema = operator._schema
    if internals.takes_numbers_as_tensors(schema.name.partition("::")[2]):
        return []
    return [at for at, argument in enumerate(schema.arguments) if str(argument.type) == "Tensor"]


@contextmanager
def _device_generator() -> Iterator[None]:
    """Lend the device's state to the CPU's kernels, since not all of them take a generator."""
    host_state, own = torch.get_rng_state(), generator(timeline.index_of())
    torch.set_rng_state(lent := own.get_state())
    try:
        yield
        if not torch.equal(state := torch.get_rng_state(), lent):  # else the op had its own
            own.check_draw()
            own.set_state(state)
    finally:
        torch.set_rng_state(host_state)


def _follow_resize(tensor: torch.Tensor, host: torch.Tensor) -> bool:
    if tensor.shape == host.shape and tensor.stride() == host.stride():
        return False
    block = block_of(tensor)
    if host.untyped_storage() is not block.host:
        block = memory.Block(host.untyped_storage())
    block.account()
    memory.point_at(tensor, host, block)
    return True


def _results_on_device(
    result: object, inputs: list[torch.Tensor], hosts: dict[int, torch.Tensor], name: str, tick: int
) -> object:
    arguments = {id(hosts[id(tensor)]): tensor for tensor in inputs if id(tensor) in hosts}
    blocks = {block_of(tensor).host._cdata: block_of(tensor) for tensor in arguments.values()}

    def convert(host: torch.Tensor) -> torch.Tensor:
        if id(host) in arguments:
            return arguments[id(host)]
        if host.layout != torch.strided:
            raise NotImplementedError(f"sim has dense tensors only, and {name} gave {host.layout}")
        shared = blocks.get(host.untyped_storage()._cdata)
        tensor = on_device(host, shared)
        if shared is None:
            _use(tensor, name, tick)
            blocks[block_of(tensor).host._cdata] = block_of(tensor)
        return tensor

    return _map(convert, result)


def _needs_values(operator: OpOverload, inputs: list[torch.Tensor]) -> bool:
    """Whether the host waits for this operator on a GPU, to learn a value or a size."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in inputs[1:])
    tags = operator.tags
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags
