"""The part of a model that a GGUF file holds: a causal language model of a known architecture."""

import copy
import dataclasses
import warnings
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from opdeck._utils.tensors import FLOAT_TYPES, is_dtensor
from opdeck.inject.families.registry import GGUF_ARCHITECTURES
from opdeck.integrations.transformers.release import recent_transformers
from opdeck.nn import QuantizedWeight
from opdeck.nn.layers import base_layer, was_transposed
from opdeck.parallel.shards.state import group_of
from opdeck.quantization.formats.gguf.architecture import Architecture
from opdeck.quantization.formats.gguf.settings.attention import FULL
from opdeck.quantization.formats.gguf.writing.limits import NEVER_TIED

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


class Decoder(NamedTuple):
    architecture: Architecture
    empty: "PreTrainedModel"  # as its configuration builds it, on the meta device
    parameters: dict[str, Tensor]  # by their names in `empty`
    own_names: dict[str, str]  # the model's first name for each
    transposed: set[str]  # the quantized ones that are the transposes of those in `empty`


def decoder_of(model: "PreTrainedModel") -> Decoder:
    """Raises `ValueError` if the model is sharded, has adapters or contradicts its config."""
    _check_is_whole(model)
    config = model.config.get_text_config(decoder=True)
    architecture = _architecture(model.config, config)
    empty = empty_model(config)
    if config is model.config:
        if not isinstance(model, type(empty)):
            raise ValueError(f"it is a {type(model).__name__}, and not a {type(empty).__name__}")
        modules = dict(model.named_modules(remove_duplicate=False))
    else:
        modules = _text_modules(model)
    parameters, transposed = {}, set()
    computed = {id(buffer) for _, buffer in model.named_non_persistent_buffers()}
    for path, module in modules.items():
        for name, parameter in module.named_parameters(path, False, remove_duplicate=False):
            parameters[name] = parameter
            if was_transposed(module) and isinstance(parameter, QuantizedWeight):
                transposed.add(name)
        for name, buffer in module.named_buffers(path, recurse=False):
            if id(buffer) not in computed:
                parameters[name] = buffer
    _check_parameters(parameters, transposed, empty)
    is_tied = parameters[_HEAD] is parameters[_EMBEDDING]  # whatever the configuration says
    empty.config.tie_word_embeddings = is_tied and architecture.name not in NEVER_TIED
    names = {
        id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())
    }
    own_names = {name: names[id(tensor)] for name, tensor in parameters.items()}
    return Decoder(architecture, empty, parameters, own_names, transposed)


def empty_model(config: "PreTrainedConfig") -> "PreTrainedModel":
    kind = recent_transformers().MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    with torch.device("meta"):
        return kind._from_config(copy.deepcopy(config), attn_implementation="eager")


def _architecture(outer: "PreTrainedConfig", text: "PreTrainedConfig") -> Architecture:
    known = {each.model_type: each for each in GGUF_ARCHITECTURES}
    # Other vision-language models treat text in ways of their own.
    is_plain = text is outer or text.model_type == f"{outer.model_type}_text"
    if text.model_type not in known or not (is_plain or outer.model_type == "mistral3"):
        raise ValueError(
            f"its type is {outer.model_type!r}, and opdeck writes {', '.join(sorted(known))}"
        )
    if not type(text).__module__.startswith("transformers."):
        raise ValueError(f"its code, in {type(text).__module__}, is not transformers' own")
    if text.model_type == "mistral" and text.rope_parameters["rope_type"] != "yarn":
        return known["llama"]  # which more programs read
    if text.model_type == "granitemoehybrid" and set(text.layer_types) == {FULL}:
        # llama.cpp cannot run a hybrid that has no recurrent layer.
        name = "granitemoe" if text.num_local_experts else "granite"
        return dataclasses.replace(known[text.model_type], name=name)
    return known[text.model_type]


def _check_is_whole(model: "PreTrainedModel") -> None:
    if group_of(model) or any(map(is_dtensor, model.parameters())):
        raise ValueError(
            "it is sharded; gather it into a folder with save_pretrained, and open that whole"
        )
    for name, module in model.named_modules():
        if base_layer(module) is not module:
            raise ValueError(f"{name} has an adapter; merge it with merge_and_unload() first")


def _text_modules(model: "PreTrainedModel") -> dict[str, nn.Module]:
    if (head := model.get_output_embeddings()) is None:
        raise ValueError(f"it is a {type(model).__name__}, which has no language model's head")
    warnings.warn(
        f"a GGUF file holds only the language model of a {type(model).__name__}", stacklevel=1
    )
    body = model.get_decoder().named_modules(prefix="model", remove_duplicate=False)
    return {**dict(body), "lm_head": head}


def _check_parameters(
    parameters: dict[str, Tensor], transposed: set[str], empty: "PreTrainedModel"
) -> None:
    expected = empty.state_dict()
    if extra := parameters.keys() - expected.keys():
        raise ValueError(f"it has {min(extra)}, for which its configuration has no place")
    for name, blank in expected.items():
        if (parameter := parameters.get(name)) is None:
            raise ValueError(f"it lacks {name}, which its configuration calls for")
        shape = blank.mT.shape if name in transposed else blank.shape
        if parameter.shape != shape:
            raise ValueError(
                f"{name} has shape {list(parameter.shape)}, and should have {list(shape)}"
            )
        is_known = type(parameter) in (Tensor, nn.Parameter, QuantizedWeight)
        if not is_known or parameter.dtype not in (*FLOAT_TYPES, torch.float64):
            raise ValueError(f"{name} is a {type(parameter).__name__} of {parameter.dtype}")
