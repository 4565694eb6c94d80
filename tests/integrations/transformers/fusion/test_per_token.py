"""Which layers round with one step for each token, and that every form of a model agrees."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from models import without_fused_blocks
from support import native_only, operators
from torch.testing import assert_close

import opdeck
from opdeck import inject_model
from opdeck.inject import execution_path

WIDE = {"hidden_size": 256, "intermediate_size": 320, "num_hidden_layers": 1}
WIDE["max_position_embeddings"] = 16
IDS = torch.randint(3, 99, (2, 9), generator=torch.Generator().manual_seed(0))
uses_native_kernels = native_only("activation", "linear", "per_token_linear", "replay")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def bert(tiny):
    return inject_model(tiny("bert", **WIDE), quantize="int8")


def chosen(model):
    return {name for name, m in model.named_modules() if getattr(m, "rounds_per_token", False)}


def linears(model):
    return {name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)}


def assert_weight_computes_as(layer):
    x, weight, bias = torch.randn(3, layer.in_features), layer.weight, layer.bias
    assert torch.equal(F.linear(x, weight, bias), layer(x))
    assert torch.equal(weight.linear(x, bias), layer(x))


def test_every_layer_of_an_encoder_but_its_head(tiny):
    model = inject_model(tiny("roberta", **WIDE), quantize="int8")
    assert chosen(model) == linears(model) - {"lm_head.decoder"}
    opdeck.dequantize_model(model)
    assert not chosen(model)


def test_encoders_are_found_by_their_attention_or_their_arguments():
    sizes = {"vocab_size": 99, "num_attention_heads": 4, **WIDE}
    t5 = hf.T5Config(vocab_size=99, d_model=256, d_ff=256, num_layers=1, num_heads=4)
    for model in (hf.MPNetModel(hf.MPNetConfig(**sizes)), hf.T5EncoderModel(copy.deepcopy(t5))):
        assert chosen(inject_model(model, quantize="int8")) == linears(model)
    for model in (
        hf.BertModel(hf.BertConfig(is_decoder=True, **sizes)),
        hf.LlamaModel(hf.LlamaConfig(**sizes)),
        hf.BloomModel(hf.BloomConfig(vocab_size=99, hidden_size=256, n_layer=1)),
        hf.T5ForConditionalGeneration(t5),
    ):
        assert not chosen(inject_model(model, quantize="int8"))


def test_narrow_ragged_and_int4_layers_keep_their_blocks(tiny):
    narrow = inject_model(tiny("bert", **WIDE | {"hidden_size": 128}), quantize="int8")
    assert chosen(narrow) == {"encoder.layer.0.output.dense"}
    ragged = inject_model(tiny("bert", **WIDE | {"intermediate_size": 300}), quantize="int8")
    assert chosen(ragged) == linears(ragged) - {"encoder.layer.0.output.dense"}
    assert not chosen(inject_model(tiny("bert", **WIDE), quantize="int4"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("batch", [2, 60])
def test_plain_fused_and_captured_passes_agree(bert, dtype, batch):
    plain, ids = without_fused_blocks(bert.to(dtype)), torch.randint(3, 99, (batch, 9))
    assert "per_token_linear" in (ran := operators(lambda: plain(ids)))
    assert "quantized_linear" not in ran
    assert operators(lambda: bert(ids)) >= {"per_token_linears", "per_token_feed_forward"}
    for _ in range(4):
        ids = torch.randint_like(ids, 3, 99)
        assert_close(dict(bert(ids)), dict(plain(ids)), rtol=0, atol=0)
    assert execution_path(bert) == "one graph"
    assert torch.equal(bert(ids[:1])[0], plain(ids)[0][:1])


def test_copies_pickles_folders_and_other_ways_to_quantize_agree(tiny, tmp_path):
    stock = tiny("bert", **WIDE)
    stock.save_pretrained(tmp_path / "float")
    model = inject_model(stock, quantize="int8")
    opdeck.save_model(model, tmp_path / "int8")
    restored = inject_model(tiny("bert", **WIDE), quantize="int8")
    restored.load_state_dict(model.state_dict())
    for other in (
        restored,
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        opdeck.load_model(tmp_path / "int8"),
        hf.AutoModel.from_pretrained(tmp_path / "int8"),
        opdeck.load_model(tmp_path / "float", quantize="int8"),
    ):
        assert chosen(other) == linears(model)
        assert torch.equal(other(IDS)[0], model(IDS)[0])
        assert_weight_computes_as(other.pooler.dense)


def test_a_weight_computes_as_its_layer_wherever_it_goes(bert):
    layer, x = bert.pooler.dense, torch.randn(3, 256)
    layer.load_state_dict(copy.deepcopy(layer.state_dict()), assign=True)
    assert_weight_computes_as(layer)
    layer.weight.data = torch.randn(256, 256)
    assert_weight_computes_as(layer.bfloat16().float())
    product = torch.compile(lambda x, w: x @ w.T, fullgraph=True, backend="aot_eager")
    layer.bias = None
    assert torch.equal(product(x, layer.weight), layer(x))
    assert torch.equal(F.linear(x, layer.weight[:32]), layer(x)[:, :32])


def test_an_encoder_that_was_quantized_alone_stays_so_in_its_models_folder(tiny, tmp_path):
    decoder = hf.BertLMHeadModel(tiny("bert", is_decoder=True, add_cross_attention=True).config)
    model = hf.EncoderDecoderModel(encoder=tiny("bert", **WIDE), decoder=decoder).eval()
    inject_model(model.encoder, quantize="int8")
    opdeck.save_model(model, tmp_path)
    opened = opdeck.load_model(tmp_path)
    assert chosen(opened) == chosen(model) != set()
    assert torch.equal(opened.encoder(IDS)[0], model.encoder(IDS)[0])


def test_a_folder_of_an_earlier_release_computes_as_it_did(bert, tmp_path):
    per_token = bert(IDS)[0]
    for module in bert.modules():
        vars(module).pop("rounds_per_token", None)
    expected = bert(IDS)[0]
    assert not torch.equal(expected, per_token)
    opdeck.save_model(bert, tmp_path)
    assert "per_token" not in (tmp_path / "config.json").read_text()
    assert torch.equal(inject_model(opdeck.load_model(tmp_path))(IDS)[0], expected)


def test_gradients_go_straight_through_and_the_layer_compiles(bert):
    layer = bert.encoder.layer[0].intermediate.dense
    x, grad = torch.randn(5, 256, requires_grad=True), torch.randn(5, 320)
    expected, compiled = layer(x), torch.compile(layer, fullgraph=True, backend="aot_eager")
    for call in (layer, compiled):
        with torch.enable_grad():
            y = call(x)
        assert torch.equal(y, expected)
        assert_close(torch.autograd.grad(y, x, grad)[0], grad @ layer.dequantize())
    with torch.enable_grad():
        _, pull_back = torch.func.vjp(layer, x)
    assert_close(pull_back(grad)[0], grad @ layer.dequantize())
    with torch.autocast("cpu"):
        assert torch.equal(layer(x), layer(x.bfloat16()))


def test_an_adapter_trains_and_merges(bert):
    peft = pytest.importorskip("peft")
    layers, before = chosen(bert), bert(IDS)[0]
    model = peft.get_peft_model(bert, peft.LoraConfig(target_modules=["query", "dense"]))
    assert torch.equal(model(IDS)[0], before)
    with torch.enable_grad():
        sum(part.flatten()[0] for part in model(IDS).values()).backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)
    assert chosen(model.merge_and_unload()) == layers
    assert_weight_computes_as(bert.pooler.dense)
