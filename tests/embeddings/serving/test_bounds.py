"""Bad requests: errors by default, counts when skipping."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from opdeck.embeddings.serving import table_batched
from opdeck.nn import TableBatchedEmbedding


def counting_module(**options):
    """Row r holds r + 1. Feature 0 has table 1 (6 rows), and feature 1 has table 0 (4 rows)."""
    tables = [torch.arange(1.0, rows + 1)[:, None] for rows in (4, 6)]
    return TableBatchedEmbedding.from_float(tables, 32, feature_table_map=[1, 0], **options)


@pytest.mark.parametrize("pooling", ["sum", "mean", "none"])
@pytest.mark.parametrize(
    ("indices", "offsets", "message"),
    [
        ([5, 0, 4], [0, 1, 3], r"index 4 at position 2 is out of range for table 0 \(feature 1\)"),
        ([6, 0, 4], [0, 1, 3], r"index 6 at position 0 .* table 1 .* \[0, 6\)"),
        ([0, -1, 0], [0, 1, 3], "index -1 at position 1 .* table 0"),
        ([0, 2**32, 0], [0, 1, 3], "index 4294967296 at position 1"),
        ([0, 0, 0], [0, 1, 3, 2, 3], r"offsets 3, 2 at position 2 .* table 0 \(feature 1\)"),
        ([0, 0, 0], [0, -1, 3], "offsets 0, -1 at position 0 .* table 1"),
        ([0, 0, 0], [1, 1, 3], "offsets 1, 1 at position 0"),
        ([0, 0, 0], [0, 1, 2], "offsets 1, 2 at position 1 .* from 0 to 3"),
        ([0, 0, 0], [0, 1, 4], "offsets 1, 4 at position 1"),
        ([0, 0, 0], [0, 1, 2, 3], "has 4 for 2 features"),
        ([0], [0], "no bag for them"),
    ],
)
def test_an_error_names_the_fault(kernel, pooling, indices, offsets, message):
    request = tensor(indices), tensor(offsets)
    with pytest.raises(RuntimeError, match=message):
        counting_module(pooling=pooling)(*request)
    assert [part.tolist() for part in request] == [indices, offsets]


def test_the_first_fault_is_named_whichever_thread_meets_it(kernel):
    indices = torch.zeros(200_000, dtype=torch.int32)
    indices[[99_999, 100_000, 150_000]] = 9
    with pytest.raises(RuntimeError, match=r"position 99999 .* table 1"):
        counting_module()(indices, torch.arange(0, 200_001, 10))


def test_bounds_of_a_remapping(kernel):
    module = counting_module(index_remapping=[None, tensor([5, -1])])
    with pytest.raises(RuntimeError, match=r"index 2 at position 0 .* table 1 .* \[0, 2\)"):
        module(tensor([2]), tensor([0, 1, 1]))
    module.index_remapping(1)[0] = 6
    with pytest.raises(RuntimeError, match="index 0 at position 0 is remapped outside table 1"):
        module(tensor([0]), tensor([0, 1, 1]))


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ((tensor([0.0]), tensor([0, 1, 1])), "indices must have dtype int32 or int64"),
        ((tensor([0]), tensor([0, 1, 1]).short()), "offsets must have dtype int32 or int64"),
        ((tensor([[0]]), tensor([0, 1, 1])), "indices must be 1-D"),
        ((tensor([0]), tensor([], dtype=torch.int64)), "has 0 for 2 features"),
        ((tensor([0]), tensor([0, 1, 1]), torch.ones(2)), "must have the shape of indices"),
        ((tensor([0]), tensor([0, 1, 1]), tensor([1])), "per_sample_weights must be float32"),
        ((tensor([0]), tensor([0, 1, 1]), torch.ones(1, requires_grad=True)), "no backward"),
    ],
)
def test_malformed_requests(kernel, request_, message):
    with pytest.raises(RuntimeError, match=message):
        counting_module(on_bad_index="skip")(*request_)


def test_weights_need_pooling(kernel):
    with pytest.raises(RuntimeError, match="need sum or mean"):
        counting_module(pooling="none")(tensor([0]), tensor([0, 1, 1]), torch.ones(1))


@pytest.mark.parametrize("field", range(1, 8))
@pytest.mark.parametrize("value", [-2, 10**6, 2**63 - 1])
def test_the_operator_distrusts_its_layout(kernel, field, value):
    module = counting_module()
    module._layout[1, field] = value
    with pytest.raises(RuntimeError, match="layout of feature 1"):
        module(tensor([0, 0]), tensor([0, 1, 2]))


@pytest.mark.parametrize(
    ("pooling", "result"),
    [("sum", [[6, 2]]), ("mean", [[2, 1]]), ("none", [[6], [0], [0], [0], [2]])],
)
def test_skipping_counts_bad_indices(kernel, pooling, result):
    module = counting_module(pooling=pooling, on_bad_index="skip")
    indices = tensor([5, 6, -1, 4, 1])
    for calls in (1, 2):
        assert module(indices, tensor([0, 3, 5])).tolist() == result
        assert (module.bad_indices, module.bad_bags) == (3 * calls, 0)
    assert indices.tolist() == [5, 6, -1, 4, 1]
    module.reset_counts()
    assert module.bad_indices == 0


def test_skipping_zeroes_bad_bags(kernel):
    request = tensor([0, 1, 2]), tensor([0, 1, 9, 2, 3])
    pooled, unpooled = (counting_module(pooling=p, on_bad_index="skip") for p in ("sum", "none"))
    assert pooled(*request).tolist() == [[1, 0], [0, 3]]
    assert unpooled(*request).tolist() == [[0]] * 3
    assert pooled.bad_bags == unpooled.bad_bags == 2


_NUMBERS = st.integers(-2, 9) | st.sampled_from([-(2**63), 2**63 - 1, 2**31])


@given(
    st.lists(_NUMBERS, max_size=8),
    st.lists(_NUMBERS, min_size=7, max_size=7),
    st.sampled_from(["sum", "mean", "none"]),
    st.booleans(),
)
def test_every_kernel_treats_garbage_alike(kernels, indices, offsets, pooling, tidy):
    if tidy:
        offsets = [0, *sorted(o % (len(indices) + 1) for o in offsets[2:]), len(indices)]
    request = tensor(indices, dtype=torch.int64), tensor(offsets)
    outcomes = []
    for function in kernels.values():
        module = counting_module(pooling=pooling, on_bad_index="skip")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(table_batched, "lookup", function)
            output, message = module(*request), None
            module.on_bad_index = "raise"
            try:
                module(*request)
            except RuntimeError as error:
                message = str(error)
        assert (message is None) == (module.bad_indices + module.bad_bags == 0)
        outcomes.append((output, message, module.bad_indices, module.bad_bags))
        assert_close(output, outcomes[0][0])
        assert outcomes[-1][1:] == outcomes[0][1:]


def test_serving_threads_lose_no_count(kernels):
    module = counting_module(on_bad_index="skip")
    request = torch.full((1000,), 7), tensor([0, 500, 1000])
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: module(*request), range(400)))
    assert module.bad_indices == 400_000


@pytest.mark.parametrize("action", ["raise", "skip"])
def test_compiled_without_a_graph_break(random_request, action):
    torch.compiler.reset()
    module = counting_module(on_bad_index=action, index_remapping=[None, tensor([5, -1, 0])])
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for batch in (4, 7, 12):
        indices, offsets = random_request(module, batch)
        request = indices, offsets, torch.rand(len(indices))
        with torch.compiler.set_stance("default" if batch == 4 else "fail_on_recompile"):
            assert torch.equal(compiled(*request), module(*request))
    indices[-1] = 4
    if action == "raise":
        with pytest.raises(RuntimeError, match=f"position {len(indices) - 1} .* table 0"):
            compiled(*request)
    else:
        compiled(*request)
        assert module.bad_indices == 1


def test_export(random_request):
    module = counting_module()
    request = random_request(module)
    assert torch.equal(torch.export.export(module, request).module()(*request), module(*request))
