"""`save_pretrained` for a tensor-parallel model: the ordinary folder, gathered a file at a time.

A quantized layer whose shards end inside a block of 32 codes, or that has act-order groups, is
saved as floats with the same values.
"""

import re
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.hub import convert_file_size_to_int

from opdeck.integrations.overrides import overriding
from opdeck.integrations.transformers.folders import checksums
from opdeck.integrations.transformers.folders.weight_files import entry_names, write_json
from opdeck.parallel.agreement.calls import Call, holding_lock
from opdeck.parallel.ranks.group import TensorParallelGroup
from opdeck.parallel.training.full_state import FullState

from .draft import described_as, replacing_model
from .encoding import Encoder

# A file holds about an eighth of the model, unless that is less than this.
_PARTS, _LEAST_BYTES = 8, 32 << 20


def save_tensor_parallel(
    stock: Callable[..., None],
    model: PreTrainedModel,
    group: TensorParallelGroup,
    folder: Path,
    options: dict[str, Any],
) -> None:
    """A collective call: every rank takes part, and raises if the writing rank fails."""
    writes = model.should_save_on_this_rank(options.get("is_main_process", True))
    with holding_lock(group, Call({"the method": "save_pretrained"})):
        state = FullState(model, options.get("state_dict"))
        encoder = Encoder(model, state.own)
        if not options.get("save_original_format", True):
            encoder.leave_unconverted()
        by_block = groupby(encoder.names, _block_of)
        blocks = ({name: state[name] for name in names} for _, names in by_block)
        failure = None
        try:
            if writes:
                files = _files(map(encoder.encode, blocks), _file_bytes(state, options))
                _write(stock, model, folder, options, encoder, files)
        except Exception as error:
            failure = error
        for _ in blocks:  # every rank must join each gather, even if it does not write or failed
            pass
        messages = group.exchange_objects(failure and str(failure))
    if failure and not isinstance(failure, SafetensorError):
        raise failure
    if message := next(filter(None, messages), None):
        raise OSError(f"cannot write {folder}: {message}")


def save_sharded_adapters(
    stock: Callable[..., None], model: PreTrainedModel, folder: Path, options: dict[str, Any]
) -> None:
    """Gathers the adapters on every rank.

    transformers would do so on the writer alone, and hang.
    """
    state = model.get_adapter_state_dict(state_dict=options.get("state_dict"))
    with overriding(model, get_adapter_state_dict=lambda **_: state):
        if model.should_save_on_this_rank(options.get("is_main_process", True)):
            stock(model, folder, **options)


def _block_of(name: str) -> str:
    """The name of the numbered layer that holds the tensor, or else of its module."""
    layer = re.match(r".*?\.\d+\.", name)
    return layer[0] if layer else name.rpartition(".")[0]


def _file_bytes(state: FullState, options: dict[str, Any]) -> int:
    asked = options.get("max_shard_size", "50GB")
    sizes = (t.numel() * t.element_size() for t in state.own.values() if isinstance(t, Tensor))
    usual = max(_LEAST_BYTES, int(sum(sizes)) // _PARTS)
    return min(usual, convert_file_size_to_int(asked))


def _write(
    stock: Callable[..., None],
    model: PreTrainedModel,
    folder: Path,
    options: dict[str, Any],
    encoder: Encoder,
    files: Iterator[dict[str, Tensor]],
) -> None:
    variant = options.get("variant")
    with replacing_model(folder, model.config, variant) as draft:
        parts: dict[Path, list[str]] = {}
        total = 0
        for tensors in files:
            parts[path := draft.path / f"{len(parts)}.part"] = list(tensors)
            total += sum(tensor.nbytes for tensor in tensors.values())
            save_file(tensors, path, {"format": "pt", **checksums.BLANK})
            checksums.fill_in(path)
            tensors.clear()
        with described_as(model, encoder.quantization_config(), quantizer=None):
            stock(model, draft.path, **{**options, "state_dict": {}})
        _name_the_files(draft.path, parts, variant, total)


def _files(blocks: Iterator[dict[str, Tensor]], most: int) -> Iterator[dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    size = 0
    for block in blocks:
        for name in list(block):
            if tensors and size + block[name].nbytes > most:
                yield tensors
                tensors, size = {}, 0
            size += block[name].nbytes
            # A copy, where it is a view: safetensors refuses tensors that share their memory.
            tensors[name] = _with_own_storage(block.pop(name))
    yield tensors


def _with_own_storage(tensor: Tensor) -> Tensor:
    owns_storage = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    return tensor if owns_storage else tensor.clone(memory_format=torch.contiguous_format)


def _name_the_files(
    draft: Path, parts: dict[Path, list[str]], variant: str | None, total: int
) -> None:
    single, index = (draft / name for name in entry_names(variant))
    single.unlink(missing_ok=True)
    files: dict[str, str] = {}
    for number, (path, names) in enumerate(parts.items(), 1):
        suffix = f"-{number:05d}-of-{len(parts):05d}" if len(parts) > 1 else ""
        path = path.rename(single.with_stem(single.stem + suffix))
        files |= dict.fromkeys(names, path.name)
    if len(parts) > 1:
        files = dict(sorted(files.items()))
        write_json(index, {"metadata": {"total_size": total}, "weight_map": files})
