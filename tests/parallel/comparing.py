"""What the checks of tensor-parallel models share. Every rank calls these."""

import contextlib
import copy
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from parallel.tiny_models import padded_batch
from torch.testing import assert_close

from opdeck import inject_model
from opdeck.ops.all_reduce.channel import Channel
from opdeck.parallel.parallelize import local_shard_ranges

TIED_LLAMA = "llama, 9 heads on 3, tied"


def split(model, **options):
    return inject_model(copy.deepcopy(model), **{"tp_size": dist.get_world_size(), **options})


def assert_same_everywhere(tensor):
    copies = [None] * dist.get_world_size()
    dist.all_gather_object(copies, tensor.detach())
    assert all(torch.equal(other, copies[0]) for other in copies)


def assert_same_gradients(ours, stock):
    assert local_shard_ranges(ours)
    for (name, actual), whole in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert torch.equal(actual.full_tensor(), whole)
        found = None if actual.grad is None else actual.grad.full_tensor()
        expected = None if whole.grad is None else whole.grad.float()
        assert_close({name: found}, {name: expected}, rtol=1e-3, atol=1e-4)


def compare(stock, ours):
    inputs = padded_batch(stock)
    real = slice(None) if stock.config.is_encoder_decoder else inputs["attention_mask"].bool()
    # In float32, the whole T5's own rounding takes up most of the tolerance.
    stock.double()
    stock.config._experts_implementation = "eager"  # the others take no float64
    wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    expected, actual = stock(**wide).logits[real].float(), ours(**inputs).logits[real]
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert_same_everywhere(actual)
    weights = torch.randn_like(expected) / len(expected)
    expected.backward(weights)
    actual.backward(weights)
    assert_same_gradients(ours, stock)
    return inputs


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same_parameters(ours, stock, **tolerances):
    actual, expected = ({n: whole(p) for n, p in m.named_parameters()} for m in (ours, stock))
    assert_close(actual, expected, **tolerances)


@contextlib.contextmanager
def common_folder():
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(names := [own])
        yield names[0]
        dist.barrier()


@contextlib.contextmanager
def counting_collectives():
    """The bytes that each sum and each gather gave, through shared memory."""
    found = {"sum": [], "gather": []}

    def counted(name, stock):
        return lambda self, out, *rest: (found[name].append(out.nbytes), stock(self, out, *rest))

    with mock.patch.multiple(Channel, **{n: counted(n, getattr(Channel, n)) for n in found}):
        yield found
