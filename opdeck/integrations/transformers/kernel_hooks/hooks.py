"""The hooks that opdeck serves, and the replacements that it tries for each."""

from dataclasses import dataclass, replace

from opdeck.op_builder import OpBuilder, Operator
from opdeck.ops.activation.operators import ActivationBuilder, bias_activation
from opdeck.ops.norm.operators import NormBuilder, norm
from opdeck.ops.rotary.operators import RotaryBuilder, rotate

from . import replacements


@dataclass(frozen=True)
class Hook:
    """One kernel hook, and the op that serves it.

    Attributes:
        parameters: The parameter names of the hooked code.
        for_gradient: The operators that need a kernel when gradients are on.
        candidates: The replacements to try, in order.
        pointwise: The input's width does not matter, so one trial serves all widths.
        is_one_kernel: The hooked code is a single torch kernel, which opdeck's beats only on the
            CPU.
    """

    parameters: tuple[str, ...]
    builder: type[OpBuilder]
    operator: Operator
    for_gradient: tuple[str, ...]
    candidates: tuple[replacements.Replacement, ...]
    pointwise: bool = False
    is_one_kernel: bool = False


def _norm(parameters: tuple[str, ...], *tried: replacements.Replacement) -> Hook:
    return Hook(parameters, NormBuilder, norm, ("norm_forward", "norm_backward"), tried)


_TANH_GELU = Hook(
    ("input",),
    ActivationBuilder,
    bias_activation,
    (bias_activation.name,),
    (replacements.tanh_gelu,),
    pointwise=True,
)
ROTARY = "rotary_pos_emb"
HOOKS = {
    "RMSNorm": _norm(("hidden_states",), replacements.rms_norm, replacements.zero_centered_norm),
    "RMSNormZeroCentered": _norm(("hidden_states",), replacements.zero_centered_norm),
    "RMSNormGated": _norm(
        ("hidden_states", "gate"), replacements.silu_gated_norm, replacements.sigmoid_gated_norm
    ),
    ROTARY: Hook(
        ("q", "k", "cos", "sin", "unsqueeze_dim"),
        RotaryBuilder,
        rotate,
        (rotate.name,),
        (replacements.rotary,),
    ),
    "NewGELU": _TANH_GELU,
    "FastGELU": _TANH_GELU,
    "GeluTanh": replace(_TANH_GELU, is_one_kernel=True),
}
# opdeck has these too, but each is one kernel of torch's, which takes about as long as ours.
NO_FASTER = ("SiLU", "GeLU")
AS_FAST = "torch's kernel is as fast"
