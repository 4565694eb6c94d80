"""Fused encoder layers and whole-pass graphs, against the layers' own code."""

import copy

import pytest
import torch
import transformers as hf
from models import without_fused_blocks
from support import native_only, operators
from torch.testing import assert_close

from opdeck import inject_model
from opdeck.inject import execution_path
from opdeck.inject.families.registry import FAMILIES

ENCODERS = [name for name, family in FAMILIES.items() if family.is_encoder]
FUSED = {"quantized_linears", "bias_activation", "add_norm"}
uses_native_kernels = native_only("activation", "attention", "linear", "norm", "replay")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def pair(model):
    fused = inject_model(model, quantize="int8")
    return fused, without_fused_blocks(fused)


def sample(family="bert", lengths=(9, 7)):
    if family == "vit":
        return {"pixel_values": torch.randn(2, 3, 16, 16)}
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(3, 99, mask.shape) * mask, "attention_mask": mask.long()}


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", ENCODERS)
def test_each_family_is_fused_and_then_captured(tiny, family):
    fused, plain = pair(tiny(family).base_model)
    assert operators(lambda: fused(**sample(family))) >= FUSED
    samples = [sample(family, (9, 9 - i)) for i in range(5)]
    results = [fused(**inputs) for inputs in samples]
    assert execution_path(fused) == "one graph"
    for result, inputs in zip(results, samples, strict=True):
        expected = plain(**inputs)
        assert type(result) is type(expected)
        assert_same(dict(result), dict(expected))


def test_padded_positions_have_their_own_outputs(tiny):
    fused, plain = pair(tiny("bert"))
    inputs = sample(lengths=(40, 1, 17, 39))
    for _ in range(4):  # the last is a graph
        assert_same(fused(**inputs).last_hidden_state, plain(**inputs).last_hidden_state)
    assert execution_path(fused) == "one graph"


def test_a_sentence_has_the_same_bits_alone_and_padded(tiny):
    model, inputs = inject_model(tiny("bert"), quantize="int8"), sample(lengths=(40, 5))
    alone = model(inputs["input_ids"][1:, :5]).last_hidden_state
    assert torch.equal(model(**inputs).last_hidden_state[1:, :5], alone)


def test_a_masked_token_that_is_no_pad_is_computed(tiny):
    fused, plain = pair(tiny("bert"))
    inputs = sample(lengths=(40, 5)) | {"input_ids": torch.randint(3, 99, (2, 40))}
    assert_same(fused(**inputs).last_hidden_state, plain(**inputs).last_hidden_state)


@pytest.mark.parametrize(
    "options",
    [
        {"output_hidden_states": True},
        {"return_dict": False},
        {"token_type_ids": torch.ones(2, 9, dtype=torch.long)},
        {"position_ids": torch.arange(4, 13)[None]},
        {"attention_mask": torch.ones(2, 1, 9, 9, dtype=torch.bool).tril()},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_arguments(tiny, options):
    fused, plain = pair(tiny("bert"))
    for inputs in (sample() | options for _ in range(4)):
        assert_same(fused(**inputs)[:], plain(**inputs)[:])


def test_a_hook_and_an_edit_after_the_capture(tiny):
    models, inputs = pair(tiny("bert")), sample()
    for change in (
        lambda layer: layer.output.LayerNorm.bias.add_(1),
        lambda layer: setattr(layer.output.LayerNorm, "eps", 0.5),
        lambda layer: layer.intermediate.register_forward_hook(lambda *args: args[2] * 30),
    ):
        before = [models[0](**inputs)[0] for _ in range(4)][-1]
        assert execution_path(models[0]) == "one graph"
        for model in models:
            change(model.encoder.layer[1])
        assert_same(*(after := [model(**inputs)[0] for model in models]))
        assert (after[0] - before).abs().max() > 0.03


@pytest.mark.parametrize("name", ["BertIntermediate", "BertEncoder", "BertModel", "BertPooler"])
def test_a_class_that_is_patched_after_the_capture(tiny, monkeypatch, name):
    (fused, plain), inputs, calls = pair(tiny("bert")), sample(), []
    for _ in range(4):
        fused(**inputs)
    kind = getattr(hf.models.bert.modeling_bert, name)
    stock = kind.forward

    def spy(module, *args, **kwargs):
        calls.append([value.shape for value in (*args, *kwargs.values()) if torch.is_tensor(value)])
        return stock(module, *args, **kwargs)

    monkeypatch.setattr(kind, "forward", spy)
    seen = []
    for model in (fused, plain):
        calls.clear()
        for _ in range(5):
            model(inputs["input_ids"], inputs["attention_mask"])
        seen.append(list(calls))
    assert seen[0] == seen[1] != []
    monkeypatch.undo()
    for _ in range(4):
        fused(**inputs)
    assert execution_path(fused) == "one graph"


def test_a_method_that_is_replaced_on_one_layer(tiny):
    models, inputs = pair(tiny("bert")), sample()
    before = models[0](**inputs)[0]
    for model in models:
        model.encoder.layer[1].feed_forward_chunk = lambda x: x.tanh()
    assert_same(*(after := [model(**inputs)[0] for model in models]))
    assert (after[0] - before).abs().max() > 0.03


def test_a_copy_after_accelerates_autocast_runs_its_own_weights(tiny):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)  # an earlier Trainer leaves its own
    try:
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        model = accelerator.prepare(inject_model(tiny("bert"), quantize="int8"))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    twin, inputs = copy.deepcopy(model), sample()
    expected = model(**inputs)[0]
    model.embeddings.LayerNorm.weight.mul_(3)
    assert torch.equal(twin(**inputs)[0], expected)
    assert not torch.equal(model(**inputs)[0], expected)


def test_a_bad_token_raises_from_a_graph(tiny):
    model, inputs = inject_model(tiny("bert"), quantize="int8"), sample()
    expected = [model(**inputs)[0] for _ in range(4)][-1]
    with pytest.raises((IndexError, RuntimeError), match="out of range") as caught:
        model(**inputs | {"input_ids": inputs["input_ids"] + 99})
    assert isinstance(caught.value, IndexError)
    assert torch.equal(model(**inputs)[0], expected)


def test_gradients_and_compile_take_the_layers_own_code(tiny):
    (fused, plain), inputs = pair(tiny("bert", num_hidden_layers=1)), sample(lengths=(40, 5))
    with torch.enable_grad():
        for model in (fused, plain):
            model(**inputs)[0][:, 0, 0].sum().backward()
    assert_close(*(model.embeddings.LayerNorm.weight.grad for model in (fused, plain)))
    compiled = torch.compile(fused, fullgraph=True, backend="eager")
    # It runs torch's GELU. A last bit can move a code, which is 1/127 of its block's largest.
    assert_close(compiled(**inputs)[0], plain(**inputs)[0], rtol=0, atol=3e-3)


def test_bert_as_a_decoder(tiny):
    fused, plain = pair(tiny("bert", is_decoder=True))
    inputs = sample(lengths=(9, 9))
    assert_same(fused(**inputs)[0], plain(**inputs)[0])
