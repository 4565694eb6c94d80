"""A pickle says only where the fast paths were, and whatever release wrote it, they come back."""

import io
import pickle
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as hf
from decoding import GRAPH, assert_as_stock_loop
from support import native_only, operators

from opdeck import inject_model
from opdeck.inject import execution_path, methods
from opdeck.integrations.transformers import fast_paths

uses_native_kernels = native_only("activation", "attention", "linear", "norm", "replay", "rotary")
pytestmark = pytest.mark.filterwarnings("ignore:.*stay in float")
STORED = Path(__file__).parent
FUSED = {"quantized_linears", "rotate_pairs", "attention", "add_norm"}
OURS = re.compile(r"opdeck\..*\b(FastPath|fuse|methods|graphs|generation|encoders|fast_paths)\b")
IDS = torch.tensor([[3, 4, 5]])


def load(path):
    return torch.load(STORED / path, weights_only=False)


@torch.no_grad()
def assert_fused(model, expected=FUSED):
    assert operators(lambda: model(IDS)) >= expected


def reloaded(model):
    """A copy through a pickle, which may name nothing of the fast paths but their public class."""
    names = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    copy = Reader(io.BytesIO(pickle.dumps(model))).load()
    assert set(filter(OURS.match, names)) == {"opdeck.inject.FastPath"}
    return copy


def test_a_decoder_is_fused_and_captured_again(tiny):
    model = inject_model(tiny("llama"), quantize="int8")
    assert_as_stock_loop(model)
    copy = reloaded(model)
    assert_fused(copy, {*FUSED, "norm", "gated_activation"})
    assert_as_stock_loop(copy)


@torch.no_grad()
def test_an_encoder_is_fused_captured_and_unpadded_again(tiny):
    model = hf.BertForSequenceClassification(tiny("bert").config).eval()
    copy = reloaded(inject_model(model, quantize="int8"))
    assert_encoder_is_fast(copy)
    mask = torch.arange(40) < torch.tensor([[40], [2]])
    copy(torch.full(mask.shape, 5), mask)
    assert execution_path(copy) == "fused layers that skip the padding"


@torch.no_grad()
def assert_encoder_is_fast(model):
    assert_fused(model, {"quantized_linears", "add_norm"})
    for _ in range(3):
        model(IDS)
    assert execution_path(model) == "one graph"


def test_a_block_that_is_fused_no_longer_runs_its_own_code(tiny, logits):
    model = inject_model(tiny("llama"), quantize="int8")
    with mock.patch.object(fast_paths, "is_model_class", return_value=False):
        copy = reloaded(model)
    assert not operators(lambda: logits(copy)) & {"gated_activation", "rotate_pairs"}
    torch.testing.assert_close(logits(copy), logits(model), rtol=0, atol=0)
    assert_as_stock_loop(copy)


def test_a_later_releases_pickle_is_refused(tiny):
    model = inject_model(tiny("llama"))
    with mock.patch.object(methods, "_PICKLE_VERSION", 2):
        later = pickle.dumps(model)
    with pytest.raises(ValueError, match="later release"):
        pickle.loads(later)


def test_version_1():
    model = load("fast-paths-v1.pt")
    assert_as_stock_loop(model, IDS)
    assert_fused(inject_model(model, quantize="int8"), {*FUSED, "gated_activation"})


def test_release_47f9230():
    model = load("47f9230/whole.pt")["llama"]
    assert_fused(model)
    assert_as_stock_loop(model, IDS)
    assert_as_stock_loop(reloaded(model), IDS)
    assert_fused(inject_model(model), {*FUSED, "gated_activation"})
    assert_encoder_is_fast(load("47f9230/modules.pt")["bert"])


def test_release_bcdf629():
    """It had no graphs and no attention of its own. Loading adds them."""
    model = load("bcdf629/whole.pt")["llama"]
    assert_fused(model)
    assert_as_stock_loop(model, IDS, path=GRAPH)
