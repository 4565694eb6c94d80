"""Finds the parts of a model that quantization treats specially: head, embeddings, ties, routers.

`get_input_embeddings`, `get_output_embeddings` and `save_pretrained` are transformers' conventions,
but a model of any library may have them.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from opdeck.inject.libraries import LIBRARIES
from opdeck.nn import libraries
from opdeck.nn.layers import base_layer, is_transposed_linear, matrix_names
from opdeck.nn.libraries import foreign_layer


def output_head(model: nn.Module) -> nn.Module | None:
    """The layer that computes the logits, without any adapter around it."""
    if (head := getattr(model, "get_output_embeddings", lambda: None)()) is None:
        return None
    head = base_layer(head)
    for library in LIBRARIES:
        if (original := library.frozen_original(head)) is not None:
            return original
    return head


def token_embeddings(model: nn.Module) -> set[nn.Module]:
    """The input embeddings of the model and its submodels, with the modules inside them."""
    found: set[nn.Module] = set()
    for module in model.modules():
        if getter := getattr(module, "get_input_embeddings", None):
            with contextlib.suppress(AttributeError, NotImplementedError):
                found.update(getter().modules())
    return found


def extra_token_embeddings(model: nn.Module) -> set[nn.Module]:
    """Other embeddings that are indexed by token, such as Gemma's per-layer ones."""
    found: set[nn.Module] = set()
    for library in libraries.LIBRARIES:
        for module in model.modules():
            for table in library.token_tables(module):
                found.update(table.modules())  # it may be an adapter around the table
    return found


def saves_itself(model: nn.Module) -> bool:
    """Whether some of it is saved in a checkpoint that other programs open too."""
    return any(hasattr(module, "save_pretrained") for module in model.modules())


def is_rms_decoder(model: nn.Module) -> bool:
    """Whether it is a decoder like Llama, whose head follows a norm without a bias.

    After a layer norm, as in GPT-2 and BERT, a few of the head's inputs are always huge.
    """
    head, config = output_head(model), getattr(model, "config", None)
    if head is None or getattr(config, "is_encoder_decoder", False):
        return False
    widths = {parameter.shape[-1:] for parameter in head.parameters() if parameter.dim() == 2}
    for module in reversed(list(model.modules())):
        own = dict(module.named_parameters(recurse=False))
        if "weight" in own and own["weight"].shape in widths:
            return "bias" not in own and not isinstance(module, nn.LayerNorm)
    return True


def holders_of_weights(model: nn.Module) -> dict[int, list[nn.Module]]:
    """The modules that hold each matrix, by its id, so that no float weight is kept alive."""
    holders: dict[int, list[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.dim() > 1 and parameter.numel():
                holders.setdefault(id(parameter), []).append(module)
    return holders


def matrix_ids(module: nn.Module) -> list[int]:
    return [id(module._parameters.get(name)) for name in matrix_names(module)]


def tied_modules(model: nn.Module) -> Iterable[list[nn.Module]]:
    """The groups of modules that have the same matrices, which no other module holds."""
    holders_by_id = holders_of_weights(model)
    for key, holders in holders_by_id.items():
        if any(isinstance(module, torch.jit.ScriptModule) for module in holders):
            continue
        ids = matrix_ids(holders[0])
        is_whole = all(holders_by_id.get(each) == holders for each in ids)
        if ids[:1] == [key] and is_whole and all(matrix_ids(m) == ids for m in holders):
            yield holders


def _beside_experts(model: nn.Module) -> Iterator[tuple[nn.Module, int]]:
    """Each sibling of experts that is no foreign layer itself, with the number of those experts."""
    for parent in model.modules():
        layers = {child: foreign_layer(base_layer(child)) for child in parent.children()}
        for child, layer in layers.items():
            if layer is not None and layer.is_experts:
                count = len(getattr(base_layer(child), layer.matrices[0]))
                yield from ((other, count) for other in layers if layers[other] is None)


def float_routers(model: nn.Module) -> set[nn.Module]:
    """The siblings of experts that are not plain linear layers. They stay in float."""
    return {module for module, _ in _beside_experts(model) if type(module) is not nn.Linear}


def linear_routers(model: nn.Module) -> set[nn.Module]:
    """The linear layers that score experts. int4's error would change which experts they pick."""
    routers: set[nn.Module] = set()
    for module, count in _beside_experts(model):
        linears = [part for part in module.modules() if isinstance(part, nn.Linear)]
        # LongCat's router also scores experts that have no weights, at most as many again.
        if linears and count <= linears[-1].out_features <= 2 * count:
            routers.update(linears)
    return routers


def custom_adapters(model: nn.Module) -> set[nn.Module]:
    """Hand-written adapters: modules with trainable matrices, in a model with a frozen layer."""
    layers = {m for m in model.modules() if isinstance(m, nn.Linear) or is_transposed_linear(m)}
    if all(p.requires_grad for m in layers for p in m.parameters(recurse=False)):
        return set()
    return {
        module
        for module in set(model.modules()) - layers
        if not isinstance(module, nn.Embedding)
        and any(p.requires_grad and p.dim() == 2 for p in module.parameters(recurse=False))
        and foreign_layer(module) is None
    }
