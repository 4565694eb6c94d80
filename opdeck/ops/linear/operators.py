"""The linear op's operators, for each packing: tiles, compact tiles, planes and rows."""

from functools import partial

import torch

from opdeck.op_builder import OpBuilder, Operator
from opdeck.op_builder.contract.composite import Composite

from . import checks, gradients, reference, rows, widened

_FORMAT = "int in_features, int bits, int group_size"
_LAYOUT = f"int out_features, {_FORMAT}"


def _autocast_dtype(device_type: str, *args: object) -> torch.dtype:
    return torch.get_autocast_dtype(device_type)


# On tiles.
transposed_linear = Operator(
    f"transposed_linear(Tensor grad, Tensor weight, {_LAYOUT}) -> Tensor",
    outputs=checks.transposed_linear,
    reference=reference.transposed_linear,
)
weight_rows = Operator(
    f"weight_rows(Tensor weight, Tensor indices, ScalarType dtype, {_LAYOUT}) -> Tensor",
    outputs=checks.weight_rows,
    reference=reference.weight_rows,
    replayable=True,
)
_through_tiles = partial(gradients.through_tiles, transposed_linear, weight_rows)
quantized_linear = Operator(
    f"quantized_linear(Tensor x, Tensor weight, Tensor? bias, {_LAYOUT}) -> Tensor",
    outputs=checks.quantized_linear,
    reference=reference.quantized_linear,
    saves=("weight",),
    backward=partial(gradients.of_linear, _through_tiles),
    autocast=_autocast_dtype,
    replayable=True,
)
quantized_linears = Operator(
    "quantized_linears(Tensor x, Tensor[] weights, Tensor[] biases, int[] out_features,"
    f" {_FORMAT}) -> Tensor",
    outputs=checks.quantized_linears,
    reference=reference.quantized_linears,
    replayable=True,
)
expert_linear = Operator(
    f"expert_linear(Tensor x, Tensor weight, Tensor choices, {_LAYOUT}) -> Tensor",
    outputs=checks.expert_linear,
    reference=reference.expert_linear,
    backward=partial(gradients.of_experts, _through_tiles),
    autocast=_autocast_dtype,
    replayable=True,
)

# The same operators on compact tiles. `levels` and `scales` name the scheme, as in schemes.py.
_COMPACT = f"{_LAYOUT}, int levels, int scales"
compact_transposed = Operator(
    f"compact_transposed(Tensor grad, Tensor weight, {_COMPACT}) -> Tensor",
    outputs=checks.compact_transposed,
    reference=reference.compact_transposed,
)
compact_rows = Operator(
    f"compact_rows(Tensor weight, Tensor indices, ScalarType dtype, {_COMPACT}) -> Tensor",
    outputs=checks.compact_rows,
    reference=reference.compact_rows,
    replayable=True,
)
_through_compact = partial(gradients.through_compact, compact_transposed, compact_rows)
compact_linear = Operator(
    f"compact_linear(Tensor x, Tensor weight, Tensor? bias, {_COMPACT}) -> Tensor",
    outputs=checks.compact_linear,
    reference=reference.compact_linear,
    saves=("weight",),
    backward=partial(gradients.of_linear, _through_compact),
    autocast=_autocast_dtype,
    replayable=True,
)
_SEVERAL_COMPACT = (
    "Tensor x, Tensor[] weights, Tensor[] biases, int[] out_features, int in_features,"
    " int[] bits, int[] group_sizes, int[] levels, int[] scales"
)
compact_linears = Operator(
    f"compact_linears({_SEVERAL_COMPACT}) -> Tensor",
    outputs=checks.compact_linears,
    reference=reference.compact_linears,
    replayable=True,
)
compact_experts = Operator(
    f"compact_experts(Tensor x, Tensor weight, Tensor choices, {_COMPACT}) -> Tensor",
    outputs=checks.compact_experts,
    reference=reference.compact_experts,
    backward=partial(gradients.of_experts, _through_compact),
    autocast=_autocast_dtype,
    replayable=True,
)

# The same for a GPU. Like those on planes, they take a 16-bit input as it is.
compact_device_linear = Operator(
    f"compact_device_linear(Tensor x, Tensor weight, Tensor? bias, {_COMPACT}) -> Tensor",
    outputs=checks.compact_linear,
    reference=reference.compact_device_linear,
    saves=("weight",),
    backward=partial(gradients.of_linear, _through_compact),
    autocast=_autocast_dtype,
    device_only=True,
)
compact_device_linears = Operator(
    f"compact_device_linears({_SEVERAL_COMPACT}) -> Tensor",
    outputs=checks.compact_linears,
    reference=reference.compact_device_linears,
    device_only=True,
)
compact_device_experts = Operator(
    f"compact_device_experts(Tensor x, Tensor weight, Tensor choices, {_COMPACT}) -> Tensor",
    outputs=checks.compact_experts,
    reference=reference.compact_device_experts,
    backward=partial(gradients.of_experts, _through_compact),
    autocast=_autocast_dtype,
    device_only=True,
)

# The same operators on planes.
planar_rows = Operator(
    f"planar_rows(Tensor weight, Tensor grid, Tensor indices, ScalarType dtype, {_LAYOUT})"
    " -> Tensor",
    outputs=checks.planar_rows,
    reference=reference.planar_rows,
    device_only=True,
)
_through_planes = partial(gradients.through_rows, planar_rows)
planar_linear = Operator(
    f"planar_linear(Tensor x, Tensor weight, Tensor grid, Tensor? bias, {_LAYOUT}) -> Tensor",
    outputs=checks.planar_linear,
    reference=reference.planar_linear,
    saves=("weight", "grid"),
    backward=partial(gradients.of_linear, _through_planes),
    autocast=_autocast_dtype,
    device_only=True,
)
planar_linears = Operator(
    "planar_linears(Tensor x, Tensor[] weights, Tensor[] grids, Tensor[] biases,"
    f" int[] out_features, {_FORMAT}) -> Tensor",
    outputs=checks.planar_linears,
    reference=reference.planar_linears,
    device_only=True,
)
planar_experts = Operator(
    f"planar_experts(Tensor x, Tensor weight, Tensor grid, Tensor choices, {_LAYOUT}) -> Tensor",
    outputs=checks.planar_experts,
    reference=reference.planar_experts,
    backward=partial(gradients.of_experts, _through_planes),
    autocast=_autocast_dtype,
    device_only=True,
)

# On rows, for a device with no kernel of ours.
linear_on_rows = Composite(
    f"linear_on_rows(Tensor x, Tensor weight, Tensor grid, Tensor? bias, {_LAYOUT}) -> Tensor",
    outputs=checks.linear_on_rows,
    reference=rows.linear,
    saves=("weight", "grid"),
    backward=partial(gradients.of_linear, partial(gradients.through_rows, rows.read)),
    autocast=_autocast_dtype,
)
prepared_linear = Composite(
    "prepared_linear(Tensor x, Tensor weight, Tensor grid, Tensor numbers, Tensor? bias,"
    f" {_LAYOUT}) -> Tensor",
    outputs=checks.prepared_linear,
    reference=rows.unpacking_prepared_linear,
    function=rows.prepared_linear,
    saves=("weight", "grid"),
    backward=partial(gradients.of_linear, partial(gradients.through_rows, rows.read_prepared)),
    autocast=_autocast_dtype,
)
widened_linear = Composite(
    "widened_linear(Tensor x, Tensor weight, Tensor numbers, Tensor grid, Tensor units,"
    f" Tensor? bias, {_COMPACT}) -> Tensor",
    outputs=checks.widened_linear,
    reference=widened.unpacking_linear,
    function=widened.linear,
    saves=("weight", "grid", "units"),
    backward=partial(
        gradients.of_linear, partial(gradients.through_widened, widened.read_prepared)
    ),
    autocast=_autocast_dtype,
)


class LinearBuilder(OpBuilder):
    """Builds `quantized_linear`, and every product with an `opdeck.nn.QuantizedWeight`.

    The operator `quantized_linears` applies several weights to one input and concatenates the
    results; its `biases` are all there or all absent. `weight_rows` dequantizes chosen rows.
    `transposed_linear` is `grad @ weight`, with nothing rounded. `expert_linear` applies to each
    token the matrices of a stack that its row of `choices` names.
    """

    NAME = "linear"
    sources = ("cpu/kernel.cpp",)
    operators = (
        *(quantized_linear, quantized_linears, weight_rows, transposed_linear, expert_linear),
        *(compact_linear, compact_linears, compact_rows, compact_transposed, compact_experts),
        *(compact_device_linear, compact_device_linears, compact_device_experts),
        *(planar_linear, planar_linears, planar_rows, planar_experts),
        *(linear_on_rows, prepared_linear, widened_linear),
    )
