"""Unmerged adapters decode on graphs, and a model that goes back to one finds its graph again."""

import copy
import gc
import pickle
import weakref
from collections import Counter
from unittest import mock

import peft
import pytest
import torch
from decoding import GRAPH, assert_as_stock_loop, assert_identical, counting_captures, generate
from peft.utils.hotswap import hotswap_adapter
from replays import assert_bits, captured, steps_of
from support import native_only
from torch import nn

from opdeck import dequantize_model, inject_model
from opdeck.graphs import cache
from opdeck.inject import execution_path
from opdeck.integrations.peft import LoraFactor
from opdeck.nn import QuantizedLinear

uses_native_kernels = native_only("linear", "low_rank", "replay")


def lora(targets=("q_proj", "v_proj"), **settings):
    return peft.LoraConfig(target_modules=targets, init_lora_weights=False, **settings)


@pytest.fixture
def base(tiny):
    return inject_model(tiny("llama", num_hidden_layers=1, initializer_range=0.2), quantize="int8")


@pytest.fixture
def model(base):
    model = peft.get_peft_model(base, lora(), "first")
    model.add_adapter("second", lora("all-linear", r=4, lora_dropout=0.1))
    return model.eval()


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (
            QuantizedLinear.from_float(nn.Linear(96, n)) for n in (64, 32, 80)
        )

    def forward(self, x):
        return torch.cat([self.q(x), self.k(x), self.v(x)], -1)


@pytest.mark.parametrize("rows", [1, 11])
@pytest.mark.parametrize(
    ("dtype", "is_widened"),
    [(torch.float32, True), (torch.bfloat16, True), (torch.bfloat16, False)],
)
def test_adapters_that_share_an_input_replay_as_one_step(rows, dtype, is_widened):
    config = lora(["q", "v"], r=8, lora_alpha=3, rank_pattern={"v": 16})
    model = peft.get_peft_model(Projections().to(dtype), config, autocast_adapter_dtype=is_widened)
    x = torch.zeros(rows, 96, dtype=dtype)
    with torch.no_grad():
        replay, result, graph = captured(lambda: model(x))
        x.normal_()
        replay()
        assert_bits(result, model(x))
        assert_bits(result[:1], model(x[:1]))
    steps = steps_of(graph)
    assert steps - Counter(elementwise_=4) == {"quantized_linears": 1, "add_low_rank": 1}
    # With gradients, the factors are torch's.
    torch.testing.assert_close(result, model(x), rtol=0, atol=1e-5 if dtype.itemsize == 4 else 0.02)


def test_switching_back_reuses_a_graph(model):
    def scaled(scale):
        with peft.helpers.rescale_adapter_scale(model, scale):
            return assert_as_own_steps(model)

    def disabled():
        with model.disable_adapter():
            return assert_as_own_steps(model)

    def on(names):
        model.base_model.set_adapter(names)
        return assert_as_own_steps(model)

    states = [
        *(lambda: on("first"), disabled, lambda: scaled(0.5), lambda: on("second")),
        lambda: on(["first", "second"]),
    ]
    with counting_captures() as captures:
        logits = [state().logits[-1] for _ in range(2) for state in states]
    assert captures.call_count == len(states) == len({t.sum().item() for t in logits})


def assert_as_own_steps(model, **options):
    actual = generate(model, tokens=9, **options)
    assert execution_path(model) == GRAPH
    with mock.patch("opdeck.inject.decode.stepping.may_replay", return_value=False):
        assert_identical(actual, generate(model, tokens=9, **options))
    assert "own steps" in execution_path(model)
    return actual


def test_an_adapter_for_each_row(model):
    names = ["first", "__base__"]
    with counting_captures() as captures:
        before = assert_as_own_steps(model, adapter_names=names)
        assert_as_own_steps(model, adapter_names=list(names))
        assert captures.call_count == 1
    names[1] = "second"
    after = assert_as_own_steps(model, adapter_names=names)
    assert not torch.equal(after.logits[1][1], before.logits[1][1])


def test_loaded_and_swapped_adapters(base, tmp_path):
    expected = []
    for name in ("first", "second"):
        (tuned := peft.get_peft_model(copy.deepcopy(base), lora()).eval()).save_pretrained(
            tmp_path / name
        )
        expected.append(generate(tuned.base_model.model, tokens=9, stock_loop=True))
    model = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "first")
    assert_identical(assert_as_own_steps(model), expected[0])
    hotswap_adapter(model, tmp_path / "second", "default", torch_device="cpu")
    assert_identical(assert_as_own_steps(model), expected[1])
    base.load_adapter(str(tmp_path / "first"))
    assert_identical(assert_as_stock_loop(base, tokens=9), expected[0])


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_the_search_for_adapters_passes_over_a_scripted_module():
    model = nn.Sequential(torch.jit.script(nn.Linear(64, 64)), nn.Linear(64, 8))
    model.get_output_embeddings = lambda: model[0]
    assert isinstance(inject_model(model, quantize="int8")[1], QuantizedLinear)


def test_a_deleted_adapter_is_freed(model):
    generate(model)
    model.set_adapter("second")
    generate(model)
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    memory = weakref.ref(layer.lora_A["first"].weight.untyped_storage())
    model.delete_adapter("first")
    generate(model)
    gc.collect()
    assert memory() is None


def test_earlier_adapters_graphs_count_against_the_limit(model, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_IDLE", 1)
    with counting_captures() as captures:
        for name in ("first", "second", "first"):
            model.set_adapter(name)
            generate(model, tokens=9)
    assert captures.call_count == 3


@pytest.mark.parametrize(
    "config",
    [
        lora(["q_proj"], use_dora=True),
        lora(["embed_tokens"], modules_to_save=["norm"]),
        peft.IA3Config(init_ia3_weights=False),
    ],
    ids=["DoRA", "embeddings and a trained copy", "IA3"],
)
def test_other_tuners(base, config):
    assert_as_own_steps(peft.get_peft_model(base, config).eval())


def test_factors_follow_their_base_layer():
    model = peft.get_peft_model(nn.Sequential(nn.Linear(64, 64)), lora(["0"]))
    factors = model.base_model.model[0].lora_A
    assert type(factors["default"]) is nn.Linear
    twin = pickle.loads(pickle.dumps(inject_model(model, quantize="int8")))
    assert (
        type(factors["default"]) is type(twin.base_model.model[0].lora_A["default"]) is LoraFactor
    )
    dequantize_model(model)
    assert type(factors["default"]) is nn.Linear
