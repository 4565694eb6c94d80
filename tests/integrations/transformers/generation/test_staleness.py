"""Whatever is done to a model between calls, or during one, no graph shows the old model."""

import copy
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from decoding import GRAPH, IDS, assert_as_stock_loop, assert_identical, counting_captures, generate
from torch import nn
from transformers import GenerationConfig

from opdeck import inject_model
from opdeck.inject import execution_path
from opdeck.nn import QuantizedLinear


@pytest.fixture
def model(tiny):
    return inject_model(tiny("llama", initializer_range=0.2), quantize="int8", exclude="o_proj")


def layer(model):
    return model.model.layers[1]


def put(path, value):
    """A change that sets an attribute of the last layer, to `value(what it was)`."""
    owner, _, name = path.rpartition(".")

    def change(model):
        module = layer(model).get_submodule(owner)
        setattr(module, name, value(getattr(module, name)))

    return change


def put_data(model):
    weight = layer(model).self_attn.o_proj.weight
    weight.data = weight.data * 2


def load_doubled(assign):
    def change(model):
        state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        state["model.norm.weight"] *= 2
        model.load_state_dict(state, assign=assign)

    return change


CHANGES = {
    "a write": (lambda m: m.model.norm.weight.mul_(2), GRAPH),
    "a write to a quantized weight": (lambda m: m.lm_head.weight.copy_(torch.randn(99, 64)), GRAPH),
    "new data": (put_data, GRAPH),
    "a new parameter": (put("self_attn.o_proj.weight", lambda w: nn.Parameter(w * 2)), GRAPH),
    "a new bias": (put("self_attn.o_proj.bias", lambda _: nn.Parameter(torch.randn(64))), GRAPH),
    "a state dict": (load_doubled(False), GRAPH),
    "an assigned state dict": (load_doubled(True), GRAPH),
    "an attribute": (put("self_attn.scaling", lambda scale: scale * 3), GRAPH),
    "a buffer": (lambda m: m.model.rotary_emb.inv_freq.mul_(2), GRAPH),
    "a new activation": (put("mlp.act_fn", lambda _: nn.Tanh().eval()), GRAPH),
    "a new layer": (
        put("mlp.up_proj", lambda _: QuantizedLinear.from_float(nn.Linear(64, 96, False)).eval()),
        GRAPH,
    ),
    "a setting": (lambda m: setattr(m.config, "num_hidden_layers", 1), ""),
    "a dtype": (lambda m: m.bfloat16(), GRAPH),
    "a hook": (lambda m: layer(m).mlp.register_forward_hook(lambda *a: a[2] * 2), "has a hook"),
    "a pre-hook": (
        lambda m: m.lm_head.register_forward_pre_hook(lambda _, args: args[0] * 2),
        "lm_head has a hook",
    ),
    "a forward": (put("mlp.forward", lambda old: lambda x: old(x) * 2), GRAPH),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_calls(model, name):
    change, path = CHANGES[name]
    before = assert_as_stock_loop(model)
    with torch.no_grad():
        change(model)
    after = assert_as_stock_loop(model, path=path)
    assert not torch.equal(after.logits[1], before.logits[1])


def test_a_hook_sees_each_step_until_it_is_removed(model):
    generate(model)
    for register in (
        layer(model).register_forward_hook,
        nn.modules.module.register_module_forward_hook,
    ):
        calls = []
        with register(lambda module, *_, calls=calls: calls.append(module)):
            generate(model)
        assert calls.count(layer(model)) == 12
        assert_as_stock_loop(model)


def test_a_change_between_tokens(model):
    def run(stock_loop):
        twin = copy.deepcopy(model)

        def steer(ids, scores):
            if ids.shape[1] == 10:
                layer(twin).mlp.register_forward_hook(lambda *args: args[2] * 2)
            return scores

        return generate(twin, logits_processor=[steer], stock_loop=stock_loop)

    assert_identical(run(False), run(True))


def test_training_mode_and_autocast(tiny):
    model = inject_model(tiny("gpt2"), quantize="int8")
    generate(model)
    with torch.autocast("cpu"):
        assert_as_stock_loop(model, path="autocast")
    assert_as_stock_loop(model.train(), path="training mode")


def test_peft_adapters(tiny):
    stock = tiny("llama", initializer_range=0.2)
    model = inject_model(copy.deepcopy(stock))
    base = generate(model)

    def adapt(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    adapted, expected = adapt(model), generate(adapt(stock))
    assert not torch.equal(expected.sequences, base.sequences)
    torch.testing.assert_close(generate(adapted).logits, expected.logits, rtol=1e-4, atol=1e-4)
    with adapted.disable_adapter():
        torch.testing.assert_close(generate(adapted).logits, base.logits)
    merged = generate(adapted.merge_and_unload())
    assert execution_path(model) == GRAPH
    torch.testing.assert_close(merged.logits, expected.logits, rtol=1e-4, atol=1e-4)


def test_a_graph_serves_many_calls(model):
    with counting_captures() as captures:
        for ids, count in ((IDS, 1), (IDS[:, 2:], 1), (IDS[1:], 2), (IDS, 2)):
            generate(model, ids)
            assert captures.call_count == count


def test_torchs_choice_of_kernels_is_built_into_a_graph(model):
    generate(model)
    with counting_captures() as captures:
        torch.set_float32_matmul_precision("high")
        try:
            generate(model)
        finally:
            torch.set_float32_matmul_precision("highest")
        generate(model)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            generate(model)
    assert captures.call_count == 3


def test_threads_share_a_model(model):
    prompts = [torch.randint(3, 99, (1 + i % 2, 3 + i)) for i in range(8)]
    expected = [generate(model, ids, 30, stock_loop=True) for ids in prompts]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda ids: generate(model, ids, 30), prompts * 2))
    for actual, wanted in zip(results, expected * 2, strict=True):
        assert_identical(actual, wanted)
    assert execution_path(model) == GRAPH


def test_a_copy_has_its_own_graphs(model):
    before, file = generate(model), io.BytesIO()
    torch.save(model, file)
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.model.norm.weight.data.mul_(2)
    for twin in twins:
        assert_identical(assert_as_stock_loop(twin), before)


def test_a_call_that_outlives_its_model_has_the_latest_settings(tiny):
    def load():
        model = inject_model(tiny("llama"), quantize="int8")
        model.generation_config = GenerationConfig(max_new_tokens=11, sequence_bias=[[[7], 1e3]])
        return model

    assert load().generate(IDS[1:])[0, 6:].tolist() == [7] * 11


def test_graphs_do_not_keep_a_model_alive(tiny):
    model = inject_model(tiny("llama"), quantize="int8")
    generate(model)
    gc.collect()
    gc.disable()
    try:
        watched = [weakref.ref(model), weakref.ref(model.model.norm.weight.untyped_storage())]
        watched.append(weakref.ref(model.generate.graphs._cache._idle[0]))
        del model
        assert [reference() for reference in watched] == [None] * 3
    finally:
        gc.enable()
