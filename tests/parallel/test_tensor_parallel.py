"""Tensor-parallel models against whole ones, on real processes over gloo."""

import copy
import itertools
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from decoding import CACHE, GRAPH
from gguf_files import FOREIGN
from parallel import rank_checks
from parallel.comparing import (
    TIED_LLAMA,
    assert_same_everywhere,
    assert_same_gradients,
    compare,
    split,
    whole,
)
from parallel.tiny_models import MODELS, VOCABULARY, build, padded_batch
from torch import nn
from torch.testing import assert_close

from opdeck import dequantize_model, inject_model, load_model
from opdeck.inject import VerificationError, execution_path
from opdeck.nn import QuantizedLinear
from opdeck.ops.all_reduce import functions
from opdeck.parallel import Policy, register_policy
from opdeck.parallel.parallelize import local_shard_ranges
from opdeck.parallel.runtime import onednn

checks = rank_checks.RankChecks(__name__)
T5_ROWS = ("SelfAttention.o", "EncDecAttention.o", "DenseReluDense.wo")


def run_checks(labels):
    return rank_checks.run(checks, labels)


@checks.on(2, 4, each=list(MODELS))
def logits_gradients_and_text(name):
    stock = build(name)
    ours = split(stock)
    inputs = compare(stock, ours)
    head = ours.get_output_embeddings()
    assert len(head.weight) == VOCABULARY > len(head.weight.to_local()) == head.out_features
    assert (head.weight is ours.get_input_embeddings().weight) == (
        stock.get_output_embeddings().weight is stock.get_input_embeddings().weight
    )
    if stock.can_generate():
        prompts = {key: inputs[key][:2] for key in ("input_ids", "attention_mask")}
        texts = [model.generate(**prompts, max_new_tokens=4) for model in (stock, ours)]
        assert torch.equal(*texts)


@checks.on(2, 4)
def key_heads_are_split_or_shared():
    attention = split(build(TIED_LLAMA)).model.layers[0].self_attn
    heads = {2: [(6, 2), (3, 1)], 4: [(2, 1), (1, 1), (3, 1), (3, 1)]}[dist.get_world_size()]
    found = tuple(len(layer(torch.ones(72))) // 8 for layer in (attention.q_proj, attention.k_proj))
    assert found == heads[dist.get_rank()]


@checks.on(4)
def two_replicas_of_two_ranks_each():
    torch.manual_seed(dist.get_rank() // 2)
    stock = build("gpt2")
    inputs = padded_batch(stock)
    assert_close(split(stock, tp_size=2)(**inputs).logits, stock(**inputs).logits)
    with pytest.raises(ValueError, match="tp_size=3 needs 3 ranks or a multiple"):
        split(stock, tp_size=3)


@checks.on(2, each=["t5 v1.1", "llama, one key head, biases"])
def over_the_process_group_alone(name):
    with mock.patch.object(functions, "channel_of", lambda group: None):
        stock = build(name)
        compare(stock, split(stock))


@checks.on(2, each={"every row": T5_ROWS, "one row": "DenseReluDense.wo"})
def gated_t5_by_injection_policy(rows):
    stock = build("t5 v1.1")
    ours = split(stock, injection_policy={type(stock.encoder.block[0]): rows})
    compare(stock, ours)
    bias = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    assert (bias in local_shard_ranges(ours)) == (rows == T5_ROWS)


@checks.on(2, each=["gpt2", "t5", TIED_LLAMA])
def sampling_stays_in_step(name):
    stock = build(name)
    ours, texts = split(stock), []
    for model, seed in [(stock, 0), (ours, dist.get_rank())]:
        torch.manual_seed(seed)
        texts.append(model.generate(torch.tensor([[5, 6, 7]]), do_sample=True, max_new_tokens=12))
    assert torch.equal(*texts)


@checks.on(2)
def beam_search_and_a_static_cache():
    stock = build(TIED_LLAMA)
    ours, prompt = split(stock), torch.tensor([[5, 6, 7]])
    static = {"cache_implementation": "static"}
    for options in ({"num_beams": 3}, static, {**static, "prefill_chunk_size": 2}):
        assert torch.equal(
            *(m.generate(prompt, max_new_tokens=5, **options) for m in (stock, ours))
        )


@checks.on(2)
def a_narrow_cache_holds_each_ranks_heads():
    stock, prompt = build(TIED_LLAMA), torch.tensor([[5, 6, 7]])
    ours, stock = split(stock), inject_model(stock)
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "return_dict_in_generate": True}
    actual, expected = (m.generate(prompt, kv_cache_dtype="int8", **options) for m in (ours, stock))
    assert execution_path(ours) == GRAPH and torch.equal(actual.sequences, expected.sequences)
    own, every = (result[CACHE].layers[0].keys for result in (actual, expected))
    assert own.dtype is torch.uint8 and own.shape[1] < every.shape[1]


@checks.on(2)
def dropout_keeps_the_copies_of_whole_parameters_equal():
    ours = split(build("t5", dropout_rate=0.3)).train()
    ids = torch.randint(VOCABULARY, (2, 6))
    torch.manual_seed(dist.get_rank())
    ours.gradient_checkpointing_enable()
    loss = ours(ids, labels=ids).loss
    loss.backward()
    assert_same_everywhere(loss)
    copies = [p for p in ours.parameters() if p.placements[0].is_replicate()]
    assert_same_everywhere(torch.cat([p.grad.to_local().flatten() for p in copies]))


@checks.on(2)
def gradients_accumulate_after_unfreezing_a_copy():
    stock = build("qwen3", num_key_value_heads=1)
    ours = copy.deepcopy(split(stock.requires_grad_(False)))
    stock.requires_grad_(), ours.requires_grad_()
    compare(stock, ours)
    compare(stock, ours)


@checks.on(2)
def compiled():
    stock = build("gpt2", num_hidden_layers=1)
    ours, ids = split(stock), torch.randint(VOCABULARY, (1, 5))
    with torch.no_grad():
        logits = torch.compile(ours, backend="aot_eager", fullgraph=True)(ids).logits
        assert_close(logits, stock(ids).logits)


@checks.on(2)
def compiled_with_gradients():
    stock = build("qwen3", num_hidden_layers=1)
    ours, ids = split(stock), torch.randint(VOCABULARY, (1, 5))
    for model in (stock, torch.compile(ours, backend="aot_eager")):
        model(ids, labels=ids).loss.backward()
    assert_same_gradients(ours, stock)


@checks.on(2, each=["gpt2", TIED_LLAMA, "mixtral"])
def quantized_after_the_split_and_back(name):
    stock = build(name)
    inputs = padded_batch(stock)
    for ours in (split(stock, quantize="int8"), inject_model(split(stock), quantize="int8")):
        expected, actual = stock(**inputs).logits, ours(**inputs).logits
        assert 0 < (actual - expected).norm() / expected.norm() < 0.1
        floats = copy.deepcopy(stock)
        floats.load_state_dict(
            {k: whole(t) for k, t in dequantize_model(ours).state_dict().items()}
        )
        compare(floats, ours)


@checks.on(2)
def int4_has_the_same_values_sharded_and_whole():
    """Each shard ends in the middle of 256 columns, and one has all the large hidden units."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
    stock = build(TIED_LLAMA, **sizes, head_dim=64, num_key_value_heads=2)
    stock.model.layers[0].mlp.up_proj.weight.data[:400] *= 30
    models = (split(stock, quantize="int4"), inject_model(split(stock), quantize="int4"))
    expected = dequantize_model(inject_model(stock, quantize="int4")).state_dict()
    for ours in map(dequantize_model, models):
        assert_close({k: whole(t) for k, t in ours.state_dict().items()}, expected, rtol=0, atol=0)


@checks.on(2)
def injecting_again_keeps_the_parameters():
    ours = split(build("t5"))
    before = list(ours.parameters())
    assert list(map(id, inject_model(ours).parameters())) == list(map(id, before))


@checks.on(2)
def assigning_data_and_casting():
    stock = build(TIED_LLAMA)
    ours = split(copy.deepcopy(stock).bfloat16())
    for own, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        own.data = own.data.float()
        assert own.to_local().dtype == torch.float32
        own.data = theirs.detach().clone()
    ours.model.rotary_emb = copy.deepcopy(stock.model.rotary_emb)
    compare(stock, ours.double().float())
    with pytest.raises(ValueError, match="cannot take data of shape"):
        ours.lm_head.weight.data = torch.zeros(3)


@checks.on(2, each=["gpt2", "roberta", "t5 v1.1", TIED_LLAMA])
def with_quantization_and_verification(name):
    stock = build(name)
    inputs = padded_batch(stock)
    ours = split(stock, quantize="int8", verify=inputs)
    head = ours.get_output_embeddings()
    assert isinstance(head, QuantizedLinear) and head.out_features == 51 - dist.get_rank()
    with torch.no_grad():
        expected, actual = stock(**inputs).logits, ours(**inputs).logits
    assert 0 < (actual - expected).norm() / expected.norm() < 0.05
    assert_same_everywhere(actual)


@checks.on(2)
def large_shards_on_onednn():
    stock = build("bert", hidden_size=96, intermediate_size=6000, num_hidden_layers=1)
    ours, inputs = split(stock), padded_batch(stock)
    is_faster = mock.patch.object(onednn, "_is_faster_here", lambda: True)
    with is_faster, torch.no_grad(), torch.profiler.profile() as profile:
        assert_close(ours(**inputs).logits, stock(**inputs).logits, rtol=1e-4, atol=1e-4)
    assert sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == 2
    compare(stock, ours)


@checks.on(2)
def in_bfloat16():
    stock = build("gpt2")
    inputs = padded_batch(stock)
    expected, half = stock(**inputs).logits, copy.deepcopy(stock).bfloat16()
    errors = [(model(**inputs).logits - expected).norm() for model in (split(half), half)]
    assert errors[0] < 2 * errors[1]


@checks.on(2, each=["gpt2", "roberta", "t5"])
def a_model_on_the_meta_device(name):
    stock = build(name)
    with torch.device("meta"):
        empty = type(stock)(stock.config)
    inject_model(empty, tp_size=2)
    expected = split(stock).state_dict()
    for key, tensor in empty.state_dict().items():
        assert tensor.is_meta and tensor.placements == expected[key].placements
        assert tensor.to_local().shape == expected[key].to_local().shape
    empty.load_state_dict(stock.state_dict(), assign=True)
    assert_close({k: whole(t) for k, t in empty.state_dict().items()}, stock.state_dict())


@checks.on(2, each=["gpt2", "roberta", "t5", TIED_LLAMA])
def loading_only_the_shards(name):
    stock = build(name)
    inputs = padded_batch(stock)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        with mock.patch.object(dist, "is_initialized", bool):  # or only the first rank writes
            stock.save_pretrained(folder)
        for quantize in (None, "int8"):
            loaded = load_model(folder, tp_size=2, quantize=quantize)
            assert_close(loaded(**inputs).logits, split(stock, quantize=quantize)(**inputs).logits)


@checks.on(2, each=["llama-Q4_K_M", "llama-F16", "mixtral-Q8_0"])
def a_gguf_file_is_sharded_exactly(name):
    alone, ours = (load_model(FOREIGN / f"{name}.gguf", tp_size=size) for size in (1, 2))
    assert local_shard_ranges(ours)
    ids = torch.tensor([[5, 6, 7]])
    for each in (alone, ours):  # a narrower shard would round its inputs in other blocks
        dequantize_model(each)
    assert_close(ours(ids).logits, alone(ids).logits, atol=1e-4, rtol=1e-4)


@checks.on(2)
def what_cannot_be_right_is_refused():
    ours, ids = split(build("gpt2")), torch.tensor([[5, 6]])
    for bad in (VOCABULARY, -1):
        with pytest.raises(IndexError):
            ours(torch.tensor([[5, bad]]))
    with pytest.raises(RuntimeError, match="only some heads"):
        ours(ids, output_attentions=True)
    with pytest.raises(RuntimeError, match="needs the whole model"):
        ours.resize_token_embeddings(200)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(ours(ids).logits.sum(), list(ours.parameters()), create_graph=True)
    with pytest.raises(ValueError, match="already tensor-parallel"):
        inject_model(ours, tp_size=2)
    torch.manual_seed(dist.get_rank())
    with pytest.raises(ValueError, match="ranks hold different models"):
        split(build("gpt2"))


class Attention(nn.Module):
    """Four heads of three values on two key heads, in one fused projection."""

    def __init__(self):
        super().__init__()
        self.width, self.key_width, self.group = 12, 6, 2
        self.qkv, self.out = nn.Linear(10, 24), nn.Linear(12, 10)

    def forward(self, x):
        parts = self.qkv(x).split([self.width, self.key_width, self.key_width], dim=-1)
        q, k, v = (part.unflatten(-1, (-1, 3)).transpose(1, 2) for part in parts)
        k, v = (part.repeat_interleave(self.group, dim=1) for part in (k, v))
        heads = nn.functional.scaled_dot_product_attention(q, k, v)
        return self.out(heads.transpose(1, 2).flatten(-2))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.down = nn.Linear(10, 14), nn.Linear(7, 10)

    def forward(self, x):
        return x + self.down(nn.functional.glu(self.both(x)))


def attention_policy(fused):
    sizes = {"sizes": ("width", "key_width"), "group_size": "group"}
    return Policy(columns="qkv", fused={"qkv": fused}, row="out", head_size=3, **sizes)


@checks.on(2, 4, each=["registered", "given"])
def a_users_own_policy(how):
    stock, policy = nn.Sequential(Attention(), Gated()), attention_policy((2, 1, 1))
    if how == "registered":
        register_policy(Attention, policy)
    ours = split(
        stock, injection_policy={Attention: policy if how == "given" else "out", Gated: "down"}
    )
    x = torch.randn(2, 5, 10)
    expected, actual = stock(x), ours(x)
    assert_close(actual, expected)
    expected.sin().sum().backward(), actual.sin().sum().backward()
    assert_same_gradients(ours, stock)
    assert len(local_shard_ranges(ours)) == 6


@checks.on(2)
def verification_undoes_a_wrong_policy():
    model, x = Attention(), torch.randn(2, 5, 10)
    expected, parameters = model(x), list(model.parameters())
    with pytest.raises(VerificationError):
        wrong = {Attention: attention_policy((1, 1, 2))}
        inject_model(model, injection_policy=wrong, tp_size=2, verify=x)
    assert all(a is b for a, b in itertools.zip_longest(parameters, model.parameters()))
    assert torch.equal(model(x), expected) and not local_shard_ranges(model)


@checks.on(2)
def tied_layers_must_split_alike():
    model = nn.Sequential(Gated(), Gated())
    model[1].both.weight = model[0].both.weight
    x = torch.randn(2, 10)
    ours = split(model, injection_policy={Gated: "down"})
    assert ours[1].both.weight is ours[0].both.weight
    assert_close(ours(x), model(x))
    with pytest.raises(ValueError, match=r"tied to 1\.both"):
        split(model, injection_policy={nn.Sequential: "0.down"})


test_on_ranks = checks.as_test()
