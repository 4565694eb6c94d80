"""A shorter forward pass for a quantized encoder's layer, which can leave out the padding."""

from typing import Any

from torch import Tensor, nn

from opdeck._utils.methods import has_own_forward
from opdeck.inject.attention import attend
from opdeck.inject.families.registry import family_of
from opdeck.inject.padding import Unpadded
from opdeck.integrations.transformers.obstacles import has_active_hooks
from opdeck.op_builder.selection.dispatch import has_kernel
from opdeck.ops.activation import gelu
from opdeck.ops.norm import NormBuilder, add_layer_norm

from .attention import uses_sdpa
from .fused_block import FusedBlock, in_pieces, is_unpatched


class FusedEncoderLayer(FusedBlock):
    def fused(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *by_position: Any,
        opdeck_unpadded: Unpadded | None = None,
        **kwargs: Any,
    ) -> Tensor | None:
        layer, x, unpadded = self.module, hidden_states, opdeck_unpadded
        family, part = family_of(type(layer)), layer.get_submodule
        if family is None or (block := family.encoder_layer) is None:
            return None
        kwargs.pop("position_ids", None)
        _, *children = layer.modules()
        if not (all(map(is_off, (*by_position, *kwargs.values()))) and _can_bypass(children)):
            return None
        attention, activation = part(block.attention), part(block.activation)
        if attention.is_causal or not uses_sdpa(attention.config):
            return None
        first, second = map(part, block.norms)
        x = unpadded.pack(x) if unpadded else x
        layers = tuple(map(attention.get_submodule, block.projections))
        if (qkv := self.project(first(x) if block.norms_first else x, layers)) is None:
            return None
        qkv, mask = (unpadded.unpack(qkv), unpadded.mask) if unpadded else (qkv, attention_mask)
        heads = qkv.unflatten(2, (3, -1, getattr(attention, block.head_size)))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = attend(query, key, value, mask, attention.scaling, False)
        y = part(block.output)(unpadded.pack(attended) if unpadded else attended)
        normed, x = _add_and_normalize(y, x, second if block.norms_first else first)
        is_gelu = getattr(activation, "act", None) is nn.functional.gelu and y.is_cpu
        up, activate, down = part(block.up), gelu if is_gelu else activation, part(block.down)
        y = in_pieces(lambda rows: down(activate(up(rows))), normed)
        assert y is not None
        y = y.add_(x) if block.norms_first else _add_and_normalize(y, normed, second)[0]
        return unpadded.unpack(y) if unpadded else y


def _can_bypass(modules: list[nn.Module]) -> bool:
    return all(
        is_unpatched(type(module))
        and not (module.training or module._forward_pre_hooks or has_own_forward(module))
        and not (module._forward_hooks and has_active_hooks(module))
        for module in modules
    )


def _add_and_normalize(x: Tensor, residual: Tensor, norm: nn.LayerNorm) -> tuple[Tensor, Tensor]:
    if has_kernel(NormBuilder, "add_norm", x.device.type):
        return add_layer_norm(x, residual, norm.weight, norm.bias, norm.eps)
    total = x + residual
    return norm(total), total


def is_off(value: object) -> bool:
    return value is None or value is False
