"""Small tokenizers of every kind, with the same control tokens."""

import functools
import json
import string
from pathlib import Path

import pytest
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing
from tokenizers.trainers import BpeTrainer
from transformers import PreTrainedTokenizerFast

import opdeck

SPECIAL = ["<unk>", "<s>", "</s>", "<|start|>", "<|end|>", "[CALLS]", "[ARGS]"]
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|user|>", "<b>"]
WORDS = ["hello", "world", "the", "user", "name", "end", "start", "s"]
LETTERS = list(string.ascii_letters + string.digits + string.punctuation + "\n\t")
GGUF = Path(__file__).parents[2] / "quantization/formats/foreign"

TEMPLATE = """
{%- if tools %}<|start|>system
{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|end|>{% endif %}
{%- for message in messages %}<|start|>{{ message.role }} {{ message.name }}
{{ message.content | trim }}
{%- for call in message.tool_calls %}CALL{% endfor %}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant{{ mood }}
{% endif %}"""
TAGGED = "<tool_call>\n{{ call.function | tojson }}\n</tool_call>"


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*WORDS, " ".join(WORDS), '{"a": "日本"}', ">{", ">."], trainer)
    return tokenizer


def sentencepiece():
    """Its merges can spell <s>."""
    merges = [("<", "s"), ("<s", ">")]
    for word in WORDS:
        merges += [(f"▁{word[:end]}", word[end]) for end in range(len(word))]
    merges = list(dict.fromkeys(merges))
    pieces = ["<unk>", "▁", *LETTERS, *(f"<0x{byte:02X}>" for byte in range(256))]
    ids = {piece: id for id, piece in enumerate(pieces + ["".join(pair) for pair in merges])}
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return tokenizer


def unigram():
    """As in T5's, the special tokens are its likeliest pieces."""
    pieces = ["▁", *LETTERS, *(f"▁{word}" for word in WORDS)]
    scored = [(token, 0.0) for token in SPECIAL] + [(piece, -5.0) for piece in pieces]
    tokenizer = Tokenizer(models.Unigram(scored, unk_id=0))
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def wordpiece():
    pieces = dict.fromkeys(["<unk>", *LETTERS, *WORDS, *(f"##{letter}" for letter in LETTERS)])
    ids = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


@functools.cache
def backend(kind):
    if kind.endswith(".gguf"):
        return opdeck.load_tokenizer(GGUF / kind).backend_tokenizer.to_str()
    return globals()[kind]().to_str()


@pytest.fixture
def make_tokenizer():
    def make(kind="byte_level", template=TEMPLATE, call=TAGGED, normalized=False):
        tokenizer = Tokenizer.from_str(backend(kind))
        special = [AddedToken(token, special=True, normalized=normalized) for token in SPECIAL]
        tokenizer.add_special_tokens(special)
        tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
        first = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=first)
        return PreTrainedTokenizerFast(
            tokenizer_object=tokenizer,
            chat_template=template and template.replace("}CALL{", "}" + call + "{"),
            bos_token="<s>",
            eos_token="<|end|>",
        )

    return make


@pytest.fixture(
    params=[
        *("byte_level", "sentencepiece", "unigram", "wordpiece"),
        *("llama-Q8_0.gguf", "gemma-Q8_0.gguf", "qwen2-Q8_0.gguf"),
    ]
)
def kind(request):
    return request.param


@pytest.fixture
def generate():
    """Takes the tokens of `wish` for as long as they are allowed, and then chooses at random."""

    def run(tokenizer, constraint, wish="", seed=0, favoured=(), size=None):
        processor, ids = constraint(), [0, 1]
        generator = torch.Generator().manual_seed(seed)
        wished = tokenizer.encode(wish, add_special_tokens=False)
        while ids[-1] != tokenizer.eos_token_id:
            assert len(ids) < 2000, json.dumps(tokenizer.decode(ids))
            scores = torch.rand(1, size or len(tokenizer) + 40, generator=generator)
            scores[0, list(favoured)] += 10
            scores[0, tokenizer.eos_token_id] += 20
            scores[0, wished[:1]] += 30
            ids.append(int(processor(torch.tensor([ids]), scores).argmax()))
            wished = wished[1:] if wished[:1] == ids[-1:] else []
        return ids[2:-1]

    return run
