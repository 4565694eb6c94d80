"""Parity with FBGEMM's own inference module."""

import json

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from opdeck import ops
from opdeck.cli import main
from opdeck.nn import TableBatchedEmbedding

fbgemm = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_inference")
BITS = {"int2": 2, "int4": 4, "int8": 8, "fp16": 16, "fp32": 32}
MIXED = [(20 + bits, 8 * (t + 1), name) for t, (name, bits) in enumerate(BITS.items())]


def peer_with(tables, pooling="sum", output="fp32", fill=True, **options):
    place = fbgemm.EmbeddingLocation.HOST
    peer = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", rows, width, fbgemm.SparseType(kind), place) for rows, width, kind in tables],
        device="cpu",
        pooling_mode=fbgemm.PoolingMode[pooling.upper()],
        output_dtype=fbgemm.SparseType(output),
        **options,
    )
    peer.initialize_weights()
    generator = torch.Generator().manual_seed(0)
    for (_, width, kind), (rows, _) in zip(
        tables, peer.split_embedding_weights(False), strict=True
    ):
        if fill:
            size = ops.EmbeddingTable(0, width, BITS[kind]).row_bytes
            ops.fill_random_embedding_rows(rows[:, :size], width, BITS[kind], generator)
    return peer


def assert_parity(peer, random_request, weighted=False, dtype=torch.int32):
    module = TableBatchedEmbedding.from_fbgemm(peer)
    indices, offsets = random_request(module, batch=8, dtype=dtype)
    weights = torch.rand(len(indices), generator=torch.Generator().manual_seed(0))
    request = indices, offsets, weights if weighted else None
    assert_close(module(*request), peer(*request))


@pytest.mark.parametrize("output", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("pooling", ["sum", "mean"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_pooled(random_request, output, pooling, weighted, dtype):
    peer = peer_with(MIXED, pooling, output, feature_table_map=[2, 0, 0, 1, 3, 4, 2])
    assert_parity(peer, random_request, weighted, dtype)


@pytest.mark.parametrize("kind", BITS)
def test_unpooled(random_request, kind):
    assert_parity(peer_with([(9, 32, kind), (30, 32, kind)], "none"), random_request)


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
@pytest.mark.parametrize("as_array", [True, False])
@pytest.mark.parametrize("features", [[0, 1], [1, 0]])
def test_pruned(random_request, pooling, as_array, features):
    maps = [tensor([3, -1, 0, -1, 1, 2]).int(), tensor([-1, 2, 1, 0, 3, -1]).int()]
    options = {"index_remapping": maps, "use_array_for_index_remapping": as_array}
    peer = peer_with([(4, 8, "int8")] * 2, pooling, feature_table_map=features, **options)
    assert_parity(peer, random_request)


def test_only_one_table_pruned(random_request):
    maps = [None, tensor([-1, 2, 1, 0, 3]).int()]
    assert_parity(peer_with([(4, 8, "int4")] * 2, index_remapping=maps), random_request)


def test_rows_padded_as_on_a_gpu(random_request):
    peer = peer_with(MIXED, row_alignment=16)
    assert_parity(peer, random_request)
    rows = [rows for rows, _ in peer.split_embedding_weights(False)]
    module = TableBatchedEmbedding.from_quantized(rows, BITS.values(), [t[1] for t in MIXED])
    assert torch.equal(module.weights, TableBatchedEmbedding.from_fbgemm(peer).weights)


def test_checkpoints_load_both_ways(random_request, tmp_path):
    peer = peer_with(MIXED)
    torch.save(peer.split_embedding_weights(), tmp_path / "checkpoint")
    module = TableBatchedEmbedding.from_quantized(
        torch.load(tmp_path / "checkpoint"), BITS.values()
    )
    request = random_request(module)
    assert_close(module(*request), peer(*request))
    module.fill_random(5)
    for table, (rows, _) in enumerate(peer.split_embedding_weights(False)):
        rows.copy_(module.quantized_rows(table))
    assert_close(module(*request), peer(*request))


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_quantizing_gives_fbgemms_bytes(bits):
    table = torch.randn(500, 32, generator=torch.Generator().manual_seed(0))
    table[0] = 3
    theirs = torch.ops.fbgemm.FloatToFusedNBitRowwiseQuantizedSBHalf(table, bits)
    # That operator puts the scale and the bias last.
    assert torch.equal(ops.quantize_embedding_rows(table, bits), theirs.roll(4, 1))


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("fp8", {}, "fp8"),
        ("int8", {"output": "int8"}, "quantized output"),
        ("int8", {"scale_bias_size_in_bytes": 8}, "not fp16"),
        ("int8", {"reverse_qparam": True}, "reverse_qparam"),
        (
            "int8",
            {"feature_table_map": [0, 0], "index_remapping": [tensor([0]), tensor([1])]},
            "different remappings",
        ),
    ],
)
def test_refusals(kind, options, message):
    with pytest.raises(ValueError, match=message):
        TableBatchedEmbedding.from_fbgemm(peer_with([(4, 8, kind)], fill=False, **options))


def test_the_benchmark_races_fbgemm(tmp_path, capsys):
    arguments = ["--quick", "--seconds", "0.01", "--json", "--out", str(tmp_path)]
    assert main(["bench", "embedding", *arguments]) == 0
    (case,) = json.loads(capsys.readouterr().out)["suites"]["embedding"]["cases"]
    assert set(case["seconds"]) == {"opdeck", "FBGEMM"}
    assert case["figures"]["kernel"].startswith("cpp")
