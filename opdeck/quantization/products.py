"""Matrix products and embedding lookups on a quantized weight, which call the kernels directly."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from opdeck._utils.tensors import HALF_TYPES
from opdeck._utils.torch_internals import is_any_autocast_enabled, is_transformed
from opdeck.ops.linear import widened
from opdeck.ops.linear.packings import planes
from opdeck.ops.linear.packings.layout import BLOCK, Layout
from opdeck.ops.linear.packings.packed_products import bytes_of_stack
from opdeck.ops.linear.routing import by_experts, checked_rows, in_batched_blocks
from opdeck.ops.linear.rows import MOST_UNPACKED, grid_for, to_floats
from opdeck.ops.per_token_linear.operators import per_token_linear, takes
from opdeck.ops.quantizer import fake_quantize

from .packed_tensor import PackedTensor, has_codes, parts_of
from .packings.fallbacks import FALLBACKS
from .packings.matrix import FLOAT, PREPARED
from .packings.registry import COMPACT, READERS

# A large input is multiplied in about this many chunks, of at least this many rows. In one piece,
# the two products would triple the memory of the logits.
_PIECES, _LEAST_ROWS = 64, 24
# torch's packed matmul takes one expert per call. More experts than this are unpacked together.
_MOST_PRODUCTS = 16
# A narrower row has too few values to fit a scale to, and too many of them become outliers.
_NARROWEST_PER_TOKEN = 256


def multiply(x: Tensor, weight: PackedTensor, bias: Tensor | None) -> Tensor:
    if weight.packing == FLOAT:
        return F.linear(x, weight, bias)
    return READERS[weight.packing].linear(x, *parts_of(weight), bias, *weight.code_layout)


def suits_per_token(layout: Layout) -> bool:
    """Whether the per-token kernel supports this layout."""
    _, width, bits, group_size = layout
    return bits == 8 and width >= _NARROWEST_PER_TOKEN and takes(width, group_size)


def multiply_per_token(x: Tensor, weight: PackedTensor, bias: Tensor | None) -> Tensor:
    """An encoder's product. On the CPU, `x` is rounded with one scale per token, which is faster.

    The scale fits the bulk of a token's values. The few that then lie beyond int8 are multiplied
    separately, so none is clipped, and no token depends on the rest of its batch.
    """
    if weight.packing == "tiles" and x.is_cpu and suits_per_token(layout := weight.code_layout):
        return per_token_linear(x, weight.packed, bias, *layout[:2], layout.group_size)
    return multiply(x, weight, bias)


def multiply_precisely(x: Tensor, weight: PackedTensor, bias: Tensor | None) -> Tensor:
    """An output head's product, which keeps the precision of its input.

    A few of GPT-2's last hidden values are hundreds of times the others, so rounding a block to
    int8 would erase their neighbours. That alone moves its perplexity by up to 8%.
    """
    if is_any_autocast_enabled() or not (weight.packing == "tiles" or _rounds(x, weight)):
        return multiply(x, weight, bias)
    rows = x.shape[:-1].numel()
    if torch.compiler.is_compiling() or is_transformed() or rows <= _LEAST_ROWS:
        return _with_remainder(x, weight, bias)
    if torch.is_grad_enabled():  # for the autograd graph; the values are overwritten below
        y = multiply(x, weight, bias)
    else:
        y = x.new_empty(*x.shape[:-1], weight.code_layout.out_features)
    step = max(rows // _PIECES, _LEAST_ROWS)
    pieces = (t.detach().flatten(0, -2).split(step) for t in (x, y))
    with torch.no_grad():
        for piece, into in zip(*pieces, strict=True):
            into.copy_(_with_remainder(piece, weight, bias))
    return y


def _rounds(x: Tensor, weight: PackedTensor) -> bool:
    """Whether their product rounds `x` to int8."""
    packing = _container_of(weight)
    if packing == "planes" or (packing in COMPACT and not x.is_cpu):
        return x.dtype not in HALF_TYPES
    return x.is_cpu if packing == "rows" else packing not in PREPARED


def _container_of(weight: PackedTensor) -> str:
    return FALLBACKS[weight.packing].container if weight.packing in FALLBACKS else weight.packing


def _with_remainder(x: Tensor, weight: PackedTensor, bias: Tensor | None) -> Tensor:
    """Multiply both the input and its rounding error, in one pass over the weight."""
    wide, layout = x.float(), weight.code_layout
    if weight.packing in COMPACT or planes.takes(layout):
        rounded = fake_quantize(wide, 8, BLOCK)
    else:  # the blocks start anew with each group
        rounded = layout.from_groups(fake_quantize(layout.to_groups(wide), 8, BLOCK))
    coarse, fine = multiply(torch.stack([wide, wide - rounded]), weight, None)
    y = coarse + fine
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def multiply_by_experts(x: Tensor, stack: Tensor, choices: Tensor) -> Tensor:
    """Multiply each token by its chosen experts, giving `[tokens, choices, out_features]`.

    The stack is a float tensor while peft adds an adapter to it.
    """
    if not has_codes(stack):

        def product(rows: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
            return F.linear(rows, pick(stack))

        return by_experts(x, choices, stack.shape[0], stack.shape[1], product)
    reader, parts, layout = READERS[stack.packing], parts_of(stack), stack.code_layout
    if reader.experts:
        return reader.experts(x, *parts, choices, *layout)
    needs_grad = x.requires_grad and torch.is_grad_enabled()
    if choices.numel() and not (x.is_cpu or needs_grad):
        return _multiply_on_device(x, stack, choices)

    def on_codes(rows: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
        return reader.linear(rows, *map(pick, parts), None, *layout)

    return by_experts(x, choices, len(stack.packed), layout.out_features, on_codes)


def _multiply_on_device(x: Tensor, stack: PackedTensor, choices: Tensor) -> Tensor:
    """The experts' product in a number of kernel launches that does not grow with the tokens."""
    experts, (height, width, *_) = len(stack.packed), stack.code_layout
    if choices.numel() > 2 * experts:  # sorting them then reads fewer matrices
        return in_batched_blocks(x, choices, experts, height, partial(_multiply_blocks, stack))
    chosen, is_bad = checked_rows(choices, experts)
    inputs = x.expand(-1, choices.shape[1], -1).reshape(len(chosen), 1, width)
    y = _multiply_blocks(stack, inputs, chosen)
    return y.masked_fill(is_bad[:, None], torch.nan).unflatten(0, choices.shape)


def _multiply_blocks(stack: PackedTensor, blocks: Tensor, experts: Tensor) -> Tensor:
    """Gather each block's matrix on the device, since reading its index would synchronize."""
    layout, linear = stack.code_layout, READERS[stack.packing].linear
    at_once = max(MOST_UNPACKED // (layout.out_features * layout.in_features), 1)
    has_columns = stack.packing in FALLBACKS and FALLBACKS[stack.packing].column_parts
    is_batched = at_once > 1 and _container_of(stack) in ("rows", "prepared") and not has_columns
    # It is laid out for torch's packed matmul.
    if _container_of(stack) == "prepared" and stack.numbers.dim() < 4:
        is_batched = is_batched and len(blocks) > _MOST_PRODUCTS
    results = []
    for first in range(0, len(blocks), at_once):  # a lazy device may abort on indices from `split`
        inputs, chosen = blocks[first : first + at_once], experts[first : first + at_once]
        if is_batched:
            results.append((inputs @ _unpacked(stack, chosen, inputs.dtype).mT).flatten(0, 1))
            continue
        parts = [part.index_select(0, chosen) for part in parts_of(stack)]
        for operands in zip(inputs, *parts, strict=True):
            results.append(linear(*operands, None, *layout))
    return results[0] if len(results) == 1 else torch.cat(results)


def _unpacked(stack: PackedTensor, chosen: Tensor, dtype: torch.dtype) -> Tensor:
    if fallback := FALLBACKS.get(stack.packing):
        parts = (stack.packed, stack.numbers, stack.scales, stack.units)
        return widened.floats_of_experts(*parts, chosen, dtype, stack.code_layout, fallback.scheme)
    codes, grid = stack.packed.index_select(0, chosen), stack.grid
    if stack.packing == "prepared":
        codes = bytes_of_stack(codes, stack.code_layout)
        grid = grid_for(dtype, grid, stack.numbers)
    return to_floats(codes, grid.index_select(0, chosen), dtype, stack.code_layout)


def look_up(weight: PackedTensor, indices: Tensor) -> Tensor:
    """The float values of the given rows, as `F.embedding` returns them."""
    read = READERS[weight.packing].rows
    return read(*parts_of(weight), indices, weight.dtype, *weight.code_layout)
