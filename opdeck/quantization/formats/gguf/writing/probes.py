"""Probe texts, on which a written vocabulary must give the same ids as the original tokenizer."""

from collections.abc import Sequence

from tokenizers import Tokenizer

# Between them they tell apart the rules of each of llama.cpp's pre-tokenizers.
TEXTS = (
    "",
    "The quick brown fox doesn't jump; it's asleep, and they'll wait.",
    "HE'S here, THEY'RE not: I'M sure we'Ve won'T. 'tis o'clock",
    "1 22 333 4444 55555 1234567890 3.14159 -7e10 2024-01-31 10,000 a1b22c333 ½ ² ٣٤٥٦",
    "x  two   three    four     five" + " " * 11 + "eleven" + " " * 37 + "many  ",
    "tab\there\t\tthere \t\n\n\nlines \r\n\r\n  indented\n \n\u3000wide\xa0hard \n",
    "def f(x_1, *args):\n    return {'a': x<=y, `b`: [z/2]}  # $5 + ^~|\n\n\t});\n//\n/path",
    "camelCaseName HTTPServer snake_case MixedUP iPhone x86_64 #tag @name (word) .end",
    'Wait... what?! "Quoted" — “curly” ‘marks’ (a|b) <tag/> https://a.org/b?c=d&e=%20\n',
    "naïve über Straße café Привет, мир! Ελληνικά Tiếng Việt İstanbul ﬁne Ａ",
    "中文，测试。日本語のかなカナ、abc漢字123 한국어 문장！ ไทยภาษา नमस्ते दुनिया। مرحبا، עברית",
    "🦙 emoji🙂🙂 👩‍👩‍👧 ©®™ → ∑ \x01\x7f \U00020000",
)
DECOMPOSED = "cafe\u0301 u\u0308ber"
_SAMPLED_TOKENS, _WORDS_IN_A_TEXT = 2048, 64


def of_vocabulary(tokenizer: Tokenizer) -> list[str]:
    """Texts made of a sample of the vocabulary, since the fixed texts may miss its merges."""
    count, added = tokenizer.get_vocab_size(), tokenizer.get_added_tokens_decoder()
    ids = [[id] for id in range(0, count, count // _SAMPLED_TOKENS + 1) if id not in added]
    words = [word for word in tokenizer.decode_batch(ids) if "\ufffd" not in word]
    starts = range(0, len(words), _WORDS_IN_A_TEXT)
    return [" ".join(["a", *words[at : at + _WORDS_IN_A_TEXT]]) for at in starts]


def of_spacing(added_tokens: Sequence[str]) -> list[str]:
    """Texts with spaces at the start and beside added tokens, for which GGUF has few options."""
    beside = [f"a{token}b {token} c\n{token}\nd" for token in added_tokens]
    return [" ", " one space", "   three", *beside]
