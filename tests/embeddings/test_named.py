import pytest
import torch
from embeddings.training.test_trainable import new, request
from torch.testing import assert_close

from opdeck.nn import CachedEmbeddingBags, NamedEmbeddingBags


def by_name(indices, offsets):
    lengths = offsets.diff().view(3, -1)
    return dict(
        zip("abc", zip(indices.split(lengths.sum(1).tolist()), lengths, strict=True), strict=True)
    )


def test_every_module_takes_names_in_any_order():
    features = dict(reversed(by_name(*request(0)).items()))
    expected = (tables := new("sgd"))(*request(0)).split([16, 16, 36], 1)
    features["b"] = (*features["b"], torch.full((len(features["b"][0]),), 2.0))
    for module in (tables, tables.quantize(32), CachedEmbeddingBags(tables, 50)):
        found = NamedEmbeddingBags(module, ["a", "b", "c"])(features)
        assert_close(found, {"a": expected[0], "b": 2 * expected[1], "c": expected[2]})


def test_refusals():
    named, features = NamedEmbeddingBags(new("sgd"), list("abc")), by_name(*request(0))
    with pytest.raises(KeyError, match="'c'"):
        named({"a": features["a"], "b": features["b"]})
    with pytest.raises(ValueError, match="lengths of 'a'"):
        named({**features, "a": (features["a"][0][1:], features["a"][1])})
    with pytest.raises(ValueError, match="3 features need a name"):
        NamedEmbeddingBags(new("sgd"), ["a"])
