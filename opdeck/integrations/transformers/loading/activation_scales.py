"""AWQ divides the activation of an MLP with no gate by a vector, stored as `act.scales`."""

from torch import Tensor, nn

from opdeck.inject.families.registry import DOWN_PROJECTIONS
from opdeck.nn import QuantizedWeight
from opdeck.ops.linear.packings.schemes import SCHEMES
from opdeck.quantization.weight import from_matrix

from .inventory import Inventory

_ACTIVATIONS = ("act", "act_fn", "activation_fn", "gelu_impl")
_DOWN_PROJECTIONS = (*DOWN_PROJECTIONS, "fc_out")  # GPT-J has no family of its own


def take_divisors(inventory: Inventory) -> dict[str, Tensor]:
    """The stored activation scales, by the name of the weight that consumes the activation.

    Scales for which no such weight is found stay among the inventory's left-over tensors.
    """
    readers = {}
    for name, stored in inventory.left_over.items():
        if not stored.endswith(tuple(f".{activation}.scales" for activation in _ACTIVATIONS)):
            continue
        # An activation may be a plain function, so the search begins at its MLP.
        path, mlp = inventory.owner_of(name.rpartition(".")[0])
        layers = {n: m for n, m in mlp.named_children() if next(m.parameters(), None) is not None}
        down = [n for n in layers if n in _DOWN_PROJECTIONS]
        if len(down) == 1 and all(isinstance(layer, nn.Linear) for layer in layers.values()):
            readers[name] = f"{path}.{down[0]}.weight"
    divisors = {}
    for name, scales in inventory.take(readers).items():
        if not (scales.isfinite() & (scales != 0)).all():
            raise ValueError(f"the act.scales of {readers[name]} have a zero, a NaN or an infinity")
        if (scales != 1).any():
            divisors[readers[name]] = scales.float().flatten()
    return divisors


def divided(weight: Tensor, divisor: Tensor) -> Tensor:
    """`weight / divisor`. A compact weight keeps its codes and divides its input instead.

    Any other quantized weight, such as one whose groups are not 16 or a multiple of 32, becomes
    float.
    """
    if len(divisor) != weight.shape[1]:
        raise ValueError(
            f"it has {weight.shape[1]} inputs, and their activation has {len(divisor)} scales"
        )
    divisor = divisor.to(weight.device)
    if not isinstance(weight, QuantizedWeight):
        return weight / divisor
    if (matrix := weight.matrix.unprepared()).packing not in SCHEMES:
        return weight.dequantize() / divisor
    return from_matrix(matrix.with_columns("divisor", divisor), weight.dtype)
