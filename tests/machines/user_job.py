"""A script that uses each part of opdeck that needs no extra, and checks it against torch."""

import copy
import importlib
import pkgutil
import re
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.testing import assert_close

import opdeck


def import_everything_public():
    needs_an_extra = re.compile(
        r"\.triton\b|testing\.(conformance|fixtures)|integrations\.\w+\.|formats\.gguf\."
        r"|^opdeck\.(port|serve)\."
    )
    for module in pkgutil.walk_packages(opdeck.__path__, "opdeck."):
        if "._" not in module.name and not needs_an_extra.search(module.name):
            importlib.import_module(module.name)


def train():
    stock = nn.Sequential(nn.Linear(24, 64), nn.LayerNorm(64), nn.Linear(64, 40), nn.RMSNorm(40))
    ours = opdeck.inject_model(copy.deepcopy(stock))
    assert isinstance(ours[1], opdeck.nn.LayerNorm)
    x, y = torch.randn(16, 24), torch.randn(16, 40)
    for model, kind in ((stock, torch.optim.AdamW), (ours, opdeck.optim.FusedAdamW)):
        optimizer = kind(model.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            optimizer.step()
    assert_close(ours(x), stock(x), atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        assert_close(opdeck.inject_model(ours, quantize="int8")(x), stock(x), atol=0.1, rtol=0)


def quantize():
    x = torch.rand(5, 70)
    assert_close(opdeck.ops.dequantize(opdeck.ops.quantize(x, 8, 32)), x, atol=0.004, rtol=0)


def look_up():
    table, indices, offsets = torch.rand(50, 12), torch.randint(50, (9,)), torch.tensor([0, 4, 9])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tables.safetensors")
        opdeck.nn.TableBatchedEmbedding.from_float([table]).save(path)
        pooled = opdeck.nn.TableBatchedEmbedding.load(path)(indices, offsets)
    expected = nn.functional.embedding_bag(indices, table, offsets[:-1], mode="sum")
    assert_close(pooled, expected, atol=0.02, rtol=0)


def sum_of_ranks():
    return opdeck.ops.all_reduce_sum(torch.full((5,), torch.distributed.get_rank() + 1.0)).tolist()


if __name__ == "__main__":
    torch.manual_seed(0)
    import_everything_public()
    train()
    quantize()
    look_up()
    assert opdeck.testing.run_on_ranks(sum_of_ranks, 2) == [[3.0] * 5] * 2
    print(Path(opdeck.__file__).parent)
