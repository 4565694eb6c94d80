import pytest
import torch

from opdeck.serve.text import logit_bias, penalties


def test_penalties_count_only_the_generated_tokens():
    ids, scores = torch.tensor([[0, 1, 1, 2, 1, 1, 3, 2]]), torch.randn(1, 5)
    penalize, kept = penalties(3, 0.5, -0.25), scores.clone()
    for length in range(3, 9):
        counts = torch.bincount(ids[0, 3:length], minlength=5)
        expected = kept - (counts * -0.25 + (counts > 0) * 0.5)
        assert torch.equal(penalize(ids[:, :length], scores), expected)


@pytest.mark.parametrize(
    ("mapping", "expected"), [({"2": -100, "0": 1.5}, [2.5, 1, -99]), ({}, [1, 1, 1])]
)
def test_a_bias_is_added_at_each_step(mapping, expected):
    add, scores = logit_bias(mapping, 3), torch.ones(1, 3)
    for _ in range(2):
        assert add(torch.zeros(1, 1), scores).tolist() == [expected]


@pytest.mark.parametrize(
    ("mapping", "error"),
    [
        ({"-1": 1}, "token ids"),
        ({"1": 101}, "from -100 to 100"),
        ({"1": True}, "must be a number"),
        ({"3": 1}, "names token 3"),
    ],
)
def test_a_bad_bias_is_refused(mapping, error):
    with pytest.raises(ValueError, match=error):
        logit_bias(mapping, 3)
