"""Makes a model's quantized decoders batch-invariant: a token gets the same bits in any batch."""

from collections.abc import Iterator

from torch import nn

from opdeck.inject.batch_invariant.forward import add_invariant_forwards, needs_invariant_mode
from opdeck.inject.methods import pickled_as

from .attachment import has_quantized_weights, pretrained_models
from .release import is_too_old


def make_batch_invariant(model: nn.Module) -> None:
    """Install the batch-invariant forwards. Call it again after layers have become float."""
    if is_too_old():
        return
    for part in pretrained_models(model):
        is_decoder = part.can_generate() and not part.config.is_encoder_decoder
        if is_decoder and has_quantized_weights(part):
            _make_invariant(part)


def _make_invariant(decoder: nn.Module) -> None:
    from .fusion.fused_block import BatchInvariantBlock, FusedBlock  # which imports transformers

    modules = list(_text_parts(decoder))
    add_invariant_forwards(modules)
    for module in modules:
        if type(vars(module).get("forward")) is FusedBlock and needs_invariant_mode(module):
            BatchInvariantBlock(module).install()
    if AfterLoading not in map(type, decoder._load_state_dict_post_hooks.values()):
        decoder.register_load_state_dict_post_hook(AfterLoading())


class AfterLoading:
    """A post-hook, since `load_state_dict` may turn quantized layers back into float ones."""

    ROLE = "after_loading"  # in pickles

    def __call__(self, model: nn.Module, incompatible_keys: object) -> None:
        make_batch_invariant(model)

    def __reduce__(self) -> tuple[object, ...]:
        return pickled_as(self.ROLE)


def _text_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The submodules, without the vision and audio towers, which a text batch never runs."""
    for child in module.children():
        if getattr(child, "main_input_name", "input_ids") == "input_ids":
            yield child
            yield from _text_parts(child)
