"""Devices, data types, tensor types and random numbers."""

import pytest
import torch

from opdeck.accelerator import CAPABILITIES, Accelerator, UnsupportedError

_TENSOR_TYPES = {
    "BFloat16Tensor": torch.bfloat16,
    "ByteTensor": torch.uint8,
    "DoubleTensor": torch.float64,
    "FloatTensor": torch.float32,
    "HalfTensor": torch.float16,
    "IntTensor": torch.int32,
    "LongTensor": torch.int64,
}
_OPTIONAL_DTYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float64: "fp64"}


def test_it_is_available_and_describes_itself(accelerator: Accelerator) -> None:
    assert accelerator.is_available() is True
    for text in (accelerator.probe(), accelerator.device_model(), accelerator.fingerprint()):
        assert isinstance(text, str) and text


def test_questions_get_booleans(accelerator: Accelerator) -> None:
    answers = [
        accelerator.is_synchronized_device(),
        accelerator.use_host_timers(),
        accelerator.resolves_data_dependency(),
        accelerator.handles_memory_backpressure(),
        *map(accelerator.supports, CAPABILITIES),
    ]
    assert {type(answer) for answer in answers} == {bool}
    assert accelerator.is_triton_supported() == accelerator.supports("triton")


def test_a_missing_capability_is_an_error_when_required(accelerator: Accelerator) -> None:
    for capability in CAPABILITIES:
        if accelerator.supports(capability):
            accelerator.require(capability)
        else:
            with pytest.raises(UnsupportedError, match=capability):
                accelerator.require(capability)


def test_names_and_devices_agree(accelerator: Accelerator) -> None:
    index = accelerator.current_device()
    assert type(index) is int and 0 <= index < accelerator.device_count()
    assert accelerator.device_name() == accelerator.device().type == accelerator.device_type
    assert torch.device(accelerator.device_name(index)) == accelerator.device(index)
    names = (accelerator.device_name(index), f"{accelerator.device_type}:{index}")
    assert accelerator.current_device_name() in names


def test_properties(accelerator: Accelerator) -> None:
    for index in (None, accelerator.current_device()):
        properties = accelerator.get_device_properties(index)
        assert properties.name and properties.total_memory == accelerator.total_memory(index)
        assert [*map(type, accelerator.get_device_capability(index))] == [int, int]


def test_a_device_can_be_selected(accelerator: Accelerator) -> None:
    index = accelerator.current_device()
    accelerator.set_device(index)
    with accelerator.use_device(index):
        assert accelerator.current_device() == index
    assert accelerator.current_device() == index
    with pytest.raises((ValueError, RuntimeError)):
        accelerator.set_device(-2)


def test_tensors_live_on_it(accelerator: Accelerator, device: torch.device) -> None:
    x = torch.arange(4.0).to(device)
    assert accelerator.on_accelerator(x * 2)
    assert accelerator.on_accelerator(torch.ones(1)) == (device.type == "cpu")
    assert not accelerator.on_accelerator(torch.ones(1, device="meta"))
    accelerator.mark_step()
    assert (x * 2).tolist() == [0, 2, 4, 6]


def test_a_lazy_call_runs_once_the_device_is_in_use(
    accelerator: Accelerator, device: torch.device
) -> None:
    calls = []
    accelerator.lazy_call(lambda: calls.append("called"))
    torch.ones(1, device=device).item()
    assert calls == ["called"]


def test_the_dtypes_it_claims_compute(accelerator: Accelerator, device: torch.device) -> None:
    dtypes = accelerator.supported_dtypes()
    assert torch.float32 in dtypes
    assert accelerator.is_fp16_supported() == (torch.float16 in dtypes)
    assert accelerator.is_bf16_supported() == (torch.bfloat16 in dtypes)
    for dtype in dtypes + [torch.float64] * accelerator.is_fp64_supported():
        x = torch.full((2, 2), 1.5, dtype=dtype, device=device)
        assert ((x @ x).dtype, (x @ x).tolist()) == (dtype, [[4.5, 4.5]] * 2)


@pytest.mark.parametrize("name", _TENSOR_TYPES)
def test_tensor_types(accelerator: Accelerator, name: str) -> None:
    dtype = _TENSOR_TYPES[name]
    if dtype in _OPTIONAL_DTYPES and not accelerator.supports(_OPTIONAL_DTYPES[dtype]):
        pytest.skip(f"{accelerator.name} does not support {dtype}")
    tensor = getattr(accelerator, name)([1, 2])
    assert (tensor.dtype, tensor.tolist()) == (dtype, [1, 2])
    assert accelerator.on_accelerator(tensor)
    assert getattr(accelerator, name)(2, 3).shape == (2, 3)


@pytest.mark.parametrize("seeder", ["manual_seed", "manual_seed_all"])
def test_a_seed_decides_the_numbers(
    accelerator: Accelerator, device: torch.device, seeder: str
) -> None:
    draws = []
    for seed in (11, 12, 11):
        getattr(accelerator, seeder)(seed)
        assert accelerator.initial_seed() == seed
        assert accelerator.default_generator(accelerator.current_device()).initial_seed() == seed
        draws.append(torch.rand(8, device=device).tolist())
    assert draws[0] == draws[2] != draws[1]


def test_the_rng_state_can_be_restored(accelerator: Accelerator, device: torch.device) -> None:
    for index in (None, accelerator.current_device()):
        state = accelerator.get_rng_state(index)
        first = torch.rand(8, device=device).tolist()
        assert torch.rand(8, device=device).tolist() != first
        accelerator.set_rng_state(state, index)
        assert torch.rand(8, device=device).tolist() == first
    assert hasattr(accelerator.random(), "fork_rng")


def test_all_rng_states_can_be_restored(accelerator: Accelerator, device: torch.device) -> None:
    states = accelerator.get_rng_state_all()
    first = torch.rand(8, device=device).tolist()
    with pytest.raises(ValueError, match="states for"):
        accelerator.set_rng_state_all(states * 2)
    assert torch.rand(8, device=device).tolist() != first
    accelerator.set_rng_state_all(states)
    assert torch.rand(8, device=device).tolist() == first
