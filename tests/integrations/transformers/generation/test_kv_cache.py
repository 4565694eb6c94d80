"""Steps on the preallocated cache, against the same steps on the model's own."""

import copy

import pytest
import torch
import transformers as hf
from decoding import CACHE, IDS

from opdeck import inject_model
from opdeck.graphs.capture import CaptureError
from opdeck.integrations.transformers.generation.kv_cache import (
    KVCache,
    Loan,
    cache_obstacle,
    checkpoint,
    dry_run_copy,
    layout,
)
from opdeck.integrations.transformers.generation.kv_cache.tree import leaves

CPU, START, CAPACITY = torch.device("cpu"), IDS.shape[1], 64
TOKENS = torch.randint(3, 99, (2, CAPACITY), generator=torch.Generator().manual_seed(0))
TOKENS[:, :START] = IDS
MAMBA = {"mamba_n_heads": 2, "mamba_d_ssm": 32, "mamba_d_state": 8, "mamba_chunk_size": 8}
KINDS = {
    "a window": ("mistral", {}),
    "a window that no mask has": ("llama", {"sliding_window": 4}),
    "chunks": ("llama4", {"attention_chunk_size": 8, "no_rope_layers": [1, 0], "floor_scale": 4}),
    "sinks": ("gpt_oss", {"sliding_window": 4}),
    "latent keys": ("youtu", {}),
    "keys and a recurrence": ("FalconH1", MAMBA),
    "replaced state": ("MiniMax", {"num_local_experts": 2, "head_dim": 16}),
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def started(tiny):
    """A quantized model, and its cache after the prompt."""

    def build(kind):
        family, changes = KINDS[kind]
        if model_class := getattr(hf, f"{family}ForCausalLM", None):
            sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64}
            heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
            model = model_class(model_class.config_class(**sizes, **heads, **changes)).eval()
        else:
            model = tiny(family, initializer_range=0.2, **changes)
        inject_model(model, quantize="int8")
        return model, model(IDS, attention_mask=IDS != 0, use_cache=True)[CACHE]

    return build


def step(model, cache, length, count=1, width=None):
    places = torch.arange(length, length + count)
    mask = torch.ones(2, width or length + count, dtype=torch.bool)
    mask[:, :START] = IDS != 0
    inputs = {"attention_mask": mask, "position_ids": places.expand(2, -1), CACHE: cache}
    return model(TOKENS[:, places], **inputs).logits


def preallocated_step(model, kv, length, count=1):
    kv.make_room(length, count)
    with kv.step(count) as cache:
        return step(model, cache, length, count, kv.mask_size)


def filled(cache, **options):
    kv = KVCache(cache, CAPACITY, CPU, **options)
    kv.fill(cache, START)
    return kv


def assert_same_state(actual, expected):
    actual, expected = leaves(actual), leaves(expected)
    assert actual.keys() == expected.keys()
    for path, leaf in expected.items():
        assert leaf.equal(actual[path]) if torch.is_tensor(leaf) else leaf == actual[path], path


@pytest.mark.filterwarnings("ignore:.*stay in float")
@pytest.mark.parametrize("kind", KINDS)
def test_each_step_has_the_same_bits_and_the_state_is_given_back(started, kind):
    model, own = started(kind)
    assert cache_obstacle(own) is None
    kv = filled(lent := copy.deepcopy(own))
    end = START + (26 if any(own.is_sliding) else 4)  # a window's places are used up by then
    for length in range(START, end):
        assert preallocated_step(model, kv, length).equal(step(model, own, length)), length
    kv.give_back(lent, end)
    assert_same_state(lent, own)


def test_a_window_bounds_the_memory(started):
    _, own = started("a window")
    sizes = []
    for capacity in (CAPACITY, 100_000):
        kv = KVCache(own, capacity, CPU)
        kv.fill(copy.deepcopy(own), START)
        sizes.append(kv.nbytes)
    assert sizes[0] == sizes[1]


def test_several_tokens_are_taken_and_cut_back_as_the_window_moves(started):
    model, own = started("a window")
    own.activate_past_recording()
    assert cache_obstacle(own, 5) is None and "records its past" in cache_obstacle(own)
    kv, length = filled(lent := copy.deepcopy(own), most_tokens=5), START
    for accepted in (5, 1, 4, 5, 5, 2, 5, 3):
        assert preallocated_step(model, kv, length, 5).equal(step(model, own, length, 5))
        own.crop(accepted - 5)
        kv.crop(length := length + accepted)
    with pytest.raises(ValueError, match="no longer has the window"):
        kv.crop(START)
    preallocated_step(model, kv, length, 2), step(model, own, length, 2)
    kv.give_back(lent, length + 2)
    assert_same_state(lent, own)


@pytest.mark.parametrize("kind", ["a window", "keys and a recurrence"])
def test_rows_are_reordered(started, kind):
    _, own = started(kind)
    kv, rows = filled(lent := copy.deepcopy(own)), torch.tensor([1, 0])
    kv.reorder(rows, START)
    own.reorder_cache(rows)
    kv.give_back(lent, START)
    assert_same_state(lent, own)


def test_a_recurrence_is_untouched_by_a_step_that_is_taken_back(started):
    model, own = started("keys and a recurrence")
    before = copy.deepcopy(own)
    assert "cannot be cropped" in cache_obstacle(own, 2)
    expected = step(model, dry_run_copy(own), START)
    take_back = checkpoint(own)
    assert step(model, own, START).equal(expected)
    take_back()
    assert_same_state(own, before)

    kv = filled(own)
    restore = kv.snapshot()
    for _ in range(2):
        restore()
        assert preallocated_step(model, kv, START).equal(expected)
    kv.give_back(own, START)  # as after a capture that failed
    assert_same_state(own, before)


def test_a_look_at_lent_state_recalls_it(started):
    _, own = started("replaced state")
    kind, recalls = type(own), []
    loan = Loan(own, lambda: (loan.end(), recalls.append(True)))
    assert own.linear_cache and recalls == [True] and type(own) is kind


def cache_of(keys):
    cache = hf.DynamicCache()
    cache.update(keys, keys, 0)
    return cache


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda cache: vars(cache).update(calls=1), "calls changes in Python"),
        (lambda cache: vars(cache).update(sums=torch.ones(2, 2)), "sums changes its size"),
        (lambda cache: cache.update(*torch.ones(2, 2, 1, 1, 8), 0), "not written once"),
    ],
)
def test_state_that_a_graph_could_not_follow_is_refused(change, reason):
    source = cache_of(torch.ones(2, 1, START, 8))
    source.calls, source.sums = 0, torch.ones(2, 1)
    with pytest.raises(CaptureError, match=reason), filled(source).step(1) as cache:
        cache.update(*torch.ones(2, 2, 1, 1, 8), 0)
        change(cache)


def test_a_cache_that_is_not_understood_is_refused():
    cache = cache_of(torch.ones(1, 1, 2, 8))
    cache.log = object()
    assert cache_obstacle(cache) == "its cache's log is of the unknown type object"
    static = hf.StaticCache(hf.LlamaConfig(num_hidden_layers=1), 8)
    assert "StaticCache that a graph cannot hold" in cache_obstacle(static)
    assert cache_obstacle(hf.DynamicCache()) == "its cache is empty"


def test_beams_share_one_row_of_an_encoders_keys():
    apart, shared = (
        hf.EncoderDecoderCache(
            cache_of(torch.ones(4, 1, START, 8)), cache_of(torch.ones(4, 1, 9, 8))
        )
        for _ in range(2)
    )
    layer = shared.cross_attention_cache.layers[0]
    layer.keys = layer.values = layer.keys[:1].expand(4, -1, -1, -1)
    assert layout(apart) != layout(shared)
    assert filled(apart).nbytes - filled(shared).nbytes == 2 * 3 * layer.keys[0].nbytes


def test_what_an_earlier_call_left_is_wiped():
    """torch's attention multiplies masked values too."""
    kv = filled(cache_of(torch.full((1, 1, START, 8), torch.nan)))
    kv.fill(cache_of(torch.ones(1, 1, 2, 8)), 2)
    assert not any(tensor.isnan().any() for tensor, _ in kv.by_token())
