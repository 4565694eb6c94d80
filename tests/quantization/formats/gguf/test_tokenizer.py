"""`load_tokenizer` on GGUF files, against what llama.cpp gave for them."""

import re
from pathlib import Path

import gguf_files
import pytest
from gguf_files import CONTROL, TEXTS, byte_level, sentencepiece, write
from support import ROOT
from transformers import AutoConfig, AutoTokenizer

from opdeck import load_tokenizer
from opdeck.inject.families.registry import GGUF_ARCHITECTURES

VOCABULARIES, RECORDED = gguf_files.vocabularies(), gguf_files.recorded_tokens()
PUBLISHED = ROOT.parent / "shared" / "gguf-vocab"
BOS = "<｜begin▁of▁sentence｜>"


def reopened(tokenizer, folder, model_type="llama"):
    tokenizer.save_pretrained(folder)
    AutoConfig.for_model(model_type).save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("name", VOCABULARIES)
@pytest.mark.filterwarnings("ignore:.*does not name its pre-tokenizer")
def test_the_ids_and_texts_are_llama_cpps(name, tmp_path):
    keys, expected = VOCABULARIES[name], RECORDED[name]
    tokenizer = load_tokenizer(write(tmp_path / "tokens.gguf", keys))
    has_prefix = "tokenizer.ggml.scores" in keys and name != "no space prefix"
    texts = [text.removeprefix(" " * has_prefix) for text in expected["texts"]]
    for each in (tokenizer, reopened(tokenizer, tmp_path)):
        assert each(TEXTS).input_ids == expected["ids"]
        assert each.batch_decode(expected["ids"], skip_special_tokens=True) == texts
        assert len(each) == len(keys["tokenizer.ggml.tokens"])


@pytest.mark.parametrize("architecture", GGUF_ARCHITECTURES, ids=lambda each: each.model_type)
def test_a_saved_folder_of_any_architecture_keeps_the_ids(architecture, tmp_path):
    for name in ("llama-bpe", "Phi-3"):
        keys = VOCABULARIES[name] | {"general.architecture": architecture.name}
        tokenizer = load_tokenizer(write(tmp_path / "tokens.gguf", keys))
        again = reopened(tokenizer, tmp_path, architecture.model_type)
        assert again(TEXTS).input_ids == RECORDED[name]["ids"]
        (tmp_path / "config.json").unlink()


@pytest.mark.parametrize("name", ["qwen2", "llama-bpe", "Phi-3"])
def test_a_saved_qwen2_folder_keeps_the_ids(name, tmp_path):
    """AutoTokenizer gives such a folder Qwen's own rules if it can, whatever the vocabulary."""
    keys = VOCABULARIES[name] | {"general.architecture": "qwen2"}
    tokenizer = load_tokenizer(write(tmp_path / "tokens.gguf", keys))
    first = reopened(tokenizer, tmp_path / "first", "qwen2")
    ours = load_tokenizer(tmp_path / "first")
    second = reopened(ours, tmp_path / "second", "qwen2")
    reopened(first, tmp_path / "by transformers", "qwen2")
    for each in (first, ours, second, load_tokenizer(tmp_path / "by transformers")):
        assert each(TEXTS).input_ids == RECORDED[name]["ids"]
        assert len(each) == len(tokenizer)


@pytest.mark.parametrize("text", [BOS, "<|a b:c|>"])
def test_llama_3_adds_a_begin_token_of_any_text_unasked(text, tmp_path):
    keys = byte_level("llama-bpe")
    keys["tokenizer.ggml.tokens"][0] = text
    tokenizer = load_tokenizer(write(tmp_path / "tokens.gguf", keys))
    for each in (tokenizer, reopened(tokenizer, tmp_path)):
        assert (each.bos_token, each.bos_token_id, each(text).input_ids) == (text, 0, [0, 0])
        assert each.decode([0, 1]) == f"{text}<|endoftext|>"


def test_the_chat_templates_are_kept(tmp_path):
    template = "{{ bos_token }}<|user|>{{ messages[0].content }}{{ eos_token }}"
    keys = sentencepiece({"<|user|>": CONTROL})
    keys |= {
        "tokenizer.chat_template": template,
        "tokenizer.chat_template.brief": "{{ bos_token }}",
    }
    tokenizer = load_tokenizer(write(tmp_path / "tokens.gguf", keys))
    tokens, chat = keys["tokenizer.ggml.tokens"], [{"role": "user", "content": "the"}]
    for each in (tokenizer, reopened(tokenizer, tmp_path)):
        ids = each.apply_chat_template(chat, return_dict=False)
        assert [tokens[id] for id in ids] == ["<s>", "<|user|>", "▁the", "</s>"]
        assert each.apply_chat_template(chat, chat_template="brief", tokenize=False) == "<s>"


def test_a_vocabulary_without_scores_follows_the_order_of_its_tokens(tmp_path):
    keys = sentencepiece()
    keys["tokenizer.ggml.scores"] = [-1000.0] * len(keys["tokenizer.ggml.tokens"])
    with pytest.warns(UserWarning, match="lost its scores"):
        tokenizer = load_tokenizer(write(tmp_path / "tokens.gguf", keys))
    assert tokenizer.tokenize("ine  the") == ["▁in", "e", "▁", "▁the"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (byte_level("next-year"), "tokenizer.ggml.pre is 'next-year'"),
        (byte_level("gpt-2", merges=None), "lacks tokenizer.ggml.merges"),
        (byte_level("gpt-2", merges=["a zz"]), "merges has 'a zz'"),
        (byte_level("gpt-2", **{"metaspace.prepend_scheme": "first"}), "prepend_scheme"),
        (gguf_files.gemma4(add_space_prefix=True), "tokenizer.ggml.add_space_prefix"),
        (sentencepiece(fold_case=True), "tokenizer.ggml.fold_case"),
        (sentencepiece(scores=[0.0]), "tokenizer.ggml.scores"),
        (sentencepiece() | {"tokenizer.ggml.model": "t5"}, "tokenizer.ggml.model is 't5'"),
        (sentencepiece() | {"tokenizer.ggml.token_type": [1]}, "tokenizer.ggml.token_type"),
        (sentencepiece() | {"tokenizer.ggml.tokens": ["a", "a"]}, "0 and 1 are both 'a'"),
        (sentencepiece() | {"tokenizer.chat_template.../up": "x"}, "a template's name"),
        ({"general.architecture": "llama"}, "tokenizer.ggml.model is absent"),
    ],
)
def test_a_tokenizer_that_is_not_honoured_is_refused_by_name(keys, message, tmp_path):
    path = write(tmp_path / "bad.gguf", keys)
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{message}"):
        load_tokenizer(path)


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="there is no ../shared/gguf-vocab")
def test_llama_cpps_own_vocabularies(tmp_path):
    """The folder has some of llama.cpp's `models/ggml-vocab-*` files."""
    paths = sorted(PUBLISHED.glob("*.gguf"))
    assert paths
    for path in paths:
        inputs, outputs = (Path(f"{path}.{end}").read_bytes().decode() for end in ("inp", "out"))
        expected = [[int(id) for id in line.split()] for line in outputs.splitlines()]
        texts = inputs.split("\n__ggml_vocab_test__\n")[:-1]
        tokenizer = load_tokenizer(path)
        for each in (tokenizer, reopened(tokenizer, tmp_path / path.stem)):
            assert each(texts, add_special_tokens=False).input_ids == expected
