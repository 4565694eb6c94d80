import copy
import gc
import itertools
import pickle
import weakref

import pytest
import torch
from decoding import GRAPH, generate
from torch.testing import assert_close

from opdeck import inject_model
from opdeck.inject import execution_path


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize(
    "journey", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_deleted_model_is_freed_without_the_collector(tiny, logits, family, journey):
    gc.disable()
    try:
        model = journey(inject_model(tiny(family), quantize="int8"))
        logits(model)
        held = [weakref.ref(getattr(p, "packed", p).untyped_storage()) for p in model.parameters()]
        del model
        assert not any(storage() is not None for storage in held)
    finally:
        gc.enable()


def test_a_method_may_outlive_its_model(tiny):
    model, ids = inject_model(tiny("llama"), quantize="int8"), torch.tensor([[5, 6]])
    outliving = copy.deepcopy(model).generate
    assert torch.equal(*(method(ids, max_new_tokens=3) for method in (outliving, model.generate)))


def peak_bytes(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("grad", [False, True])
def test_a_long_prompt_peaks_as_in_the_float_model(tiny, dtype, grad):
    stock, ids = tiny("llama", vocab_size=32000).to(dtype), torch.randint(32000, (1, 2000))
    model = inject_model(copy.deepcopy(stock), quantize="int8")
    with torch.set_grad_enabled(grad):
        assert peak_bytes(lambda: model(ids)) <= 1.2 * peak_bytes(lambda: stock(ids))


@pytest.mark.parametrize("padding", [0, 100])
def test_generating_after_4000_tokens_peaks_no_higher_than_the_stock_model(tiny, padding):
    sizes = {"num_hidden_layers": 8, "intermediate_size": 256, "max_position_embeddings": 100_000}
    stock, ids = tiny("llama", **sizes), torch.randint(3, 99, (1, 4000))
    ids[:, :padding] = 0
    model = inject_model(copy.deepcopy(stock), quantize="int8")
    ours, theirs = (peak_bytes(lambda m=m: generate(m, ids)) for m in (model, stock))
    assert execution_path(model) == GRAPH and ours <= theirs


def test_a_head_gives_the_same_for_many_rows_as_for_few(tiny):
    head = inject_model(tiny("roberta"), quantize="int8").get_output_embeddings().requires_grad_()
    x, grad = torch.randn(3, 50, 64, requires_grad=True), torch.randn(3, 50, 99)
    whole, pieces = head(x), torch.cat([head(rows) for rows in x.split(5, 1)], 1)
    with torch.no_grad():
        assert_close((whole, head(x)), (pieces, pieces))
    assert_close(*(torch.autograd.grad(y, (x, head.bias), grad) for y in (whole, pieces)))
