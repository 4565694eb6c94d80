"""Whole models on the Triton kernels: the first thing to run on a real device."""

import copy

import pytest
import torch
from batches import ON_GRAPHS, PAGED, alone, request, scored, serve, small_batcher, tokens
from decoding import GRAPH, generate
from gpu.harness import DEVICE, INTERPRETED
from models import IDS, error

import opdeck
from opdeck.accelerator import get_accelerator, set_accelerator
from opdeck.backends.cpu import CPUAccelerator
from opdeck.cli import main
from opdeck.op_builder.selection.dispatch import reset_kernels
from opdeck.ops.linear.packings.schemes import SCHEMES
from opdeck.optim import FusedAdamW


class Interpreting(CPUAccelerator):
    name, technologies = "interpreting", ("triton", "reference")


@pytest.fixture(autouse=True)
def on_triton(harness, monkeypatch):
    torch.manual_seed(0)
    real = get_accelerator()
    if INTERPRETED:
        from gpu.strict_interpreter import speed_up

        monkeypatch.undo()  # the strict interpreter cannot follow a model's temporaries
        speed_up(monkeypatch)
        set_accelerator(Interpreting())
    yield
    set_accelerator(real), reset_kernels()


def assert_ran_on_triton(*ops):
    kernels = [get_accelerator().create_op_builder(op).kernel() for op in ops]
    assert {(kernel.name, kernel.set_aside) for kernel in kernels} == {("triton", ())}


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", torch.bfloat16), ("mixtral", torch.float32)]
)
def test_a_quantized_model_has_the_logits_of_its_dequantized_copy(tiny, family, dtype, quantize):
    model = opdeck.inject_model(tiny(family).to(DEVICE, dtype), quantize=quantize)
    packing = model.model.layers[0].self_attn.q_proj.weight.packing
    assert packing == "planes" if quantize == "int8" else packing in SCHEMES
    dequantized = opdeck.dequantize_model(copy.deepcopy(model)).float()
    with torch.no_grad():
        # fp32 inputs are rounded to 1/127 of their block, and bf16 has steps of 1/128.
        assert error(*(each(IDS.to(DEVICE)).logits for each in (model, dequantized))) < 2 / 127
    assert_ran_on_triton("linear", "norm")


@pytest.mark.skipif(INTERPRETED, reason="the interpreter has no graphs")
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_decoding_is_one_graph_that_reaches_our_attention(tiny, quantize):
    model = opdeck.inject_model(tiny("llama", initializer_range=0.2).to(DEVICE), quantize=quantize)
    actual = generate(model)
    assert opdeck.inject.execution_path(model) == GRAPH
    expected = generate(model, stock_loop=True)
    assert torch.equal(actual.sequences, expected.sequences)
    assert error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1 / 127
    assert_ran_on_triton("attention")


@pytest.mark.skipif(INTERPRETED, reason="the interpreter has no graphs")
@pytest.mark.parametrize("kind", ["float16", "int8"])
def test_a_narrow_cache_gives_what_it_does_on_the_cpu(tiny, kind):
    model = opdeck.inject_model(tiny("llama", initializer_range=0.2))
    expected = generate(model, kv_cache_dtype=kind)
    actual = generate(model.to(DEVICE), kv_cache_dtype=kind)
    assert opdeck.inject.execution_path(model) == GRAPH
    assert error(torch.stack(actual.logits).cpu(), torch.stack(expected.logits)) < 1 / 127
    assert_ran_on_triton("attention")


def test_continuous_batching_reaches_paged_attention(tiny):
    model = opdeck.inject_model(tiny("gemma3", initializer_range=0.2).to(DEVICE))
    new = 2 if INTERPRETED else 20  # too few for a capture, since the interpreter has no graphs
    requests = [request(tokens(length), new, do_sample=False) for length in (11, 6)]
    results = serve(batcher := small_batcher(model, page_tokens=16), requests)
    assert batcher.path.startswith(PAGED if INTERPRETED else ON_GRAPHS)
    for each, updates in zip(requests, results, strict=True):
        actual, expected = map(torch.tensor, (scored(updates), alone(model, each)))
        assert torch.equal(actual[:, 0], expected[:, 0])
        assert error(actual[:, 1], expected[:, 1]) < 1 / 127
    assert_ran_on_triton("paged_attention")


@pytest.mark.parametrize("form", ["bf16", "int8", "int4"])
def test_the_whole_models_benchmark_at_a_tiny_size(tmp_path, monkeypatch, form):
    monkeypatch.setattr("opdeck.testing.timing._MIN_ROUNDS", 1)  # the interpreter is slow
    options = ["--quick", f"--only={form}", "--seconds=0.01", f"--out={tmp_path}"]
    assert main(["bench", "llama", *options]) == 0
    assert_ran_on_triton("linear", "norm")


def test_training_follows_torchs_optimizer(tiny):
    start, batch, losses = tiny("llama").to(DEVICE), IDS.to(DEVICE), []
    ours = opdeck.inject_model(copy.deepcopy(start))
    for model, kind in ((ours, FusedAdamW), (start, torch.optim.AdamW)):
        optimizer = kind(model.parameters(), lr=1e-2)
        for _ in range(3):
            (loss := model(batch, labels=batch).loss).backward()
            optimizer.step(), optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert_ran_on_triton("adam", "norm")
