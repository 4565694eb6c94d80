"""OpenAI's penalties and biases, as processors for one sequence."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from opdeck.inject.decode.sampling import Processor


def penalties(prompt_length: int, presence: float, frequency: float) -> Processor:
    """Lowers a token's score by `presence` once it is generated, and by `frequency` each time."""
    _check_number("presence_penalty", presence, 2)
    _check_number("frequency_penalty", frequency, 2)
    counts: Counter[int] = Counter()
    counted, amounts = prompt_length, None

    def penalize(ids: Tensor, scores: Tensor) -> Tensor:
        nonlocal counted, amounts
        if amounts is None:
            amounts = torch.zeros_like(scores)
        for token in ids[0, counted:].tolist():
            counts[token] += 1
            counted += 1
            amounts[0, token] = presence + frequency * counts[token]
        return scores - amounts

    return penalize


def logit_bias(
    mapping: Mapping[str, float] | Mapping[int, float], vocabulary_size: int | None = None
) -> Processor:
    """Adds to the scores of these tokens. Given the size, it refuses an unknown id at once."""
    biases = {}
    for key, bias in mapping.items():
        if not (str(key).isascii() and str(key).isdigit() and len(str(key)) < 10):
            raise ValueError(f"the keys of logit_bias must be token ids, not {key!a}")
        _check_number(f"the logit_bias of token {key}", bias, 100)
        biases[int(key)] = float(bias)
    if vocabulary_size is not None:
        _check_ids(biases, vocabulary_size)
    amounts = None

    def add(ids: Tensor, scores: Tensor) -> Tensor:
        nonlocal amounts
        if amounts is None:
            _check_ids(biases, scores.shape[-1])
            dense = torch.zeros(scores.shape[-1])
            dense[list(biases)] = torch.tensor(list(biases.values()))
            amounts = dense.to(scores)
        return scores + amounts

    return add


def _check_number(name: str, value: float, limit: int) -> None:
    if type(value) not in (int, float) or not -limit <= value <= limit:
        raise ValueError(f"{name} must be a number from -{limit} to {limit}, not {value!a}")


def _check_ids(biases: Mapping[int, float], size: int) -> None:
    if max(biases, default=0) >= size:
        raise ValueError(f"logit_bias names token {max(biases)}, but the model has {size} tokens")
