"""OpenAI's penalties and `logit_bias`, as logits processors for one sequence."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from opdeck.inject.decode.sampling import Processor


def penalties(prompt_length: int, presence: float, frequency: float) -> Processor:
    """Lowers a token's score by `presence` once it is generated, and by `frequency` each time."""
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


def logit_bias(mapping: Mapping[str, object], vocabulary_size: int) -> Processor:
    """Adds a constant to the scores of some tokens. `mapping` is validated here."""
    biases = {}
    for key, bias in mapping.items():
        if not (key.isascii() and key.isdigit() and len(key) < 10):
            raise ValueError(f"the keys of logit_bias must be token ids, not {key!a}")
        if int(key) >= vocabulary_size:
            raise ValueError(
                f"logit_bias names token {key}, but the model has {vocabulary_size} tokens"
            )
        if isinstance(bias, bool) or not isinstance(bias, int | float) or not -100 <= bias <= 100:
            raise ValueError(
                f"the logit_bias of token {key} must be a number from -100 to 100, not {bias!a}"
            )
        biases[int(key)] = float(bias)
    amounts = None

    def add(ids: Tensor, scores: Tensor) -> Tensor:
        nonlocal amounts
        if amounts is None:
            dense = torch.zeros(scores.shape[-1])
            dense[list(biases)] = torch.tensor(list(biases.values()))
            amounts = dense.to(scores)
        return scores + amounts

    return add
