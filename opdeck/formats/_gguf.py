"""GGUF files, llama.cpp's format, read through the `gguf` package."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opdeck._optional import require

from ._codes import as_int8
from ._gguf_blocks import READERS
from ._gguf_settings import MODEL_TYPES, ROPE_TENSORS, settings_of

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_EXPERTS = {"gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"), "down_proj": ("ffn_down_exps",)}


class GgufFile:
    """Every error names the file."""

    def __init__(self, path: Path) -> None:
        self.path, self._gguf = path, require("gguf", "gguf")
        with self._reading():
            reader = self._gguf.GGUFReader(path)
            self._tensors = {tensor.name: tensor for tensor in reader.tensors}
            fields = {n: f for n, f in reader.fields.items() if len(f.types) == 1}  # no arrays
            metadata = {name: field.contents() for name, field in fields.items()}
            self._architecture = name = metadata.get("general.architecture", "")
            if name not in MODEL_TYPES:
                raise ValueError(
                    f"its architecture is {name!r}, and opdeck reads {', '.join(MODEL_TYPES)}"
                )
            if metadata.get("split.count", 1) > 1:
                raise ValueError(
                    "it is one of several parts; join them with llama-gguf-split --merge"
                )
            if reader.byte_order != "I":
                raise ValueError("it has the other byte order")
            own = {
                k.removeprefix(f"{name}."): v
                for k, v in metadata.items()
                if k.startswith(f"{name}.")
            }
            rope = {key: self._read(key) for key in ROPE_TENSORS if key in self._tensors}
            self.settings: Any = settings_of(name, own, rope) | {
                "vocab_size": int(self._tensors["token_embd.weight"].shape[1]),
                "tie_word_embeddings": "output.weight" not in self._tensors,
                "attention_bias": "blk.0.attn_output.bias" in self._tensors,
                **{
                    f"{t}_token_id": metadata.get(f"tokenizer.ggml.{t}_token_id")
                    for t in ("bos", "eos")
                },
                "pad_token_id": None,
            }
            if (end_of_turn := metadata.get("tokenizer.ggml.eot_token_id")) is not None:
                self.settings["eos_token_id"] = [self.settings["eos_token_id"], end_of_turn]

    @property
    def is_quantized(self) -> bool:
        return any(tensor.tensor_type.name not in _FLOATS for tensor in self._tensors.values())

    def state(self, parameters: Iterable[str]) -> dict[str, Tensor]:
        """Its tensors under the names of a causal language model's parameters."""
        known = {name: number for number, name in self._gguf.MODEL_ARCH_NAMES.items()}
        layers, state = self.settings["num_hidden_layers"], {}
        names = self._gguf.get_tensor_name_map(known[self._architecture], layers)
        unread = self._tensors.keys() - set(ROPE_TENSORS)
        with self._reading():
            for parameter in parameters:
                if ".experts." in parameter:
                    _, _, layer, *_, stack = parameter.split(".")
                    keys = [f"blk.{layer}.{part}.weight" for part in _EXPERTS[stack]]
                else:
                    keys = [self._key(names, parameter)]
                if unread.issuperset(keys):
                    pieces = [self._read(key) for key in keys]
                    state[parameter] = torch.cat(pieces, 1) if pieces[1:] else pieces[0]
                    unread -= set(keys)
            if unread:
                raise ValueError(f"the model has no place for its tensor {min(unread)}")
        return state

    def _key(self, names: Any, parameter: str) -> str:
        # The package has one name for two norms: before Llama's feed-forward block, and after
        # the attention of Gemma 2 and 3.
        if self._architecture in ("gemma2", "gemma3") and "post_attention_layernorm" in parameter:
            return f"blk.{parameter.split('.')[2]}.post_attention_norm.weight"
        return names.get_name(parameter, try_suffixes=(".weight", ".bias"))

    def _read(self, key: str) -> Tensor:
        tensor = self._tensors[key]
        kind, (width, *leading) = tensor.tensor_type, tensor.shape.tolist()
        rows = torch.from_numpy(tensor.data.copy()).view(torch.uint8).view(*reversed(leading), -1)
        if self._architecture == "llama" and (".attn_q." in key or ".attn_k." in key):
            rows = self._in_halves(rows if leading else rows.view(width, -1)).view(rows.shape)
        if kind.name in _FLOATS:
            values = rows.view(_FLOATS[kind.name])
            has_one_added = self._architecture.startswith("gemma") and key.endswith("norm.weight")
            return values.float() - 1 if has_one_added else values
        if rows.dim() == 3:
            return torch.stack([self._matrix(matrix, kind) for matrix in rows])
        return self._matrix(rows, kind)

    def _in_halves(self, rows: Tensor) -> Tensor:
        """llama.cpp rotates neighbours, and transformers a head's two halves."""
        pairs = rows.unflatten(0, (-1, self.settings["head_dim"] // 2, 2))
        return pairs.transpose(1, 2).flatten(0, 2)

    def _matrix(self, rows: Tensor, kind: Any) -> Tensor:
        if kind.name in READERS:
            return READERS[kind.name](rows.unflatten(1, (-1, self._gguf.GGML_QUANT_SIZES[kind][1])))
        pieces = (self._gguf.dequantize(piece.numpy(), kind) for piece in rows.split(4096))
        return torch.cat(
            [as_int8(torch.from_numpy(piece), f"GGUF's {kind.name}") for piece in pieces]
        )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, RuntimeError, ArithmeticError) as error:
            cause = error if type(error) is ValueError else repr(error)
            raise ValueError(f"{self.path} is damaged or unsupported: {cause}") from error
