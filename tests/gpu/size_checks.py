"""Tensors of more than 2**31 elements, of which only the last row is filled and compared.

The interpreter runs only the last program, so the host never has to back the rest with memory.
"""

import pytest
import torch
from gpu.harness import DEVICE, INTERPRETED, OPS

from opdeck import get_accelerator
from opdeck._utils.tensors import tensors_in
from opdeck.ops.embedding.layout import NO_REMAPPING, EmbeddingTable, lay_out, table_starts
from opdeck.ops.linear.compact_samples import random_weight
from opdeck.ops.linear.packings.layout import Layout
from opdeck.ops.linear.packings.planes import shapes_of
from opdeck.ops.linear.packings.schemes import SCHEMES

WIDTH = 2048
ROWS = 2**31 // WIDTH + 1
HALF = torch.bfloat16


@pytest.fixture(autouse=True)
def room(harness):
    torch.manual_seed(0)
    if INTERPRETED:
        harness.interpreter.only_last_program = True
    elif get_accelerator().available_memory() < 32 * 2**30:
        pytest.skip("needs 32 GiB on the device")


def tall(width=WIDTH, dtype=HALF, rows=ROWS):
    tensor = torch.empty(rows, width, dtype=dtype, device=DEVICE)
    tensor[-1] = torch.rand(width) if dtype.is_floating_point else torch.randint(60, (width,))
    return tensor


def last_rows(value):
    if isinstance(value, (list, tuple)):
        return [last_rows(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    return value[-1:].to("cpu", copy=True) if value.dim() else value.to("cpu", copy=True)


def compare(harness, op, operator, *args):
    expected = OPS[op].kernel_operators[operator].reference(*(small := last_rows(args)))
    actual = harness.kernel(op).functions[operator](*args)
    torch.testing.assert_close(last_rows(tensors_in([actual, args])), tensors_in([expected, small]))


def test_norm(harness):
    x = tall()
    compare(harness, "norm", "add_norm_forward", x, x, None, None, 1e-5, False)
    statistic = tall(1, torch.float32)[:, 0]
    compare(harness, "norm", "norm_backward", x, None, x, statistic, statistic, None, 1, False)


def test_quantizer(harness):
    x, step = tall(), tall(WIDTH // 128, torch.float32)
    compare(harness, "quantizer", "quantize", x, None, 8, 128, False)
    compare(harness, "quantizer", "fake_quantize_", x, None, 4, 128, True)
    codes = tall(dtype=torch.uint8)
    compare(harness, "quantizer", "dequantize", codes, step, None, 8, 128, WIDTH, True, HALF)


def test_adam(harness):
    lists = [[tall()] for _ in range(4)]
    options = (0.1, 0.9, 0.999, 1e-8, 0.0, True, False, True, False)
    steps = [torch.zeros((), device=DEVICE)]
    compare(harness, "adam", "adam_", *lists, [], [], steps, None, None, None, *options)


def test_activation(harness):
    compare(harness, "activation", "gated_silu", tall(1024, rows=2**22 + 1))


def test_rotary(harness):
    qkv, angles = tall(3 * WIDTH)[:, None], torch.ones(1, 1, WIDTH, device=DEVICE)
    value = harness.kernel("rotary").functions["split_rotary"](qkv, angles, angles, 1, 1)[2]
    assert torch.equal(value[-1, 0], qkv[-1, :, -WIDTH:])


def test_attention(harness):
    cache = tall(4096, rows=2**19 + 1).view(-1, 1, 32, 128)
    compare(harness, "attention", "decode_attention", cache[:, :, :1], cache, cache, None, 0.1)


def test_paged_attention(harness):
    pages = tall(4096, rows=2**19 + 1).view(-1, 1, 32, 128)
    new = torch.rand(1, 1, 1, 128, device=DEVICE).to(HALF)
    table, start, slot = torch.tensor([2**19, 31, 2**24 + 31], device=DEVICE).view(3, 1, 1)
    functions = harness.kernel("paged_attention").functions
    functions["write_pages_"](pages, pages, new, new, slot)
    y = functions["paged_attention"](new, pages, pages, table, start, start + 1, 0.1, 0.0, None)
    assert torch.equal(pages[-1, 0, -1], new[0, 0, 0]) and torch.equal(y, new[0])


def test_embedding(harness):
    table = EmbeddingTable(2**25 + 1, 64, 16)
    weights = torch.empty(table_starts([table])[-1], dtype=torch.uint8, device=DEVICE)
    row = torch.rand(64, device=DEVICE).half()
    weights[2**32 : 2**32 + 128] = row.view(torch.uint8)
    layout, indices, offsets = (
        torch.tensor(values, device=DEVICE)
        for values in (lay_out([table], [0], [NO_REMAPPING]), [2**25], [0, 1])
    )
    args = (weights, layout, None, indices.int(), offsets.int(), None, None, 0, 64, 64, row.dtype)
    assert torch.equal(harness.kernel("embedding").functions["embedding_lookup"](*args)[0], row)


def test_linear(harness):
    layout = Layout(2**23 + 16, 1024, 8, 1024)  # 2**31 words
    tiles, _, size = layout.shape
    weight = tall(size, torch.uint8, tiles)[:, None]
    x = torch.rand(1, 1024, device=DEVICE)
    y = harness.kernel("linear").functions["quantized_linear"](x, weight, None, *layout)
    reference = OPS["linear"].kernel_operators["quantized_linear"].reference
    expected = reference(x.cpu(), last_rows(weight), None, 16, *layout[1:])
    torch.testing.assert_close(y[:, -16:].cpu(), expected, atol=0, rtol=1e-4)


def test_linear_on_planes(harness):
    layout = Layout(2**22 + 16, 1024, 8, 1024)  # 2**31 words
    (tiles, runs, size), _ = shapes_of(layout)
    words = tall(runs * size, torch.int16, tiles).view(tiles, runs, size)
    grid = tall(16, torch.float32, tiles).view(tiles, 1, 16, 1)
    x = torch.rand(1, 1024, device=DEVICE)
    y = harness.kernel("linear").functions["planar_linear"](x, words, grid, None, *layout)
    reference = OPS["linear"].kernel_operators["planar_linear"].reference
    expected = reference(x.cpu(), *last_rows([words, grid]), None, 16, *layout[1:])
    torch.testing.assert_close(y[:, -16:].cpu(), expected, atol=0, rtol=1e-4)


def test_compact_rows(harness):
    scheme, layout = SCHEMES["signed, float16"], Layout(16, 128, 8, 32)
    last = random_weight(torch.Generator().manual_seed(0), layout, scheme)
    weight = tall(last.shape[1], torch.uint8, tiles := 2**22)  # over 2**31 words
    weight[-1:], format = last, (*layout[1:], *map(int, scheme))
    indices = torch.tensor([16 * tiles - 1], device=DEVICE)
    y = harness.kernel("linear").functions["compact_rows"](
        weight, indices, HALF, 16 * tiles, *format
    )
    reference = OPS["linear"].kernel_operators["compact_rows"].reference
    assert torch.equal(y.cpu(), reference(last, torch.tensor([15]), HALF, 16, *format))
