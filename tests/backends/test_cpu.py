import contextlib
import copy

import psutil
import pytest
import torch
from support import run_python

import opdeck
from opdeck.backends.cpu import CPUAccelerator, limits

MiB = 2**20


@pytest.fixture
def cpu():
    return CPUAccelerator()


def test_the_local_rank_is_the_current_device(cpu, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert type(cpu.current_device()) is int and cpu.current_device() == 1 < cpu.device_count()
    assert cpu.on_accelerator(torch.ones(1, device=cpu.current_device_name()))
    monkeypatch.setenv("LOCAL_RANK", "-1")
    assert cpu.current_device() == 0


def test_the_peak_shows_a_freed_gigabyte_with_or_without_the_kernels_help(tmp_path):
    run_python(
        """
        import pathlib, sys, time, torch
        from opdeck.backends.cpu import CPUAccelerator, usage
        cpu = CPUAccelerator()

        def check(size, linger=0):
            tensor = torch.ones(size, dtype=torch.uint8)
            time.sleep(linger)
            del tensor
            assert cpu.max_memory_allocated() - cpu.memory_allocated() > 0.95 * size
            cpu.reset_peak_memory_stats()
            assert cpu.max_memory_allocated() - cpu.memory_allocated() < 0.1 * size

        check(2**30)
        check(2**28)
        usage.PROC = pathlib.Path(sys.argv[1])  # as on macOS
        check(2**29)
        check(2**28, linger=0.3)  # below the old mark, so only the sampler sees it
        """,
        tmp_path / "absent",
    )


def fake_proc(folder, monkeypatch, membership, root, kind, files):
    (folder / "self").mkdir()
    (folder / "self/cgroup").write_text(membership)
    (folder / "self/mountinfo").write_text(f"41 36 0:37 {root} {folder}/fs rw shared:4 - {kind}\n")
    for name, text in files.items():
        (folder / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "fs" / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "PROC", folder)


@pytest.mark.parametrize(
    ("membership", "root", "kind", "files"),
    [
        pytest.param(
            "0::/pod/job\n",
            "/",
            "cgroup2 cgroup2 rw",
            {
                "pod/job/memory.max": "max",
                "pod/memory.max": 256 * MiB,
                "pod/memory.current": 200 * MiB,
                "pod/memory.stat": f"anon 1\ninactive_file {8 * MiB}",
            },
            id="v2, limited by a parent",
        ),
        pytest.param(
            "5:cpu:/elsewhere\n4:memory:/docker/abc\n0::/\n",
            "/docker/abc",
            "cgroup cgroup rw,memory",
            {"memory.limit_in_bytes": 256 * MiB, "memory.usage_in_bytes": 192 * MiB},
            id="v1, in a container",
        ),
    ],
)
def test_a_cgroup_limit_is_honoured(cpu, tmp_path, monkeypatch, membership, root, kind, files):
    fake_proc(tmp_path, monkeypatch, membership, root, kind, files)
    assert (cpu.total_memory(), cpu.available_memory()) == (256 * MiB, 64 * MiB)


def test_an_unlimited_cgroup_leaves_the_hosts_memory(cpu, tmp_path, monkeypatch):
    files = {"memory.limit_in_bytes": 2**63 - 4096}
    fake_proc(tmp_path, monkeypatch, "4:memory:/\n", "/", "cgroup cgroup rw,memory", files)
    assert cpu.total_memory() == psutil.virtual_memory().total


def test_events_refuse_what_a_gpus_refuse(cpu):
    with pytest.raises(RuntimeError, match="enable_timing"):
        cpu.Event().elapsed_time(cpu.Event())
    with pytest.raises(RuntimeError, match="recorded"):
        cpu.Event(enable_timing=True).elapsed_time(cpu.Event(enable_timing=True))


def test_tensor_types_answer_isinstance(cpu):
    assert isinstance(torch.ones(1), cpu.FloatTensor)
    assert not isinstance(torch.ones(1), cpu.HalfTensor)
    assert cpu.LongTensor(3).shape == (3,) and cpu.LongTensor().shape == (0,)


def capture(cpu, work):
    graph = cpu.create_graph()
    with cpu.capture_to_graph(graph):
        result = work()
    return graph, result


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_capture_changes_nothing_and_each_replay_adds_one(cpu, mode):
    with mode():
        y = torch.zeros(2, 2)
        graph, shifted = capture(
            cpu, lambda: y.add_(1).t().reshape(-1) + torch.tensor([1.0]).mul_(2)
        )
    assert y.sum() == 0
    for _ in range(3):
        cpu.replay_graph(graph)
    assert y.tolist() == [[3, 3], [3, 3]] and shifted.tolist() == [5] * 4


def test_a_replayed_training_step_equals_an_eager_one(cpu):
    layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout()
    graphed = torch.nn.Sequential(*layers, opdeck.nn.LayerNorm(8), torch.nn.Linear(8, 1))
    eager, batch = copy.deepcopy(graphed), torch.randn(16, 4)

    def step(model):
        model.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return loss

    step(copy.deepcopy(graphed))  # loads the kernel, as a warm-up on a GPU does
    graph, loss = capture(cpu, lambda: step(graphed))
    for seed in range(3):
        batch.normal_()
        torch.manual_seed(seed)
        cpu.replay_graph(graph)
        torch.manual_seed(seed)
        assert loss == step(eager)
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("read", [float, bool, torch.Tensor.tolist, torch.Tensor.numpy])
def test_reading_a_value_while_capturing_is_refused(cpu, mode, read):
    y, graph = torch.zeros(1), cpu.create_graph()
    with pytest.raises(RuntimeError, match="cannot replay"), mode(), cpu.capture_to_graph(graph):
        read(y.add_(1))
    assert y == 0 and not cpu.is_current_stream_capturing()
    with pytest.raises(RuntimeError, match="no successful capture"):
        cpu.replay_graph(graph)


def test_a_replay_whose_shapes_changed_is_refused(cpu):
    x = torch.tensor([1.0, 0.0])
    graph, _ = capture(cpu, x.nonzero)
    x.fill_(1)
    with pytest.raises(RuntimeError, match="depends on the data"):
        cpu.replay_graph(graph)
