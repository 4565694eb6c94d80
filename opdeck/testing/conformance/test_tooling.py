"""Profiler ranges, launching, collectives and compiling."""

import pytest
import torch
import torch.distributed as dist

from opdeck.accelerator import Accelerator


def test_ranges_nest_in_the_profiler(accelerator: Accelerator) -> None:
    with torch.autograd.profiler.profile() as profile:
        accelerator.range_push("outer")
        accelerator.range_push("inner")
        accelerator.range_pop()
        accelerator.range_pop()
    events = {event.name: event for event in profile.function_events}
    assert events["inner"].cpu_parent is events["outer"]


def test_launcher_variables(accelerator: Accelerator) -> None:
    assert all(isinstance(prefix, str) and prefix for prefix in accelerator.export_envs())
    env = {"KEPT": "yes"}
    accelerator.set_visible_devices_envs(env, [1, 3])
    assert env == {"KEPT": "yes", **dict.fromkeys(accelerator.visible_devices_envs(), "1,3")}


def test_the_compile_backend_exists_and_can_be_changed(accelerator: Accelerator) -> None:
    original = accelerator.get_compile_backend()
    assert callable(original) or original in torch.compiler.list_backends(exclude_tags=())
    with pytest.raises(ValueError, match="no such compiler"):
        accelerator.set_compile_backend("no such compiler")
    assert accelerator.get_compile_backend() == original
    accelerator.set_compile_backend("eager")
    changed = accelerator.get_compile_backend()
    accelerator.set_compile_backend(original)
    assert changed == "eager"


def test_build_extension_is_a_setuptools_command(accelerator: Accelerator) -> None:
    assert hasattr(accelerator.build_extension(), "build_extensions")


@pytest.mark.needs("collectives")
@pytest.mark.ranks(2)
def test_two_ranks_communicate(accelerator: Accelerator, device: torch.device) -> None:
    assert accelerator.communication_backend_name() in dist.get_backend()
    mine = torch.full((3,), dist.get_rank() + 1.0, device=device)
    parts = [torch.empty_like(mine) for _ in range(2)]
    dist.all_gather(parts, mine)
    dist.all_reduce(mine)
    assert [part.tolist() for part in (*parts, mine)] == [[1] * 3, [2] * 3, [3] * 3]
