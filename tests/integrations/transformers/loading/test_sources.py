"""Which model and tokenizer a folder stands for, and which of its tensors may go unused."""

import os
import shutil

import pytest
import torch
import transformers
from gguf_files import FOREIGN
from safetensors.torch import load_file, save_file
from support import ROOT

from opdeck import load_model, load_tokenizer

VERSION_1 = ROOT / "tests/stored/model-v1"
IDS = torch.tensor([[5, 6, 7]])


@pytest.mark.parametrize("other", ["one file", "shards", "pickle", "gguf"])
@pytest.mark.parametrize("written", [1, 2**31 - 1])
def test_a_version_1_file_beside_another_model_is_refused(tiny, tmp_path, other, written):
    model = tiny("llama")
    if other == "gguf":
        shutil.copy(FOREIGN / "llama-Q4_0.gguf", tmp_path)
    elif other == "pickle":
        model.config.save_pretrained(tmp_path)
        torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    else:
        model.save_pretrained(tmp_path, max_shard_size="50KB" if other == "shards" else "1GB")
    os.utime(path := shutil.copy(VERSION_1 / "opdeck.safetensors", tmp_path), (written, written))
    with pytest.raises(ValueError, match=r"two models, in opdeck\.safetensors and in \w"):
        load_model(tmp_path)
    assert torch.equal(load_model(path)(IDS).logits, load_model(VERSION_1)(IDS).logits)


def test_the_tokenizer_beside_a_version_1_file(tmp_path):
    path = shutil.copy(VERSION_1 / "opdeck.safetensors", tmp_path)
    (expected := load_tokenizer(FOREIGN / "llama-Q4_0.gguf")).save_pretrained(tmp_path)
    for source in (tmp_path, path):
        assert load_tokenizer(source).encode("the text") == expected.encode("the text")


def test_a_folders_tokenizer_is_transformers_own_and_never_an_empty_one(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="holds no tokenizer"):
        load_tokenizer(tmp_path)
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nriver\n")
    assert load_tokenizer(tmp_path).encode("River") == [2, 5, 3]


def saved_with(model, folder, name):
    model.save_pretrained(folder)
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {name: torch.ones(3)}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.gate.weight",
        "model.layers.0.mlp.bias",
        "lm_head.bias",
    ],
)
def test_an_unused_tensor_inside_the_model_is_refused(tiny, tmp_path, name):
    with pytest.raises(ValueError, match=f"no place for its tensor {name}"):
        load_model(saved_with(tiny("llama"), tmp_path, name))


@pytest.mark.parametrize(
    "name",
    [
        "score.weight",
        "model.pooler.dense.weight",
        "model.layers.0.self_attn.bias",
        "model.layers.0.self_attn.k_scale",
        "model.layers.0.self_attn.rotary_emb.cos_cached",
        "model.layers.0.self_attn.relative_position_index",
        "model.layers.0.mlp.up_proj._extra_state",
    ],
)
def test_another_head_or_an_old_buffer_is_left_out(tiny, tmp_path, name):
    with pytest.warns(UserWarning, match=f"does not use, such as {name}"):
        loaded = load_model(saved_with(model := tiny("llama"), tmp_path, name))
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits)


def test_berts_second_pretraining_head_is_left_out(tiny, tmp_path):
    transformers.BertForPreTraining(tiny("bert").config).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="4 tensors that the model does not use"):
        load_model(tmp_path, model_class=transformers.BertForMaskedLM)


def test_deberta_v3s_copy_of_its_embeddings_is_left_out(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.DebertaV2Config(vocab_size=16, num_hidden_layers=1, **sizes)
    model = transformers.DebertaV2Model(config).eval()
    with pytest.warns(UserWarning, match="does not use"):
        loaded = load_model(saved_with(model, tmp_path, "embeddings.word_embeddings._weight"))
    torch.testing.assert_close(loaded(IDS)[0], model(IDS)[0])


def test_only_the_stated_layers_of_multi_token_prediction_are_left_out(tiny, tmp_path):
    model = tiny("llama")
    model.config.num_nextn_predict_layers = 1
    first = model.config.num_hidden_layers
    with pytest.warns(UserWarning, match="does not use"):
        load_model(saved_with(model, tmp_path, f"model.layers.{first}.eh_proj.weight"))
    for layer in (first - 1, first + 1):
        with pytest.raises(ValueError, match="no place for its tensor"):
            load_model(saved_with(model, tmp_path, f"model.layers.{layer}.eh_proj.weight"))


def test_a_missing_or_empty_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder or file"):
        load_model(tmp_path / "missing")
    with pytest.raises(FileNotFoundError, match="holds no model"):
        load_model(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match="only an adapter"):
        load_model(tmp_path)


def test_a_folders_gguf_file_is_found_in_any_case(tmp_path):
    shutil.copy(FOREIGN / "llama-Q4_0.gguf", tmp_path / "MODEL.GGUF")
    assert load_model(tmp_path).config.model_type == "llama"
