"""Memory figures and host buffers."""

from collections.abc import Callable

import pytest
import torch

from opdeck.accelerator import Accelerator, UnsupportedError

_SIZE = 128 << 20


def _occupy(accelerator: Accelerator) -> torch.Tensor:
    tensor = torch.ones(_SIZE, dtype=torch.uint8, device=accelerator.current_device_name())
    accelerator.synchronize()
    return tensor


def test_totals_are_consistent(accelerator: Accelerator) -> None:
    for index in (None, accelerator.current_device()):
        total, available = accelerator.total_memory(index), accelerator.available_memory(index)
        assert type(total) is type(available) is int
        assert 0 < available <= total
        assert "memory" in accelerator.memory_summary(index)


@pytest.mark.needs("memory_stats")
def test_figures_follow_an_allocation(accelerator: Accelerator) -> None:
    before = accelerator.memory_allocated()
    tensor = _occupy(accelerator)
    during = accelerator.memory_allocated()
    assert 0.9 * _SIZE <= during - before <= 1.5 * _SIZE
    assert accelerator.memory_reserved() >= _SIZE and accelerator.memory_cached() >= _SIZE
    stats = accelerator.memory_stats(accelerator.current_device())
    assert stats["allocated_bytes.all.current"] == pytest.approx(during, rel=0.05)
    del tensor
    accelerator.synchronize()
    assert accelerator.memory_allocated() <= during - 0.9 * _SIZE


@pytest.mark.needs("peak_memory")
@pytest.mark.parametrize(
    "reset", ["reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"]
)
def test_the_peak_shows_a_freed_tensor_until_a_reset(accelerator: Accelerator, reset: str) -> None:
    accelerator.reset_peak_memory_stats()
    _occupy(accelerator)
    high = accelerator.memory_allocated() + 0.9 * _SIZE
    assert accelerator.max_memory_allocated() >= high
    assert accelerator.max_memory_reserved() >= high and accelerator.max_memory_cached() >= high
    getattr(accelerator, reset)()
    assert accelerator.max_memory_allocated() < high - 0.5 * _SIZE


@pytest.mark.needs("empty_cache", "memory_stats")
def test_emptying_the_cache_gives_memory_back(accelerator: Accelerator) -> None:
    accelerator.empty_cache()
    before = accelerator.memory_reserved()
    # If empty_cache() is idle, a block that another test left can serve one tensor, not three.
    for count in (1, 3):
        tensors = [_occupy(accelerator) for _ in range(count)]
        del tensors
        accelerator.empty_cache()
        assert accelerator.memory_reserved() < before + 0.5 * _SIZE


def test_a_figure_that_it_lacks_is_an_error(accelerator: Accelerator) -> None:
    members: list[tuple[str, Callable[[], object]]] = [
        ("memory_stats", accelerator.memory_allocated),
        ("peak_memory", accelerator.max_memory_allocated),
        ("peak_memory", accelerator.reset_peak_memory_stats),
        ("empty_cache", accelerator.empty_cache),
    ]
    for capability, member in members:
        if accelerator.supports(capability):
            member()
        else:
            with pytest.raises(UnsupportedError):
                member()


def test_a_pinned_buffer_carries_values_both_ways(
    accelerator: Accelerator, device: torch.device
) -> None:
    plain = torch.arange(6.0).view(2, 3)
    pinned = accelerator.pin_memory(plain)
    assert pinned.device.type == "cpu" and torch.equal(pinned, plain)
    assert accelerator.is_pinned(pinned) == accelerator.supports("pinned_memory")
    assert not accelerator.is_pinned(plain)
    flat = accelerator.pin_memory(plain, make_copy=False, match_shape=False)
    flat.copy_(pinned.to(device, non_blocking=True).flatten() + 1, non_blocking=True)
    accelerator.synchronize()
    assert flat.tolist() == [1, 2, 3, 4, 5, 6]
