"""Quantizes a checkpoint straight into GGUF's block types, so that no weight is rounded twice."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from opdeck.inject.quantize.planning import left_out
from opdeck.inject.quantize.precisions import Q8_0, gguf_choices, q4_k_m_bits
from opdeck.integrations.transformers.pretrained import empty_model_of, load_source
from opdeck.integrations.transformers.sources.source import Source
from opdeck.ops.linear.packings.layout import BLOCK
from opdeck.quantization.weight import QuantizedWeight, fit

from . import check_name, inspect_gguf, save_gguf
from .contents import Written

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from opdeck.integrations.transformers.config import Observer


def convert_to_gguf(
    source: Source, path: Path, mode: str | None, exclude: Iterable[str], observer: "Observer"
) -> tuple["PreTrainedModel", Written]:
    """Loads, quantizes and writes a model.

    An unsupported one is rejected before any weight loads.
    """
    check_name(path)
    empty, tokenizer = empty_model_of(source), source.load_tokenizer()
    keeps_codes = inspect_gguf(empty, tokenizer).keeps_codes()
    excluded, exclude, late = left_out(empty, exclude), list(exclude), set()
    is_quantized = source.is_quantized()
    if not is_quantized:
        # These stay in float while the model loads: they are not written, must be fp32, or are
        # fitted only once the file's layout has rearranged them.
        for name, parameter in empty.named_parameters():
            module = empty.get_submodule(owner := name.rpartition(".")[0])
            is_layer = parameter.dim() > 1 and name.endswith(".weight") and not module._modules
            if is_layer and name not in keeps_codes and module not in excluded:
                exclude.append(owner)
                late.add(name)
    model = load_source(source, mode, exclude, observer=observer, for_gguf=True)
    bits = {each.bits for each in model.parameters() if isinstance(each, QuantizedWeight)}
    if is_quantized and mode == "int4" and bits == {8}:
        raise ValueError(
            f"{source.name} is already quantized to int8; int4 needs the float checkpoint"
        )

    def fit_late(name: str, values: Tensor) -> Tensor:
        rows, width = values.shape[-2:]
        if name not in late or width % BLOCK:
            return values
        most = rows * width * q4_k_m_bits(width, is_favoured=False) / 8
        fitting = [choice.precision for choice in gguf_choices(rows, width) if choice.bytes <= most]
        bits, group_size, scheme, multiples = Q8_0 if mode == "int8" else fitting[-1]
        return fit(values, bits, group_size, None, scheme, multiples)

    return model, save_gguf(model, path, tokenizer, fit_late)
