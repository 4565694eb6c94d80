"""Building the module, and what torch does to modules."""

import copy
import io
import json
import pickle

import pytest
import torch
from support import run_python
from torch import nn, tensor
from torch.testing import assert_close

from opdeck import ops
from opdeck.cli import main
from opdeck.nn import TableBatchedEmbedding


def mixed_module(**options):
    tables = [(9, 5, 2), (8, 16, 8), (7, 3, 16), (6, 4, 32)]
    maps = [tensor([8, -1, 0]), None, None, None]
    return TableBatchedEmbedding(tables, index_remapping=maps, **options).fill_random()


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_quantizing_is_within_half_a_step(bits, dtype):
    table = torch.randn(37, 9000, generator=torch.Generator().manual_seed(0)).to(dtype).T
    step = (table.double().amax(1) - table.double().amin(1))[:, None] / (2**bits - 1)
    module = TableBatchedEmbedding.from_float([table], bits)
    # The scale and the bias are rounded to fp16.
    assert ((module.dequantize(0) - table).abs() <= step * (0.5 + 2**-11)).all()
    rows = ops.quantize_embedding_rows(table, bits)
    assert torch.equal(rows, module.quantized_rows(0))
    assert torch.equal(ops.dequantize_embedding_rows(rows, 37, bits), module.dequantize(0))


@pytest.mark.parametrize("bits", [2, 4, 8, 16, 32])
def test_constant_rows_come_back(bits):
    table = tensor([[0.0], [9.0], [-9.0]]).expand(3, 5)
    assert torch.equal(TableBatchedEmbedding.from_float([table], bits).dequantize(0), table)


def test_quantizing_makes_no_second_float_copy():
    code = """
        import torch
        from opdeck import get_accelerator
        from opdeck.nn import TableBatchedEmbedding

        table = torch.ones(400_000, 128)
        TableBatchedEmbedding.from_float([table[:10]], 4)
        accelerator = get_accelerator()
        accelerator.reset_peak_memory_stats()
        before = accelerator.max_memory_allocated()
        module = TableBatchedEmbedding.from_float([table], 4)
        print((accelerator.max_memory_allocated() - before) / table.nbytes)
    """
    assert 0.1 < float(run_python(code, DS_ACCELERATOR="cpu").stdout) < 0.3  # the rows take 0.13


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_embedding_bags_keep_their_mode(mode):
    bags = [nn.EmbeddingBag(6, width, mode=mode) for width in (3, 8)]
    module = TableBatchedEmbedding.from_float(nn.ModuleList(bags), 32)
    indices = tensor([[0, 5, 2], [1, 1, 4]])
    wanted = torch.cat([bag(indices) for bag in bags], 1)
    assert_close(module(indices.flatten().repeat(2), torch.arange(0, 13, 3)), wanted)
    assert TableBatchedEmbedding.from_float(bags, pooling="sum").pooling == "sum"


def _with(value):
    table = torch.zeros(3, 2)
    table[2, 1] = value
    return table


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        ([], {}, "at least one table"),
        (torch.ones(3, 2), {}, "must be a list"),
        ([torch.ones(3)], {}, r"table 0: .*\[rows, width\]"),
        ([torch.ones(3, 2, device="meta")], {}, "table 0: .*with values"),
        ([_with(0)], {"bits": "int8"}, "must be integers"),
        ([torch.ones(3, 0)], {}, "table 0: .*width"),
        ([torch.ones(3, 2).long()], {}, "table 0: .*float tensor"),
        ([_with(0), _with(torch.nan)], {}, "table 1: row 2 cannot be stored"),
        ([_with(-1e6)], {}, "table 0: row 2 .* too large for fp16"),
        ([_with(1e6)], {"bits": 16}, "table 0: row 2 .* too large for fp16"),
        ([_with(0)], {"bits": 3}, "bits must be one of"),
        ([_with(0)], {"bits": [8, 4]}, "bits has 2 entries for 1 tables"),
        ([_with(0)], {"pooling": "max"}, "pooling must be one of"),
        ([_with(0), torch.ones(3, 4)], {"pooling": "none"}, "one width"),
        ([_with(0)], {"feature_table_map": [0, 1]}, "feature 1 table 1"),
        ([_with(0)], {"feature_table_map": [-1]}, "feature 0 table -1"),
        ([_with(0)], {"output_dtype": torch.int8}, "output_dtype must be"),
        ([_with(0)], {"on_bad_index": "ignore"}, "'raise' or 'skip'"),
        ([_with(0)], {"index_remapping": [tensor([0, 3])]}, "table 0: index 1 is remapped to 3"),
        ([_with(0)], {"index_remapping": [tensor([0.0])]}, "int32 or int64"),
        ([_with(0)], {"index_remapping": []}, "0 entries for 1 tables"),
        ([nn.EmbeddingBag(3, 2, mode="max")], {}, "all must be sum, or all mean"),
        (
            [nn.EmbeddingBag(3, 2), nn.EmbeddingBag(3, 2, mode="sum")],
            {},
            "all must be sum, or all mean",
        ),
        ([nn.EmbeddingBag(3, 2, max_norm=1)], {}, "max_norm"),
        ([nn.EmbeddingBag(3, 2, padding_idx=0)], {}, "padding_idx"),
    ],
)
def test_refusals(tables, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TableBatchedEmbedding.from_float(tables, **options)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (torch.ones(3, 8), {}, "uint8"),
        (torch.ones(3, 4).byte(), {}, "width"),
        (torch.ones(3, 8).byte(), {"widths": 5}, "take 9 bytes, not 8"),
        (torch.ones(3, 7).byte(), {"bits": 16}, "take 6 bytes, not 7"),
        ((torch.ones(3, 8).byte(), torch.ones(3, 8).byte()), {}, r"must have shape \[3, 4\]"),
        ((torch.ones(3, 8).byte(), None), {}, "needs its scale_bias"),
    ],
)
def test_refusals_of_quantized_rows(table, options, message):
    with pytest.raises((TypeError, ValueError), match=f"table 0: .*{message}"):
        TableBatchedEmbedding.from_quantized([table], **options)


@pytest.mark.parametrize(("bits", "low", "high"), [(8, 0.001, 0.01), (4, 0.01, 0.1), (2, 0.1, 1.0)])
def test_random_tables_are_realistic_and_seeded(bits, low, high):
    state = torch.get_rng_state()
    first, again, other = (
        TableBatchedEmbedding([(20_000, 16, bits)]).fill_random(seed).quantized_rows(0)
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)
    scale, bias = first[:, :4].contiguous().view(torch.float16).double().T
    assert_close([scale.min().item(), scale.max().item()], [low, high], rtol=0.005, atol=0)
    assert scale.mean() == pytest.approx((low + high) / 2, rel=0.02)
    assert [bias.mean(), bias.std()] == pytest.approx([-2, 2], abs=0.05)
    assert all(len(column.unique()) == 256 for column in first[:, 4:].T)


def _through_torch_save(module):
    torch.save(module, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), _through_torch_save]
)
def test_copies_are_equal_and_apart(random_request, duplicate):
    module = mixed_module(pooling="mean", on_bad_index="skip")
    request = random_request(module)
    twin, wanted = duplicate(module), module(*request)
    module.fill_random(1)
    assert torch.equal(twin(*request), wanted)
    twin(request[0] + 100, request[1])
    assert (twin.bad_indices, module.bad_indices) == (len(request[0]), 0)


@pytest.mark.parametrize(
    ("change", "dtype"),
    [
        (nn.Module.half, torch.float16),
        (lambda m: m.to(torch.bfloat16), torch.bfloat16),
        (lambda m: m.type(torch.float16), torch.float16),
        (lambda m: m.half().double(), torch.float32),
        (lambda m: m.to("cpu").share_memory(), torch.float32),
    ],
)
def test_a_cast_changes_the_output_and_no_table(random_request, change, dtype):
    module = mixed_module()
    request = random_request(module)
    wanted, weights = module(*request).to(dtype), module.weights.clone()
    change(nn.Sequential(module))
    assert_close(module(*request), wanted, rtol=0, atol=0)
    assert torch.equal(module.weights, weights)


def test_everything_moves_with_the_device(random_request):
    source = mixed_module(on_bad_index="skip", output_dtype=torch.float16)
    request = random_request(source)
    moved = copy.deepcopy(source).to("meta")
    assert all(buffer.is_meta for buffer in moved.buffers())
    assert moved(*(part.to("meta") for part in request)).shape == source(*request).shape
    with pytest.raises(RuntimeError, match="assign=True"):
        moved.load_state_dict(source.state_dict())
    assigned, emptied = copy.deepcopy(moved), moved.to_empty(device="cpu")
    assigned.load_state_dict(source.state_dict(), assign=True)
    emptied.load_state_dict(source.state_dict())
    for module in (assigned, emptied):
        assert_close(module(*request), source(*request), rtol=0, atol=0)
        assert module.bad_indices == 0


def test_autocast_changes_nothing(kernel):
    table, request = torch.randn(3, 5), (tensor([0, 2]), tensor([0, 2]))
    with torch.autocast("cpu"):
        output = TableBatchedEmbedding.from_float([table])(*request)
    assert_close(output, TableBatchedEmbedding.from_float([table])(*request), rtol=0, atol=0)


def test_made_in_inference_mode_and_used_outside(kernel):
    with torch.inference_mode():
        module = TableBatchedEmbedding([(3, 2, 8)], on_bad_index="skip")
    module.fill_random()(tensor([3]), tensor([0, 1]))
    assert module.bad_indices == 1


def test_the_benchmark_runs_with_every_option(tmp_path, capsys):
    shape = "--tables 2 --rows 500 --width 12 --batch 300 --bag-size 40 --precision int4 fp32"
    extras = "--pooling mean --weighted --zipf 1.1 --no-peer --seconds 0.01 --json"
    assert main(["bench", "embedding", *f"{shape} {extras}".split(), "--out", str(tmp_path)]) == 0
    cases = json.loads(capsys.readouterr().out)["suites"]["embedding"]["cases"]
    assert [case["name"].split()[0] for case in cases] == ["int4", "fp32"]
    assert cases[0]["name"].endswith("bags of 40, pooling mean, weighted, Zipf 1.1")
    lookups = cases[0]["figures"]["M lookups/s"] * 1e6 * cases[0]["seconds"]["opdeck"]
    assert lookups == pytest.approx(2 * 300 * 40)
