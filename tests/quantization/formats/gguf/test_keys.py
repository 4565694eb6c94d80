"""A key or tensor that would change the result gives llama.cpp's, or is refused by name."""

import re
import struct
import time
import warnings

import gguf_files
import numpy as np
import pytest
import torch
from gguf_files import FOREIGN, MODELS, PHI3_MARKS, rewrite
from models import error
from safetensors.torch import load_file

from opdeck import load_model

LOGITS = load_file(FOREIGN / "llama-cpp-logits.safetensors")
IDS = torch.tensor([gguf_files.IDS])
LLAMA, SCALING = "llama-Q4_0", ".rope.scaling."
NOT_APPLIED = {"YaRN's own keys": 6, "a window in Llama": 1, "a window in Mixtral": 1}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_logits_are_llama_cpps(name, tmp_path):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model = load_model(rewrite(tmp_path / "model.gguf", *MODELS[name]))
    assert sum("does not apply" in str(w.message) for w in said) == NOT_APPLIED.get(name, 0)
    cache = model(IDS[:, :-1]).past_key_values
    logits = model(IDS[:, -1:], past_key_values=cache).logits[0, 0, :64]
    assert error(logits, LOGITS[name]) < 2e-3  # llama.cpp takes GELU from a table in fp16


@pytest.mark.parametrize("name", ["any rope_freqs", "some biases", "Gemma 3, YaRN"])
@torch.no_grad()
def test_a_saved_folder_keeps_the_settings(name, tmp_path):
    model = load_model(rewrite(tmp_path / "model.gguf", *MODELS[name]), quantize="int8")
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(load_model(tmp_path / "saved")(IDS).logits, model(IDS).logits)


def test_gemmas_windows_may_be_listed_by_layer(tmp_path):
    keys = {".attention.sliding_window_pattern": [True, False] * 3}
    model = load_model(rewrite(tmp_path / "model.gguf", "gemma3_text-Q8_0", keys))
    assert error(model(IDS).logits[0, -1, :64], LOGITS["Gemma 3's pattern"]) < 2e-3


@pytest.mark.filterwarnings("error:.*does not apply")
def test_keys_that_change_nothing_pass(tmp_path):
    keys = {
        ".rope.scale_linear": 4.0,
        ".attention.causal": True,
        ".attention.sliding_window": 1 << 20,
        ".attention.layer_norm_epsilon": 0.5,
        ".expert_count": 0,
        ".expert_used_count": 0,
        ".pooling_type": 3,
        ".mm.tokens_per_image": 256,
        ".vision.attention.head_count": 16,
        SCALING + "finetuned": True,
        SCALING + "yarn_beta_fast": 32.0,
        "general.tags": ["a", "b"],
        "quantize.imatrix.file": "imatrix.dat",
        "publisher.version": "2",
    }
    model = load_model(rewrite(tmp_path / "model.gguf", LLAMA, keys))
    assert error(model(IDS).logits[0, -1, :64], LOGITS["scale_linear"]) < 2e-3


def refused(path, message):
    start = time.process_time()
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{message}"):
        load_model(path)
    return time.process_time() - start


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        (LLAMA, ".a_key_of_next_year", 1),
        (LLAMA, ".attention.scale", 0.5),
        (LLAMA, ".attention.causal", False),
        (LLAMA, ".attention.rope_pattern", [False]),
        (LLAMA, ".attention.value_length", 16),
        (LLAMA, ".attention.layer_norm_rms_epsilon", float("nan")),
        (LLAMA, ".final_logit_softcapping", 30.0),
        (LLAMA, ".nextn_predict_layers", 1),
        (LLAMA, ".rope.dimension_count", 16),
        (LLAMA, ".rope.freq_base", 0.0),
        (LLAMA, ".rope.freq_base", "10000"),
        (LLAMA, SCALING + "type", "dynamic"),
        (LLAMA, SCALING + "alpha", 2.0),
        (LLAMA, SCALING + "factor", -2.0),
        (LLAMA, "prism.hadamard.version", 1),
        (LLAMA, "general.type", "adapter"),
        ("llama-Q8_0", SCALING + "type", "yarn"),
        ("phi3-Q8_0", SCALING + "type", "yarn"),
        ("mixtral-Q8_0", ".expert_group_count", 2),
        ("mixtral-Q8_0", ".expert_used_count", 4),
        ("qwen3_moe-Q8_0", ".expert_gating_func", 2),
        ("qwen3-Q8_0", ".expert_count", 4),
        ("gemma2-Q8_0", ".attention.head_count_kv", [1, 2]),
        ("gemma2-Q8_0", ".rope.freq_base_swa", 100.0),
        ("gemma3_text-Q8_0", ".attn_logit_softcapping", 50.0),
        ("gemma3_text-Q8_0", ".attention.sliding_window_pattern", [True]),
    ],
)
def test_a_key_that_is_not_honoured_is_refused_by_name(tmp_path, name, key, value):
    refused(rewrite(tmp_path / "bad.gguf", name, {key: value}), re.escape(key))


@pytest.mark.parametrize(
    ("name", "tensor", "values"),
    [
        (LLAMA, "blk.0.attn_q.scale", [2.0]),
        (LLAMA, "blk.0.attn_q_norm.weight", np.ones(32)),
        (LLAMA, "blk.0.attn_k.weight", np.ones((64, 64))),
        (LLAMA, "blk.0.ffn_gate.weight", None),
        (LLAMA, "rope_freqs.weight", np.ones(3)),
        (LLAMA, "rope_freqs.weight", np.zeros(16)),
        (LLAMA, "rope_factors_long.weight", np.ones(16)),
        ("qwen2-Q8_0", "output.bias", np.ones(288)),
        ("qwen3-Q8_0", "rope_freqs.weight", np.ones(16)),
        ("phi3-Q8_0", "blk.0.attn_qkv.bias", np.ones(64)),
        ("mixtral-Q8_0", "blk.0.ffn_gate_exps.weight", None),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(tmp_path, name, tensor, values):
    refused(rewrite(tmp_path / "bad.gguf", name, {}, {tensor: values}), re.escape(tensor))


@pytest.mark.parametrize(
    "key",
    [
        *("block_count", "embedding_length", "feed_forward_length", "vocab_size", "expert_count"),
        *("attention.head_count", "attention.head_count_kv", "attention.key_length"),
        *("expert_used_count", "rope.dimension_count"),
    ],
)
@pytest.mark.parametrize("size", [500, 2**31 - 1, 2**32 - 1])
def test_an_absurd_setting_is_refused_at_once(tmp_path, key, size):
    path = rewrite(tmp_path / "bad.gguf", "mixtral-Q8_0", {f".{key}": size})
    assert refused(path, key.rpartition(".")[2]) < 1


@pytest.mark.parametrize(
    ("after", "skip", "message"),
    [
        (b"GGUF", 4, "number of tensors"),
        (b"GGUF", 12, "number of keys"),
        (b"GGUF", 20, "length of a key"),
        (b"general.architecture", 4, "general.architecture"),
        (b"tokenizer.ggml.tokens", 8, "tokenizer.ggml.tokens"),
        (b"tokenizer.ggml.tokens", 16, "tokenizer.ggml.tokens"),
        (b"tokenizer.ggml.token_type", 8, "tokenizer.ggml.token_type"),
        (b"token_embd.weight", 0, "token_embd.weight has .* dimensions"),
        (b"token_embd.weight", 4, "token_embd.weight"),
        (b"token_embd.weight", 12, "token_embd.weight"),
        (b"token_embd.weight", 24, "token_embd.weight is at"),
    ],
)
@pytest.mark.parametrize("size", [2**30, 2**64 - 1])
def test_an_absurd_size_in_the_header_is_refused_at_once(tmp_path, after, skip, message, size):
    data = bytearray((FOREIGN / f"{LLAMA}.gguf").read_bytes())
    struct.pack_into("<Q", data, data.index(after) + len(after) + skip, size)
    with (path := tmp_path / "bad.gguf").open("wb") as file:
        file.write(data)
        file.truncate(2**31)  # a hole, so that the smaller size lies within the file
    assert refused(path, message) < 1


def test_a_long_context_allocates_nothing(tmp_path):
    outputs = []
    for length in (64, 2**31 - 1):
        path = rewrite(tmp_path / f"{length}.gguf", LLAMA, {".context_length": length})
        outputs.append(load_model(path).generate(IDS, max_new_tokens=3, do_sample=False))
    assert torch.equal(*outputs)


def with_tokens(path, keys, likeliest):
    """A Phi-3 that always gives one token."""
    keys = dict.fromkeys(k for k in gguf_files.contents("phi3-Q8_0")[0] if "tokenizer" in k) | keys
    rows = len(keys["tokenizer.ggml.tokens"])
    head = np.zeros((rows, 32))
    head[likeliest] = 1
    tensors = {
        "token_embd.weight": np.full((rows, 32), 1e3),
        "output_norm.weight": np.ones(32),
        "output.weight": head,
    }
    return rewrite(path, "phi3-Q8_0", keys | {"general.architecture": "phi3"}, tensors)


def test_phi3_with_no_eot_key_stops_at_its_end_token(tmp_path):
    keys = gguf_files.sentencepiece(PHI3_MARKS)
    end = keys["tokenizer.ggml.tokens"].index("<|end|>")
    model = load_model(with_tokens(tmp_path / "model.gguf", keys, end), quantize="int8")
    model.save_pretrained(tmp_path / "saved")
    for each in (model, load_model(tmp_path / "saved")):
        assert each.generate(IDS, max_new_tokens=5)[0, IDS.shape[1] :].tolist() == [end]


@pytest.mark.parametrize("name", ["stops by text", "stops by key", "harmony", "Phi-3", "no BOS"])
def test_the_stop_tokens_are_llama_cpps(tmp_path, name):
    model = load_model(with_tokens(tmp_path / "model.gguf", gguf_files.vocabularies()[name], 0))
    stops = torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    assert sorted(stops) == gguf_files.recorded_tokens()[name]["stops"]


def test_a_suppressed_token_is_never_generated(tmp_path):
    keys = gguf_files.sentencepiece(suppress_tokens=[7, 9999])
    model = load_model(with_tokens(tmp_path / "model.gguf", keys, 7))
    assert model(IDS).logits[0, -1].argmax() == 7
    assert 7 not in model.generate(IDS, max_new_tokens=2)[0, IDS.shape[1] :]


def test_more_tokens_than_embeddings(tmp_path):
    keys = gguf_files.sentencepiece()
    refused(rewrite(tmp_path / "bad.gguf", LLAMA, keys), "tokens, and embeds only 288")
