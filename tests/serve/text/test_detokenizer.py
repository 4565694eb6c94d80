import random

import pytest

from opdeck.serve.text import Detokenizer

TEXT = "hello world, the 日本 🙂 naïve <b> user's end.\n\n  start"


def pieces_of(detokenizer, ids):
    return [*map(detokenizer.push, ids), detokenizer.finish()]


def test_the_pieces_continue_any_prompt(make_tokenizer, kind):
    tokenizer = make_tokenizer(kind)
    ids = tokenizer.encode(TEXT + "<|end|> hello")
    whole = tokenizer.decode(ids, skip_special_tokens=True)
    for cut in range(len(ids)):
        prompt = "".join(map(Detokenizer(tokenizer).push, ids[:cut]))
        assert prompt + "".join(pieces_of(Detokenizer(tokenizer, ids[:cut]), ids[cut:])) == whole


def test_a_leading_space_is_kept_only_after_a_prompt(make_tokenizer):
    tokenizer = make_tokenizer("sentencepiece")
    first, hello, world = tokenizer.encode("hello world")
    assert Detokenizer(tokenizer, [first, hello], []).push(world) == " world"
    assert Detokenizer(tokenizer, [first], []).push(world) == "world"


def test_random_tokens_decode_as_a_whole_does(make_tokenizer):
    tokenizer = make_tokenizer()
    ids = random.Random(0).choices(range(len(tokenizer) + 20), k=5000)
    text = tokenizer.decode(ids, skip_special_tokens=True)
    assert "".join(pieces_of(Detokenizer(tokenizer), ids)) == text


def test_a_broken_byte_spoils_no_other_character(make_tokenizer):
    tokenizer = make_tokenizer("sentencepiece")
    ids = tokenizer.convert_tokens_to_ids(["<0xC3>", "<0xA9>", "<0xFF>", "a", "<0xE6>"])
    assert pieces_of(Detokenizer(tokenizer), ids) == ["", "é", "\ufffd", "a", "", "\ufffd"]


@pytest.mark.parametrize(
    ("stop", "pieces", "is_stopped"),
    [
        (["lo w"], ["hel", "", "", ""], True),
        (["lo x"], ["hel", "lo world", " the", ""], False),
        (["the end"], ["hello", " world", " ", "the"], False),
        (["world", "or"], ["hell", "o w", "", ""], True),
        (["hello world the"], ["", "", "", ""], True),
    ],
)
def test_what_may_begin_a_stop_string_is_held(make_tokenizer, stop, pieces, is_stopped):
    tokenizer = make_tokenizer("sentencepiece")
    detokenizer = Detokenizer(tokenizer, [], stop)
    assert pieces_of(detokenizer, tokenizer.encode("hello world the")[1:]) == pieces
    assert detokenizer.is_stopped == is_stopped


def test_stop_strings_that_overlap_themselves(make_tokenizer):
    tokenizer, choices = make_tokenizer(), random.Random(0).choices
    for _ in range(200):
        text, stop = "".join(choices("a日", k=12)), "".join(choices("a日", k=4))
        pieces = pieces_of(Detokenizer(tokenizer, [], [stop]), tokenizer.encode(text))
        assert "".join(pieces) == text.partition(stop)[0]


def test_only_chosen_special_tokens_are_shown(make_tokenizer):
    tokenizer = make_tokenizer()
    detokenizer = Detokenizer(tokenizer, shown=tokenizer.convert_tokens_to_ids(["[CALLS]"]))
    ids = tokenizer.encode("[CALLS]a<think>[ARGS]")
    assert "".join(pieces_of(detokenizer, ids)) == "[CALLS]a<think>"


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece", "qwen2-Q8_0.gguf"])
def test_tokens_have_their_bytes_and_texts(make_tokenizer, kind):
    tokenizer = make_tokenizer(kind)
    detokenizer, text = Detokenizer(tokenizer), "".join(map(chr, range(0x100))) + TEXT + "<|end|>"
    ids = tokenizer.encode(f"<s>{text}", add_special_tokens=False)[1:]
    assert b"".join(map(detokenizer.token_bytes, ids)) == text.encode()
    ids = tokenizer.encode("<s>z\u0f00", add_special_tokens=False)
    texts = ["<s>", "z", r"bytes:\xe0", r"bytes:\xbc", r"bytes:\x80"]
    assert list(map(detokenizer.token_text, ids)) == texts


@pytest.mark.parametrize("stop", [[""], "end", [1], ["\ud800"]])
def test_bad_stop_strings_are_refused(make_tokenizer, stop):
    with pytest.raises(ValueError, match="stop"):
        Detokenizer(make_tokenizer(), [], stop)
