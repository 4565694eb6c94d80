"""A device with none of our kernels, played by `sim`, which takes a process of its own.

A call is an operator that reaches the device's queue, from a reference or from a graph alike.
"""

import copy
import re
from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import int4_products
import pytest
import torch
import transformers
from batches import ON_GRAPHS, alone, mixed_requests, scored, serve, small_batcher
from batches import request as new_request
from decoding import CACHE, GRAPH, IDS, assert_identical, generate
from models import error

import opdeck
from opdeck.backends.sim import kernels, memory, timeline
from opdeck.cli import main, run
from opdeck.graphs.step import Step
from opdeck.inject import execution_path
from opdeck.inject.decode.stepping import Stepper
from opdeck.integrations.transformers import kernel_report
from opdeck.integrations.transformers.generation.kv_cache.tree import leaves
from opdeck.nn import QuantizedWeight
from opdeck.ops.linear.packings import packed_products
from opdeck.quantization import products

aten = torch.ops.aten
SIM, BF16 = "sim", torch.bfloat16
MODES = (None, "int8", "int4")
WIDTHS = {"gpt2": "n_embd", "t5": "d_model", "whisper": "d_model"}


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    monkeypatch.setattr(packed_products, "_verdicts", {})
    return opdeck.get_accelerator()


@pytest.fixture
def without_graphs(accelerator, monkeypatch):
    monkeypatch.setattr(accelerator, "capabilities", {**accelerator.capabilities, "graphs": False})


@contextmanager
def as_a_gpu(int4_product=None):
    """Attention is one call there. sim's dozen would flatter any ratio."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        fused = [aten.scaled_dot_product_attention.default]
        if int4_product:
            library.impl("_weight_int4pack_mm", int4_product, "CPU")
            fused.append(aten._weight_int4pack_mm.default)
        for operator in fused:
            library.impl(operator, partial(kernels.run, operator), "PrivateUse1")
        yield


def launches_in(function):
    names, launch, replay = [], kernels.launch, Step.run

    def noting(name, *tensors):
        names.append(name.removeprefix("aten::"))
        return launch(name, *tensors)

    def replaying(step):
        """sim then copies each result to its recorded place, where a GPU's graph writes it."""
        replay(step)
        for output in step.outputs:
            assert output is None or names.pop() == "copy_"

    with mock.patch.object(kernels, "launch", noting), mock.patch.object(Step, "run", replaying):
        function()
    return names


def calls_in(function):
    return Counter(launches_in(function))


def calls_in_a_step(model, tokens=3, ids=IDS):
    """All that `generate` launches from one choice of a token to the next."""
    outputs = dict.fromkeys(("return_dict_in_generate", "output_scores", "output_logits"), False)
    names = launches_in(lambda: generate(model, ids, tokens, **outputs))
    *_, first, last = (at for at, name in enumerate(names) if name == "argmax")
    return Counter(names[first:last])


def wide(tiny, family, dtype=BF16):
    """So wide that int8 has groups."""
    return tiny(family, **{WIDTHS.get(family, "hidden_size"): 128}).to(dtype)


def injected(stock, quantize=None):
    return opdeck.inject_model(copy.deepcopy(stock), quantize=quantize).to(SIM)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("llama", BF16),
        ("gpt2", torch.float32),
        ("t5", torch.float32),
        ("whisper", torch.float16),
        ("qwen3_moe", BF16),
    ],
)
def test_the_calls_of_a_decoding_step(tiny, without_graphs, family, dtype):
    stock = wide(tiny, family, dtype)
    models = {mode: opdeck.inject_model(copy.deepcopy(stock), quantize=mode) for mode in MODES}
    with as_a_gpu():
        limit = calls_in_a_step(stock.to(SIM)).total()
        assert calls_in_a_step(models.pop(None).to(SIM)).total() <= limit
    for model in models.values():
        for product in (None, int4_products.apple):
            with as_a_gpu(product):
                calls = calls_in_a_step(model.cpu().to(SIM))
            packed_products._verdicts.clear()
            assert calls.total() <= 2.5 * limit
            assert bool(calls["_weight_int4pack_mm"]) == bool(product) and not calls["round"]


@pytest.mark.parametrize("product", [None, int4_products.apple])
def test_a_batch_does_not_call_each_expert(tiny, without_graphs, product):
    stock = tiny("mixtral", hidden_size=128, num_local_experts=16, num_hidden_layers=1).to(BF16)
    with as_a_gpu(product):
        model = injected(stock, "int8")
        limit = calls_in_a_step(stock.to(SIM), 2).total()
        for batch in (8, 24):  # 16 gathered experts, and then sorted blocks
            assert calls_in_a_step(model, 2, IDS[1:, :1].expand(batch, 1)).total() <= 2.5 * limit


@pytest.mark.parametrize("product", [None, int4_products.apple, int4_products.nvidia])
@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (8, 32), (4, 32)])
def test_experts_in_blocks(monkeypatch, product, bits, group_size):
    """With room for five unpacked matrices at a time."""
    monkeypatch.setattr(products, "MOST_UNPACKED", 5 * 40 * 64)
    stack = QuantizedWeight.from_float(torch.randn(9, 40, 64, dtype=BF16), bits, group_size)
    with as_a_gpu(product):
        moved = stack.to(SIM)
        for tokens in (1, 9, 20):
            x, choices = torch.randn(tokens, 2, 64, dtype=BF16), torch.randint(9, (tokens, 2))
            y = products.multiply_by_experts(x.to(SIM), moved, choices.to(SIM))
            exact = stack.dequantize(torch.float64)[choices] @ x.double()[..., None]
            assert error(y.cpu(), exact[..., 0]) < 2**-7


@pytest.mark.parametrize(("quantize", "share"), [(None, 1), ("int4", 2.5)])
def test_the_calls_of_a_graphs_step(tiny, quantize, share):
    model = injected(stock := wide(tiny, "llama"), quantize)
    generate(model, tokens=10)  # the capture, whose trace would find this file's spies
    calls, limit = calls_in_a_step(model, 10), calls_in_a_step(stock.to(SIM)).total()
    assert execution_path(model) == GRAPH
    assert calls["mm"] == 15 and calls.total() <= share * limit


@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (8, 64), (4, 32)])
def test_a_packed_product_copies_no_weight(bits, group_size):
    floats, x = torch.randn(1000, 512, dtype=BF16), torch.randn(1, 512, dtype=BF16).to(SIM)
    with as_a_gpu(int4_products.nvidia):
        weight = opdeck.ops.pack_weight(floats, bits, group_size).to(SIM)
        pool = memory.pool_of()
        pool.peak = before = pool.allocated
        y = weight.linear(x)
    assert pool.peak - before < weight.numbers.nbytes + 8192
    assert error(y.cpu(), x.cpu().double() @ weight.dequantize().cpu().double().T) < 2**-7


@pytest.mark.parametrize("product", [None, int4_products.apple])
@pytest.mark.parametrize("tokens", [1, 9])
def test_no_input_is_rounded(tiny, product, tokens):
    """With one token the chosen experts are gathered, and with more the tokens are sorted."""
    model = opdeck.inject_model(wide(tiny, "mixtral", torch.float32), quantize="int4")
    floats, ids = opdeck.dequantize_model(copy.deepcopy(model)), torch.arange(3, 3 + tokens)[None]
    with as_a_gpu(product), torch.no_grad():
        assert error(model.to(SIM)(ids.to(SIM)).logits.cpu(), floats(ids).logits) < 1e-5


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
@pytest.mark.parametrize("change", [opdeck.inject_model, opdeck.kernelize])
def test_prompts_and_training_make_no_more_calls_than_stock(tiny, family, change):
    stock, ids = tiny(family).to(SIM, BF16), IDS.to(SIM)
    model = change(copy.deepcopy(stock))
    for step in (
        torch.no_grad()(lambda model: model(ids)),
        lambda model: model(ids)[0].sum().backward(),
    ):
        ours, theirs = (calls_in(partial(step, each)) for each in (model, stock))
        assert ours.total() <= theirs.total(), (ours - theirs, theirs - ours)
    if change is opdeck.kernelize and family == "llama":
        assert kernel_report(model).count("opdeck has no kernel for it on this device") == 2


def test_the_public_functions_are_torchs_own():
    x, ops = torch.randn(3, 8).to(SIM, BF16), opdeck.ops
    assert calls_in(lambda: ops.layer_norm(x, x[0], x[1])) == {"native_layer_norm": 1}
    assert calls_in(lambda: ops.add_layer_norm(x, x)) == {"add": 1, "native_layer_norm": 1}
    assert calls_in(lambda: ops.bias_activation(x, x[0])) == {"add": 1, "gelu": 1}
    assert calls_in(lambda: ops.gated_silu(x)) == {"silu": 1, "mul": 1}
    assert calls_in(lambda: ops.gelu(x)) == {"gelu": 1}
    with as_a_gpu(), torch.no_grad():
        query, cache = x.view(1, 3, 1, 8), x.view(1, 1, 3, 8)
        attending = calls_in(lambda: ops.decode_attention(query, cache, cache))
    assert attending == {"scaled_dot_product_attention": 1}
    assert ops.rms_norm(x, x[0].float()).dtype is BF16
    for bad in (lambda: ops.rms_norm(x, x[0, 1:]), lambda: ops.gated_silu(x[:, 1:])):
        with pytest.raises(opdeck.op_builder.checks.ArgumentError):
            bad()


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        ("AdamW", {"amsgrad": True}, torch.float32),
        ("Adam", {"weight_decay": 0.1, "maximize": True}, torch.float16),
        ("Adagrad", {"lr_decay": 0.1}, torch.float32),
    ],
)
def test_an_optimizer_makes_no_more_calls_than_torchs_foreach(name, options, dtype):
    def train(kind, device):
        torch.manual_seed(0)
        params = [torch.randn(n, 3).to(device, dtype).requires_grad_() for n in (1, 5, 9)]
        optimizer = kind(params, lr=0.1, **options)
        for _ in range(3):
            for param in params:
                param.grad = torch.randn(param.shape).to(device, dtype)
            calls = calls_in(optimizer.step)
        return [param.cpu() for param in params], calls

    fused = getattr(opdeck.optim, f"Fused{name}")
    params, calls = train(fused, SIM)
    torch.testing.assert_close(params, train(fused, "cpu")[0])
    assert calls[f"_fused_{name.lower()}_"] == 1
    assert calls.total() <= train(partial(getattr(torch.optim, name), foreach=True), SIM)[1].total()


def spying(kind, name):
    return mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))


def waits_in(function):
    """How often the host waits until the device has nothing left to do."""
    with spying(timeline.Stream, "synchronize") as waiting:
        function()
    return waiting.call_count


def test_a_slice_of_a_weight_does_not_wait():
    weight = QuantizedWeight.from_float(torch.randn(64, 64)).to(SIM)
    assert weight.packing == "prepared" and waits_in(lambda: weight[:32]) == 0


@pytest.mark.parametrize("has_graphs", [True, False])
@pytest.mark.parametrize(("ids", "end"), [(IDS[1:], 2), (IDS, 2), (IDS, None)])
def test_generate_does_not_wait_at_each_token(request, tiny, has_graphs, ids, end):
    if not has_graphs:
        request.getfixturevalue("without_graphs")
    model = injected(tiny("llama", eos_token_id=end, num_hidden_layers=1))
    run = partial(generate, model, ids, do_sample=True)
    run(tokens=14)
    assert waits_in(partial(run, tokens=14)) == waits_in(partial(run, tokens=10))


class Printing(transformers.TextStreamer):
    """transformers' own, with each token as its number."""

    def __init__(self):
        super().__init__(mock.Mock(decode=lambda ids, **_: "".join(f"{n} " for n in ids)))


@pytest.mark.parametrize("has_graphs", [True, False])
@pytest.mark.parametrize(
    ("family", "ids"), [("llama", IDS), ("mistral", IDS[1:]), ("t5", IDS[1:]), ("mamba2", IDS[1:])]
)
def test_a_step_too_many_leaves_no_trace(
    request, tiny, accelerator, capsys, has_graphs, family, ids
):
    if not has_graphs:
        request.getfixturevalue("without_graphs")
    model = injected(tiny(family, pad_token_id=0))
    run = partial(generate, model, ids, do_sample=True, top_k=0, min_new_tokens=0)
    free = run(eos_token_id=None).sequences
    ends, results = [int(row[-5 - 2 * number]) for number, row in enumerate(free)], []
    for stock_loop in (False, True):
        streamer = Printing() if len(ids) == 1 else None
        with spying(Stepper, "run_ahead") as ahead:
            out = run(stock_loop=stock_loop, eos_token_id=ends, streamer=streamer)
        assert len(out.scores) < 12
        assert stock_loop or ahead.call_args.args[1].shape == out.sequences.shape
        state = [x for x in leaves(out[CACHE]).values() if isinstance(x, (int, torch.Tensor))]
        text = torch.tensor([int(word) for word in capsys.readouterr().out.split()])
        assert streamer is None or torch.equal(text, out.sequences[0].cpu())
        results.append((out.sequences, out.scores, state, accelerator.get_rng_state()))
    torch.testing.assert_close(*results)


def test_no_step_is_added_that_anything_could_see(tiny, without_graphs, monkeypatch):
    model, steps = injected(tiny("gpt2", n_positions=16, pad_token_id=0)), []
    free = generate(model, IDS[1:], 11, do_sample=True, eos_token_id=None)
    ending = {"eos_token_id": int(free.sequences[0, -1]), "min_new_tokens": 10, "do_sample": True}
    # The last token is at the model's last position, where one more step would fail.
    limit = transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(99)])
    assert len(generate(model, IDS[1:], 30, stopping_criteria=limit, **ending).scores) == 11

    ending |= {"eos_token_id": int(free.sequences[0, -3]), "min_new_tokens": 0}
    expected = generate(model, IDS[1:], 10, stock_loop=True, **ending)
    with model.register_forward_hook(lambda *_: steps.append(1)):
        assert_identical(generate(model, IDS[1:], 10, **ending), expected)
    own = (kind := type(model.transformer.h[0])).forward
    monkeypatch.setattr(kind, "forward", lambda *a, **k: steps.append(1) or own(*a, **k))
    assert_identical(generate(model, IDS[1:], 10, **ending), expected)
    assert len(steps) == 3 * len(expected.scores)


@pytest.mark.parametrize(
    ("variable", "slower", "taken"), [("", SIM, "cpu"), ("", "cpu", SIM), (SIM, SIM, SIM)]
)
def test_run_takes_the_faster_device(tiny, tmp_path, monkeypatch, capsys, variable, slower, taken):
    tiny("llama", architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    words = transformers.BertTokenizer({"[UNK]": 3, "[CLS]": 4, "[SEP]": 5, "river": 6})
    words.save_pretrained(tmp_path)
    monkeypatch.setenv("DS_ACCELERATOR", variable)

    def seconds(prompt, models, tokens):
        assert all(model.device == prompt.ids.device for model in models)
        return [1 + (prompt.ids.device.type == slower)] * len(models)

    monkeypatch.setattr(run, "seconds_per_answer", seconds)
    arguments = [str(tmp_path), "river", "--quantize", "int8", "--max-new-tokens", "2"]
    assert main(["run", *arguments]) == 0
    shown = dict(re.findall(r"^(\w+): +(.*)", capsys.readouterr().out, re.MULTILINE))
    assert shown["device"].startswith(taken)
    assert (" linear: cpp" in f" {shown['kernels']}") == (taken == "cpu")
    if variable:
        assert "choice" not in shown
    else:
        assert re.match(f"2.0 tokens/s on {taken}.* DS_ACCELERATOR={slower} ", shown["choice"])


@pytest.mark.parametrize("family", ["gemma3", "mamba2"])
def test_continuous_batching_is_on_graphs_and_a_nan_ends_one_request(tiny, family):
    model = injected(tiny(family, initializer_range=0.2))
    greedy = [new_request(each.prompt, 9, do_sample=False) for each in mixed_requests()[:3]]
    drawn = new_request([5, 6], 4, top_k=2)
    poisoned = new_request([5, 6], processors=[lambda ids, scores: scores * torch.nan])
    batcher = small_batcher(model)
    batcher.warm_up()
    *results, first, failed, second = serve(batcher, [*greedy, drawn, poisoned, drawn])
    assert batcher.path == ON_GRAPHS and "probability" in str(failed[-1].error)
    assert [u.token.id for u in first] == [u.token.id for u in second]
    for each, updates in zip(greedy, results, strict=True):
        torch.testing.assert_close(*map(torch.tensor, (scored(updates), alone(model, each))))
