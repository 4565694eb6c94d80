"""GGUF files, llama.cpp's format."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from opdeck._utils.optional import require
from opdeck.quantization.formats.codes import as_int8

from .blocks import READERS
from .header import Header
from .rope import ROPE_TENSORS
from .settings import Settings, architecture_of, settings_of
from .vocabulary import Vocabulary

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_EXPERTS = {"gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"), "down_proj": ("ffn_down_exps",)}


class GgufFile:
    """Its model and its tokenizer are each checked when asked for. Every error names the file."""

    def __init__(self, path: Path) -> None:
        self.path, self._gguf = path, require("gguf", "gguf")
        with self._reading():
            self._header = Header(path)
        self._tensors = self._header.tensors

    @functools.cached_property
    def settings(self) -> Settings:
        """The arguments of `AutoConfig.for_model`."""
        with self._reading():
            rope = {name: self._read(name).float() for name in self._rope_tensors}
            settings = settings_of(self._architecture, self._header, rope)
            vocabulary, rows = self._vocabulary, self._tensors["token_embd.weight"].shape[0]
            if len(vocabulary.tokens) > rows:
                raise ValueError(f"it has {len(vocabulary.tokens)} tokens, and embeds only {rows}")
        stops = vocabulary.stop_ids
        return settings | {
            "bos_token_id": vocabulary.roles.get("bos"),
            "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
            "pad_token_id": None,
        }

    @property
    def stated_architecture(self) -> str:
        """It may be one whose model opdeck does not read."""
        return str(self._header.metadata.get("general.architecture", ""))

    @property
    def suppressed_ids(self) -> list[int]:
        """The tokens that generation must never choose."""
        return self._vocabulary.suppressed_ids

    @property
    def is_quantized(self) -> bool:
        return any(tensor.kind not in _FLOATS for tensor in self._tensors.values())

    def tokenizer_arguments(self) -> dict[str, object]:
        """The arguments of `PreTrainedTokenizerFast`."""
        require("tokenizers", "gguf")
        from .tokenizer import tokenizer_arguments

        with self._reading():
            return tokenizer_arguments(self._header.metadata)

    def state(self, shapes: Mapping[str, torch.Size], head_size: int) -> dict[str, Tensor]:
        """Its tensors under the names of a causal language model's parameters."""
        state = {}
        with self._reading():
            for parameter, names in self._place(shapes).items():
                pieces = [self._read(name, head_size) for name in names]
                if not pieces:  # llama.cpp's biases are optional one by one
                    pieces = [torch.zeros(shapes[parameter])]
                state[parameter] = torch.cat(pieces, 1) if pieces[1:] else pieces[0]
        return state

    @functools.cached_property
    def _architecture(self) -> str:
        return architecture_of(self._header.metadata)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._header.metadata)

    @property
    def _rope_tensors(self) -> list[str]:
        has_them = self._architecture in ("llama", "phi3")
        return [name for name in ROPE_TENSORS if has_them and name in self._tensors]

    def _place(self, shapes: Mapping[str, torch.Size]) -> dict[str, list[str]]:
        """Each parameter's tensors. The model and the file must fit before any is read."""
        wanted = self._names(list(shapes))
        unplaced = self._tensors.keys() - set(self._rope_tensors).union(*wanted.values())
        if unplaced:
            raise ValueError(f"the model has no place for its tensor {min(unplaced)}")
        placed = {}
        for parameter, names in wanted.items():
            absent = [name for name in names if name not in self._tensors]
            if absent == ["output.weight"]:  # it is tied
                continue
            if absent and not parameter.endswith(".bias"):
                raise ValueError(f"it holds no tensor {absent[0]}")
            placed[parameter] = [] if absent else names
            shape = list(shapes[parameter])
            if names[1:]:
                shape[1] //= len(names)
            for name in placed[parameter]:
                if (found := list(self._tensors[name].shape)) != shape:
                    raise ValueError(f"its tensor {name} has shape {found}, and not {shape}")
        return placed

    def _names(self, parameters: list[str]) -> dict[str, list[str]]:
        known = {name: number for number, name in self._gguf.MODEL_ARCH_NAMES.items()}
        layers = self.settings["num_hidden_layers"]
        table, names = self._gguf.get_tensor_name_map(known[self._architecture], layers), {}
        for parameter in parameters:
            if ".experts." in parameter:
                _, _, layer, *_, stack = parameter.split(".")
                names[parameter] = [f"blk.{layer}.{part}.weight" for part in _EXPERTS[stack]]
            elif self._architecture in ("gemma2", "gemma3") and "post_attention" in parameter:
                # The package has one name for this norm and Llama's before its feed-forward block.
                names[parameter] = [f"blk.{parameter.split('.')[2]}.post_attention_norm.weight"]
            elif parameter == "lm_head.weight":  # which the package lacks for the tied families
                names[parameter] = ["output.weight"]
            else:
                names[parameter] = [table.get_name(parameter, try_suffixes=(".weight", ".bias"))]
        return names

    def _read(self, name: str, head_size: int = 0) -> Tensor:
        (*leading, width), kind, *_ = self._tensors[name]
        rows = self._header.read(name).view(*leading, -1)
        if self._architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
            rows = _in_halves(rows if leading else rows.view(width, -1), head_size).view(rows.shape)
        if kind in _FLOATS:
            values = rows.view(_FLOATS[kind])
            has_one_added = self._architecture.startswith("gemma") and name.endswith("norm.weight")
            return values.float() - 1 if has_one_added else values
        if rows.dim() == 1:
            raise ValueError(f"its tensor {name} is a vector of {kind}, and not of floats")
        if rows.dim() == 3:
            return torch.stack([self._matrix(matrix, kind) for matrix in rows])
        return self._matrix(rows, kind)

    def _matrix(self, rows: Tensor, kind: str) -> Tensor:
        number = self._gguf.GGMLQuantizationType[kind]
        if kind in READERS:
            return READERS[kind](rows.unflatten(1, (-1, self._gguf.GGML_QUANT_SIZES[number][1])))
        pieces = (self._gguf.dequantize(piece.numpy(), number) for piece in rows.split(4096))
        return torch.cat([as_int8(torch.from_numpy(piece), f"GGUF's {kind}") for piece in pieces])

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, RuntimeError, ArithmeticError) as error:
            cause = error if type(error) is ValueError else repr(error)
            raise ValueError(f"{self.path} is damaged or unsupported: {cause}") from error


def _in_halves(rows: Tensor, head_size: int) -> Tensor:
    """llama.cpp rotates neighbours, and transformers a head's two halves."""
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
