"""A GGUF file's tokens and their roles. Like llama.cpp, it infers some roles from the text."""

from collections.abc import Mapping

from .header import Value
from .keys import Keys

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # the types of token
ADDED_TYPES = (UNKNOWN, CONTROL, USER_DEFINED)  # these are matched in a text before it is split
SPACE = "▁"  # SentencePiece's spelling of a space

_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2, "unknown": 0}, "gpt2": {"bos": 11, "eos": 11}}
# The roles that a file may leave out, and the texts that then fill them.
_TEXTS = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> "
    "<|code_prefix|> <|prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> "
    "<|code_suffix|> <|suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> "
    "<|code_middle|> <|middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_EARLIER_NAMES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_STOP_TEXTS = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),
    *("<|end|>", "<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),
    *("<EOT>", "_<EOT>", "[EOT]", "<end_of_turn>", "<turn|>", "<end_of_utterance>", "[e~["),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
)
# The markers of OpenAI's harmony format, which its parsers need to see in the decoded text.
_ALWAYS_SHOWN = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")


class Vocabulary:
    """Reads any kind of vocabulary, since a model needs its stop tokens even with no tokenizer."""

    def __init__(self, metadata: Mapping[str, Value]) -> None:
        self.keys = keys = Keys(metadata, "tokenizer.ggml.")
        self.model = keys.get("model", str, "none")
        texts = keys.array("tokens", str, [])
        self.tokens = [text or f"[EMPTY_{id}]" for id, text in enumerate(texts)]
        self.ids = {text: id for id, text in enumerate(self.tokens)}
        self.types = keys.array("token_type", int, [NORMAL] * len(texts))[: len(texts)]
        if len(self.types) < len(texts):
            raise keys.refusal("token_type", f"there are {len(texts)} tokens")
        self.roles = self._find_roles()
        self.stop_ids = self._find_stops()
        self.suppressed_ids = self._valid(keys.array("suppress_tokens", int, []))
        self._mark(self._ids_of(*_ALWAYS_SHOWN), USER_DEFINED)

    def _find_roles(self) -> dict[str, int]:
        """The token id for each role. An id outside the vocabulary counts as absent."""
        roles = {}
        for role in ("bos", "eos", "eot", "eom", "unknown", "padding", *_TEXTS):
            keys = [f"{name}_token_id" for name in (_EARLIER_NAMES.get(role), role) if name]
            default = _DEFAULT_IDS.get(self.model, {}).get(role, -1)
            found = self._valid([*(self.keys.get(key, int, -1) for key in keys), default])
            if not found:
                found = self._ids_of(*_TEXTS.get(role, "").split())[:1]
                self._mark(found, CONTROL)
            if found:
                roles[role] = found[0]
        return roles

    def _find_stops(self) -> list[int]:
        """The tokens at which llama.cpp stops generating, with the end-of-sequence token first."""
        by_text = self._ids_of(*_STOP_TEXTS)
        self._mark(by_text, CONTROL)
        by_role = [self.roles[role] for role in _STOP_ROLES if role in self.roles]
        listed = self._valid(self.keys.array("eos_token_ids", int, []))  # Ollama's key
        stops = list(dict.fromkeys([*by_role, *listed, *by_text]))
        exceptions = []
        if self._ids_of("<|call|>", "<|calls|>") and self._ids_of("<|return|>", "<|flush|>"):
            exceptions += self._mark(self._ids_of("<|end|>"), USER_DEFINED)  # it ends a message
        if self._ids_of("<|tool_response>"):
            exceptions += self._mark(self._ids_of("</s>"), NORMAL)  # it is HTML
        return [id for id in stops if id not in exceptions]

    def _ids_of(self, *texts: str) -> list[int]:
        return [self.ids[text] for text in texts if text in self.ids]

    def _valid(self, ids: list[int]) -> list[int]:
        """The ids that are in the vocabulary. A file with no tokens may still state ids."""
        return [id for id in ids if id >= 0 and (id < len(self.tokens) or not self.tokens)]

    def _mark(self, ids: list[int], kind: int) -> list[int]:
        for id in ids:
            self.types[id] = kind
        return ids
