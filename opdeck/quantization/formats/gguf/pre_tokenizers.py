"""How each value of `tokenizer.ggml.pre` has llama.cpp split a text into words."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before it made
    takes_whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges
    adds_bos: bool = False  # unless the file says otherwise


_CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CJK = r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}&&\S]+"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
# The letters that have a case, without some that Unicode added late or that are mathematical.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}\x{295}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8f}"
    r"\x{2d00}-\x{2d2d}\x{a790}-\x{ab6f}\x{10570}-\x{105bc}\x{10d00}-\x{10dff}\x{16e40}-\x{1dfff}]]"
)


def _words(digits: str, letter: str = r"\p{L}", symbols: str = "") -> str:
    symbols = symbols or r" ?[^\s\p{L}\p{N}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}{letter}+", digits, symbols, _SPACES])


def _words_by_case(digits: str, ending: str = "") -> str:
    """llama.cpp knows the case of ASCII letters only, and treats any other as both cases."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = [f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 mpt olmo jais trillion granite-docling": (
        PreTokenizer((_GPT2,))
    ),
    "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2": (
        PreTokenizer((_DIGIT, _GPT2))
    ),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": (
        PreTokenizer((_words(_THREE_DIGITS),), takes_whole_words=True, adds_bos=True)
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_words(_THREE_DIGITS),)),
    "glm4 glm5": PreTokenizer((_words(_THREE_DIGITS),), takes_whole_words=True),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _words(r"\p{N}+")), takes_whole_words=True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2": (
        PreTokenizer((_words(_DIGIT),))
    ),
    "qwen35": PreTokenizer(
        (_words(_DIGIT, r"[\p{L}\p{M}]", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),),
    ),
    "seed-coder": PreTokenizer((_words(_DIGIT, symbols=r" ?[^\s\p{L}\p{N}]+"),)),
    "tekken pixtral": PreTokenizer(
        (_words_by_case(_DIGIT),), takes_whole_words=True, adds_bos=True
    ),
    "gpt-4o llama4 kanana2 talkie minimax-m2": (
        PreTokenizer((_words_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"),))
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?{_CASED}+",
            r"\s?[!-/:-~！-／：-～‘-‟、。]+",
            r"\s+\z",
            _CJK,
            r"\p{N}+",
        )
    ),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(
        (
            _THREE_DIGITS,
            r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
}
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
