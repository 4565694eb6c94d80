"""Padding is skipped only where nothing can see it."""

import copy

import pytest
import torch
import transformers as hf
from models import without_fused_blocks
from sentence_transformers import CrossEncoder, SentenceTransformer
from support import native_only
from torch import nn
from torch.testing import assert_close

from opdeck import inject_model
from opdeck.inject import VerificationError, execution_path, padding

uses_native_kernels = native_only("activation", "attention", "linear", "norm", "replay")
pytestmark = pytest.mark.filterwarnings("ignore:.*stay in float")
SKIPPED = "fused layers that skip the padding"
TEXTS = ["A river carries more than water, and it has done so for a long time. " * 3, "Yes.", "No."]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def pair(tiny, name):
    """A quantized model, and a copy that runs transformers' own code."""
    family = "xlm_roberta" if name.startswith("XLM") else "bert"
    config = tiny(family, initializer_range=0.2).config
    fused = inject_model(getattr(hf, name)(config).eval(), quantize="int8")
    return fused, without_fused_blocks(fused)


def batch(side="right"):
    mask = torch.arange(40) < torch.tensor([[40], [1], [17], [39]])
    mask = mask.flip(1) if side == "left" else mask
    return {"input_ids": torch.randint(3, 99, mask.shape) * mask, "attention_mask": mask.long()}


def assert_same(actual, expected):
    # A last-bit difference can move an activation code. Another position's values are 100x as far.
    assert float((actual - expected).norm() / expected.norm()) < 3e-3


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "name",
    [
        "BertForSequenceClassification",
        "BertForMultipleChoice",
        "BertForNextSentencePrediction",
        "XLMRobertaForSequenceClassification",
    ],
)
def test_a_classifier_skips_it(tiny, name, side):
    (fused, _), inputs = pair(tiny, name), batch(side)
    if name.endswith("Choice"):
        inputs = {key: tensor.unflatten(0, (2, 2)) for key, tensor in inputs.items()}
    actual = fused(**inputs).logits
    assert execution_path(fused) == SKIPPED
    assert torch.equal(actual, type(fused).forward(fused, **inputs).logits)
    assert execution_path(fused) != SKIPPED


@pytest.mark.parametrize(
    "name", ["BertForQuestionAnswering", "BertForTokenClassification", "BertForMaskedLM"]
)
def test_a_head_for_each_position_gets_every_position(tiny, name):
    (fused, plain), inputs = pair(tiny, name), batch()
    assert_same(fused(**inputs)[0], plain(**inputs)[0])


def test_a_classifiers_hidden_states_have_every_position(tiny):
    (fused, plain), inputs = pair(tiny, "BertForSequenceClassification"), batch()
    fused(**inputs)
    states = [model(**inputs, output_hidden_states=True).hidden_states for model in (fused, plain)]
    assert_same(states[0][-1], states[1][-1])


class MeanHead(nn.Module):
    def forward(self, x):
        return x.mean(1)


def patch_class(model, monkeypatch):
    monkeypatch.setattr(type(model.classifier), "forward", MeanHead.forward)


def steal_with_a_hook(model, monkeypatch):
    model.roberta.encoder.layer[1].register_forward_hook(lambda _, x, y: y + y.mean(1, True))


CHANGES = {
    "a head of one's own": lambda model, _: setattr(model, "classifier", MeanHead().eval()),
    "a head of torch's": lambda model, _: setattr(model, "classifier", nn.Flatten().eval()),
    "a patched head": patch_class,
    "a hook": steal_with_a_hook,
}


@pytest.mark.parametrize("name", CHANGES)
def test_whatever_comes_to_read_the_padding_gets_it(tiny, monkeypatch, name):
    (fused, plain), inputs = pair(tiny, "XLMRobertaForSequenceClassification"), batch()
    fused(**inputs)
    assert execution_path(fused) == SKIPPED
    for model in (fused, plain):
        CHANGES[name](model, monkeypatch)
    assert_same(fused(**inputs).logits, plain(**inputs).logits)
    assert execution_path(fused) != SKIPPED


def test_verify_runs_the_path_that_skips(tiny, monkeypatch):
    model = hf.BertForSequenceClassification(tiny("bert", initializer_range=0.2).config).eval()
    inject_model(copy.deepcopy(model), quantize="int8", verify=batch())
    monkeypatch.setattr(padding.Unpadded, "unpack", lambda _, x: x.new_zeros(4, 40, *x.shape[1:]))
    with pytest.raises(VerificationError):
        inject_model(model, quantize="int8", verify=batch())


def test_sentence_transformers_skips_it_under_masked_pooling(tmp_path):
    stock = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    injected = inject_model(copy.deepcopy(stock), quantize="int8")
    injected.save(str(tmp_path))
    for model in (injected, SentenceTransformer(str(tmp_path))):
        pooled = model.encode(TEXTS, convert_to_tensor=True)
        assert execution_path(model) == SKIPPED
        everything = model.encode(TEXTS, output_value=None)
        assert execution_path(model) != SKIPPED
        assert_close(pooled, torch.stack([row["sentence_embedding"] for row in everything]))
    ours, theirs = (m(m.preprocess(TEXTS))["token_embeddings"].mean(1) for m in (injected, stock))
    assert torch.cosine_similarity(ours, theirs).min() > 0.99

    injected[1].register_forward_hook(lambda *_: None)
    injected.encode(TEXTS)
    assert execution_path(injected) != SKIPPED


def test_a_cross_encoder_skips_it():
    model = inject_model(CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2"), quantize="int8")
    pairs = [("What does a river carry?", text) for text in TEXTS]
    together = model.predict(pairs)
    assert execution_path(model) == SKIPPED
    assert_close(together, model.predict(pairs, batch_size=1))
