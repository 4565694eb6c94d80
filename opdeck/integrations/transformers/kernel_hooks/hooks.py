"""The hooks that opdeck serves, and the formulas that it tries for each."""

from dataclasses import dataclass

from opdeck.op_builder import OpBuilder, Operator
from opdeck.ops.activation.operators import ActivationBuilder, bias_activation
from opdeck.ops.norm.operators import NormBuilder, norm
from opdeck.ops.rotary.operators import RotaryBuilder, rotate

from . import formulas


@dataclass(frozen=True)
class Hook:
    """`parameters` are those of the hooked code, and `for_gradient` the operators of training.

    - `pointwise`: the input's width means nothing, and a compiler fuses the code into its
      neighbours.
    - `host_only`: the code is one kernel of torch's, which ours outruns only on the CPU.
    """

    parameters: tuple[str, ...]
    builder: type[OpBuilder]
    operator: Operator
    for_gradient: tuple[str, ...]
    formulas: tuple[formulas.Formula, ...]
    pointwise: bool = False
    host_only: bool = False


def _norm(parameters: tuple[str, ...], *tried: formulas.Formula) -> Hook:
    return Hook(parameters, NormBuilder, norm, ("norm_forward", "norm_backward"), tried)


def _tanh_gelu(*, host_only: bool) -> Hook:
    operators, tried = (bias_activation.name,), (formulas.tanh_gelu,)
    return Hook(("input",), ActivationBuilder, bias_activation, operators, tried, True, host_only)


ROTARY = "rotary_pos_emb"
HOOKS = {
    "RMSNorm": _norm(("hidden_states",), formulas.rms_norm, formulas.zero_centered_norm),
    "RMSNormZeroCentered": _norm(("hidden_states",), formulas.zero_centered_norm),
    "RMSNormGated": _norm(
        ("hidden_states", "gate"), formulas.silu_gated_norm, formulas.sigmoid_gated_norm
    ),
    ROTARY: Hook(
        ("q", "k", "cos", "sin", "unsqueeze_dim"),
        RotaryBuilder,
        rotate,
        (rotate.name,),
        (formulas.rotary,),
    ),
    "NewGELU": _tanh_gelu(host_only=False),
    "FastGELU": _tanh_gelu(host_only=False),
    "GeluTanh": _tanh_gelu(host_only=True),
}
# opdeck has these too, but each is one kernel of torch's, which takes about as long as ours.
NO_FASTER = ("SiLU", "GeLU")
