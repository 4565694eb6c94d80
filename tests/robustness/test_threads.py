import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from robustness.calls import check_op

import opdeck
from opdeck.op_builder import all_ops
from opdeck.op_builder.selection.dispatch import reset_kernels

OPS = all_ops()
THREADS = 4


def together(function):
    barrier = threading.Barrier(THREADS)

    def start(index):
        barrier.wait()
        return function(index)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(start, range(THREADS)))


@pytest.mark.parametrize("builder", OPS.values(), ids=OPS)
def test_threads_that_race_for_the_first_call_all_get_right_values(builder):
    reset_kernels()
    assert together(lambda _: check_op(builder)) == ["cpp"] * THREADS


def test_threads_share_modules_without_mixing_their_inputs():
    torch.manual_seed(0)
    tables = opdeck.nn.TableBatchedEmbedding.from_float([torch.randn(500, 256)], bits=4)
    layers = torch.nn.Sequential(torch.nn.Linear(256, 384), torch.nn.LayerNorm(384))
    opdeck.inject_model(layers, quantize="int8")

    @torch.no_grad()
    def serve(indices):
        return layers(tables(indices, torch.arange(0, len(indices) + 1, 8)))

    requests = [torch.randint(500, (8 * batch,)) for batch in (1, 7, 64, 150)]
    alone = [serve(indices) for indices in requests]
    same = together(lambda i: all(torch.equal(serve(requests[i]), alone[i]) for _ in range(200)))
    assert same == [True] * THREADS
