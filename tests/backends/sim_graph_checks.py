"""Captures beside other threads, captures that fail, and code that waits. Run by test_sim.py."""

import gc
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import pytest
import torch
from decoding import GRAPH, IDS, generate
from gpu import hardware_checks
from models import error

import opdeck
from opdeck.graphs.capture import as_captured, capture
from opdeck.inject.decode.sampling import choose

SIM = "sim:0"


@pytest.fixture(autouse=True)
def sim(accelerator):
    accelerator.synchronize()
    return accelerator


@pytest.fixture
def elsewhere():
    """Starts a function on another thread."""
    with ThreadPoolExecutor(1) as thread:
        yield thread.submit


def pin():
    return torch.ones(2).pin_memory()


def compute_and_read():
    return (torch.ones(2, device=SIM) + 1).tolist()


def draw():
    return torch.rand(2, device=SIM)


@pytest.mark.parametrize(
    ("mode", "action", "message"),
    [
        ("global", pin, "cannot be pinned"),
        ("global", compute_and_read, "cannot wait"),
        ("thread_local", lambda: torch.sim.synchronize(), "whole device"),
    ],
)
def test_what_breaks_a_bare_capture_as_on_cuda(sim, elsewhere, mode, action, message):
    graph = sim.create_graph()
    with sim.Stream():
        graph.capture_begin(capture_error_mode=mode)
        refusal = elsewhere(action).exception()
        with pytest.raises(RuntimeError, match=message):
            graph.capture_end()
    assert message in str(refusal)
    with pytest.raises(RuntimeError, match="holds the device's generator"):
        draw()
    with sim.capture_to_graph(graph):
        pass
    draw()


@pytest.mark.parametrize("action", [pin, compute_and_read])
def test_another_thread_works_during_a_capture(sim, elsewhere, action):
    x, graph = torch.ones(2, device=SIM), sim.create_graph()
    with sim.capture_to_graph(graph):
        assert sim.current_stream() != sim.default_stream()
        elsewhere(action).result()
        x += 1
    sim.replay_graph(graph)
    assert x.tolist() == [2, 2]


def test_a_second_capture_and_our_sampling_wait_for_the_first(sim, elsewhere):
    def capture_another():
        with sim.capture_to_graph(sim.create_graph()):
            torch.ones(2, device=SIM)

    for action in (capture_another, lambda: choose(torch.ones(1, 4, device=SIM), sample=True)):
        with sim.capture_to_graph(sim.create_graph()):
            waiting = elsewhere(action)
            assert not wait([waiting], timeout=0.1).done
        waiting.result()


@pytest.mark.parametrize("fault", ["in Python", "a wait", "a wait that is caught"])
def test_a_failed_capture_leaves_all_as_it_was(sim, fault):
    x, graph, state = torch.ones(2, device=SIM), sim.create_graph(), sim.get_rng_state()
    with sim.Stream() as before:
        before.wait_stream(sim.default_stream())
        message = {"in Python": "mine", "a wait": "during a graph capture"}.get(fault, "failed")
        with pytest.raises(RuntimeError, match=message), sim.capture_to_graph(graph):
            x += draw()
            if fault == "in Python":
                raise RuntimeError("mine")
            with suppress(*[RuntimeError] * ("caught" in fault)):
                x.cpu()
        assert sim.current_stream() is before and not sim.is_current_stream_capturing()
    assert x.tolist() == [1, 1] and torch.equal(sim.get_rng_state(), state)
    draw()
    with pytest.raises(RuntimeError, match="no successful capture"):
        sim.replay_graph(graph)


def test_no_garbage_is_collected_during_a_capture(sim):
    class OldGraph:
        def __del__(self):
            with suppress(RuntimeError):
                sim.synchronize()  # as ROCm's does

    with sim.capture_to_graph(sim.create_graph()):
        garbage = OldGraph()
        garbage.cycle = garbage
        del garbage
        [[] for _ in range(10 * gc.get_threshold()[0])]
    assert gc.isenabled()
    gc.collect(1)


def test_the_checks_for_a_real_device():
    hardware_checks.test_a_graph_outlives_another()
    hardware_checks.test_a_capture_goes_on_beside_another_thread()
    hardware_checks.test_a_failed_capture_leaves_the_device_usable()


def test_a_nested_capture_is_refused_and_spares_the_outer_one(sim):
    with sim.capture_to_graph(graph := sim.create_graph()):
        with pytest.raises(RuntimeError, match="already"), sim.capture_to_graph(sim.create_graph()):
            pass
        x = torch.ones(2, device=SIM)
    x.zero_()
    sim.replay_graph(graph)
    assert x.tolist() == [1, 1]


def test_a_stock_model_samples_during_a_capture_of_ours(sim, tiny, elsewhere, monkeypatch):
    stock, ours = tiny("llama").to(SIM), opdeck.inject_model(tiny("llama").to(SIM))
    expected, beside = generate(stock, tokens=2, do_sample=True).sequences, []
    end = type(sim.create_graph()).capture_end

    def end_after_the_other_thread(graph):
        beside.append(elsewhere(generate, stock, tokens=2, do_sample=True).exception())
        end(graph)

    monkeypatch.setattr(type(sim.create_graph()), "capture_end", end_after_the_other_thread)
    generate(ours, tokens=9)
    assert opdeck.inject.execution_path(ours) == GRAPH and beside == [None]
    assert torch.equal(generate(stock, tokens=2, do_sample=True).sequences, expected)


def test_tensors_from_python_data_are_captured():
    x = torch.ones(2, device=SIM)

    def step():
        return torch.tensor([1.0, 2.0], device=SIM).mul_(x) + torch.as_tensor(3, device=SIM)

    replay, result = capture(step, x.device)
    x.fill_(2)
    replay(), replay()
    assert result.tolist() == [5, 7]


def test_a_copy_from_the_host_is_refused_before_the_capture():
    with pytest.raises(RuntimeError, match="copies between devices"):
        capture(lambda: torch.ones(2).to(SIM, non_blocking=True), torch.device(SIM))


@pytest.mark.parametrize("ends", [[0, 1, 1, 1, 1, 1, 2, 2], [3, 3, 4, 9]], ids=["few rows", "many"])
def test_a_grouped_product_is_captured(ends):
    parts = (torch.randn(ends[-1], 16), torch.randn(len(ends), 8, 16).mT)
    expected = torch.nn.functional.grouped_mm(*parts, offs=torch.tensor(ends).int())
    rows, matrices, offs = (t.to(SIM) for t in (*parts, torch.tensor(ends).int()))

    def step():
        return torch.nn.functional.grouped_mm(rows, matrices, offs=offs)

    replay, result = capture(step, rows.device)
    replay()
    torch.testing.assert_close(result.cpu(), expected)
    assert torch.equal(result, as_captured(step, rows.device))


@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma2", {}), ("gemma2", {"attn_implementation": "eager"}), ("mixtral", {})],
    ids=["gemma2", "eager gemma2", "mixtral"],
)
def test_a_model_whose_code_waits_is_captured(tiny, family, options):
    model = opdeck.inject_model(tiny(family, initializer_range=0.2, **options).to(SIM))
    actual = generate(model, IDS, 9)
    assert opdeck.inject.execution_path(model) == GRAPH
    expected = generate(model, IDS, 9, stock_loop=True)
    assert torch.equal(actual.sequences, expected.sequences)
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-5


def test_a_narrow_cache_is_captured(tiny):
    model = opdeck.inject_model(tiny("gemma3", initializer_range=0.2))
    expected = generate(model, IDS, 9, kv_cache_dtype="int8")
    actual = generate(model.to(SIM), IDS, 9, kv_cache_dtype="int8")
    assert opdeck.inject.execution_path(model) == GRAPH
    assert torch.equal(actual.sequences.cpu(), expected.sequences)
    assert error(torch.stack(actual.logits).cpu(), torch.stack(expected.logits)) < 1 / 255


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("t5", {"num_beams": 2}),
        ("mistral", {"prompt_lookup_num_tokens": 2, "suppress_tokens": list(range(98))}),
    ],
    ids=["beams", "prompt lookup"],
)
def test_other_searches_are_captured(tiny, family, options):
    model = opdeck.inject_model(tiny(family).to(SIM))
    tokens = 9 if "num_beams" in options else 24
    actual = generate(model, IDS[1:], tokens, **options)
    assert opdeck.inject.execution_path(model) == GRAPH
    expected = generate(model, IDS[1:], tokens, stock_loop=True, **options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-5
