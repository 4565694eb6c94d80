"""What only a real device shows: streams, graphs, a second device, and moving a module there."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from gpu.harness import DEVICE, INTERPRETED, OPS, each_op

import opdeck
from opdeck._utils.tensors import tensors_in
from opdeck.cli.new import write_package
from opdeck.graphs.capture import capture
from opdeck.op_builder import check_kernel
from opdeck.op_builder.selection.harness import copy_arguments, samples_of

accelerator = opdeck.get_accelerator()
on_a_device = pytest.mark.skipif(INTERPRETED, reason="needs a device's own graphs")


def calls(op):
    """Each operator through the dispatcher, its arguments, and the results of a plain call."""
    for sample in samples_of(OPS[op], quick=True):
        if OPS[op].kernel_operators[sample.operator].host_only:
            continue
        operator = getattr(torch.ops.opdeck, sample.operator).default

        def call(args, operator=operator):
            return tensors_in([operator(*args), args])

        yield call, sample.args, call(copy_arguments(sample.args, DEVICE))


@contextlib.contextmanager
def refusing_waits():
    if DEVICE == "sim":
        with mock.patch.object(torch.sim.Stream, "synchronize", side_effect=RuntimeError("a wait")):
            yield
    elif DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        pytest.skip(f"torch cannot tell when the host waits for {DEVICE}")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False)


@each_op
def test_a_graph_replays_it(op):
    for call, args, expected in calls(op):
        static, graph = copy_arguments(args, DEVICE), accelerator.create_graph()
        with accelerator.capture_to_graph(graph):
            results = call(static)
        for _ in range(2):
            for tensor in results:
                tensor.zero_()
            for tensor, value in zip(tensors_in(static), tensors_in(args), strict=True):
                tensor.copy_(value)
            accelerator.replay_graph(graph)
            assert_same(results, expected)


@on_a_device
def test_a_graph_outlives_another():
    x = torch.ones(16, 2**14, device=DEVICE)  # so long a sum is split, in cuBLAS's workspace
    graphs = [capture(lambda: x @ x.T, x.device) for _ in range(2)]
    replay, product = graphs.pop()
    graphs.clear()
    accelerator.empty_cache()
    replay()
    assert (product == 2**14).all()


@on_a_device
def test_a_capture_goes_on_beside_another_thread():
    x = torch.ones(2, device=DEVICE)

    def work():
        return torch.ones(2**20).pin_memory().to(x.device).bernoulli_().sum().item()

    def step():
        if accelerator.is_current_stream_capturing():
            with ThreadPoolExecutor(1) as other:
                assert 0 < other.submit(work).result() < 2**20
        return x + 1

    replay, result = capture(step, x.device)
    replay()
    assert result.tolist() == [2, 2]


@on_a_device
def test_a_failed_capture_leaves_the_device_usable():
    x, stream = torch.ones(2, device=DEVICE), accelerator.current_stream()
    state = accelerator.get_rng_state()
    expected = torch.rand_like(x)
    accelerator.set_rng_state(state)
    with pytest.raises(RuntimeError), accelerator.capture_to_graph(accelerator.create_graph()):
        torch.rand_like(x).cpu()
    assert accelerator.current_stream() == stream and torch.equal(torch.rand_like(x), expected)
    replay, result = capture(lambda: x + 1, x.device)
    replay()
    assert result.tolist() == [2, 2]


def test_a_wait_would_be_noticed():
    with pytest.raises(RuntimeError), refusing_waits():
        torch.tensor([1, 2], device=DEVICE)


@each_op
def test_the_host_does_not_wait_for_it(op):
    for call, args, _ in calls(op):
        if op == "embedding" and args[6] is None:
            continue  # with no `status` to count in, it waits in order to name a bad index
        moved = copy_arguments(args, DEVICE)
        with refusing_waits():
            call(moved)


@each_op
def test_it_runs_on_the_current_stream(op):
    for call, args, expected in calls(op):
        ready, late = copy_arguments(args, DEVICE), copy_arguments(args, DEVICE)
        for tensor in tensors_in(late):
            tensor.zero_()
        accelerator.synchronize()
        with accelerator.stream(accelerator.Stream()):
            # A kernel on any other stream would overtake this, and read the zeros.
            torch.ones((64 if INTERPRETED else 4096,) * 2, device=DEVICE).matrix_power(16)
            for tensor, value in zip(tensors_in(late), tensors_in(ready), strict=True):
                tensor.copy_(value)
            results = call(late)
        accelerator.synchronize()
        assert_same(results, expected)


@pytest.mark.skipif(INTERPRETED or accelerator.device_count() < 2, reason="needs two devices")
@each_op
def test_it_runs_on_the_tensors_own_device(op):
    for call, args, expected in calls(op):
        assert_same(call(copy_arguments(args, f"{DEVICE}:1")), expected)
        assert accelerator.current_device() == 0


def test_quantized_modules_move_between_devices():
    torch.manual_seed(0)
    linear = opdeck.nn.QuantizedLinear.from_float(torch.nn.Linear(96, 40), bits=4)
    tables = opdeck.nn.TableBatchedEmbedding.from_float([torch.randn(9, 20)], bits=4)
    lookup = torch.tensor([1, 8, 3]), torch.tensor([0, 2, 3])
    for module, args in ((linear, (torch.randn(3, 96),)), (tables, lookup)):
        expected = module(*args)
        assert_same(module.to(DEVICE)(*copy_arguments(args, DEVICE)), expected)
        assert torch.equal(module.cpu()(*args), expected)


@pytest.mark.skipif(DEVICE != "cuda" or bool(torch.version.hip), reason="needs an NVIDIA GPU")
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_new_ops_cuda_kernel(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(write_package("op", "scaled_add", tmp_path, cuda=True) / "src")
    from opdeck_scaled_add import ScaledAddBuilder

    kernel = ScaledAddBuilder().kernel()
    assert kernel.name == "cuda", kernel.reason
    assert check_kernel(ScaledAddBuilder(), kernel) > 0
