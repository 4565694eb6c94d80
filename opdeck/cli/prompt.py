"""What `opdeck run` asks of a model: a text, its images, and how to choose the tokens."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opdeck._utils.argument_types import non_negative_float, positive_int, probability, seed
from opdeck.accelerator import get_accelerator
from opdeck.integrations.transformers.running.task import FILL_MASK, Task

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "sampling",
        "Without these, or at temperature 0, decoding is greedy. With any of the first four, the "
        "model's generation settings give the others.",
    ).add_argument
    add("--temperature", type=non_negative_float, metavar="T", help="divide the logits by T")
    add("--top-k", type=positive_int, metavar="K", help="keep the K likeliest tokens")
    add(
        "--top-p",
        type=probability,
        metavar="P",
        help="keep the likeliest tokens whose probabilities add up to P",
    )
    add(
        "--min-p",
        type=probability,
        metavar="P",
        help="keep the tokens that are at least P times as likely as the best",
    )
    add("--seed", type=seed, default=0, metavar="N", help="the random seed (default: 0)")


@dataclass(frozen=True)
class Prompt:
    task: Task
    ids: Tensor
    images: dict[str, Tensor]  # as the model's arguments
    sampling: dict[str, float]  # as those of `generate`
    seed: int

    @classmethod
    def from_options(cls, task: Task, options: argparse.Namespace) -> Prompt:
        given = {name: getattr(options, name) for name in _SAMPLING}
        sampling = {name: value for name, value in given.items() if value is not None}
        if options.temperature == 0:
            sampling = {}
        if sampling and task.kind == FILL_MASK:
            raise ValueError("a fill-mask model does not sample")
        text, tokens, chat = options.prompt, options.max_new_tokens, not options.raw
        if options.image:
            ids, images = task.encode_with_images(text, options.image, tokens, chat)
        else:
            ids, images = task.encode(text, tokens, chat), {}
        return cls(task, ids, images, sampling, options.seed)

    def to(self, device: str) -> Prompt:
        images = {name: tensor.to(device) for name, tensor in self.images.items()}
        return replace(self, ids=self.ids.to(device), images=images)

    def answer(self, model: PreTrainedModel, tokens: int, exactly: bool = False) -> Tensor:
        """Every model and every rank draws the same random numbers."""
        if self.sampling:
            torch.manual_seed(self.seed)
            get_accelerator().manual_seed(self.seed)
        settings = {"do_sample": bool(self.sampling), **self.sampling, **self.images}
        return self.task.answer(model, self.ids, tokens, exactly, **settings)

    def logits(self, model: PreTrainedModel, answer: Tensor) -> Tensor:
        cache: dict[str, Any] = {}
        if dtype := getattr(getattr(model, "generation_config", None), "kv_cache_dtype", None):
            from opdeck.integrations.transformers.generation.cache_dtype import cache_arguments

            cache = cache_arguments(model, dtype)
        return self.task.logits(model, self.ids, answer, **self.images, **cache)

    def text(self, answer: Tensor) -> str:
        return self.task.text(self.ids, answer)
