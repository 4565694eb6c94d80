"""Runs a causal, sequence-to-sequence or fill-mask model on a prompt."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opdeck._utils.imports import require
from opdeck.accelerator.errors import describe
from opdeck.integrations.transformers.folders.finding import find_file, is_damaged
from opdeck.integrations.transformers.sources.source import Source

from .console import quiet_transformers
from .images import open_image

if TYPE_CHECKING:
    from transformers import (
        PreTrainedConfig,
        PreTrainedModel,
        PreTrainedTokenizerBase,
        ProcessorMixin,
    )

CAUSAL, SEQ2SEQ, FILL_MASK = "causal", "sequence-to-sequence", "fill-mask"
_GENERATING_CLASSES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "MTModel")
_AUTO_CLASSES = {
    CAUSAL: "AutoModelForCausalLM",
    SEQ2SEQ: "AutoModelForSeq2SeqLM",
    FILL_MASK: "AutoModelForMaskedLM",
}


class Task:
    """A model's configuration and tokenizer, and how a model of its kind answers a prompt."""

    def __init__(self, source: str) -> None:
        self._transformers = quiet_transformers()
        self.source, self.opened = source, Source(source)
        with self._reading("config.json"):
            self.config = self.opened.read_config()
        with self._reading("*token*", "vocab*", "merges.txt", "*.model"):
            self.tokenizer = self.opened.load_tokenizer()
        self.kind = _kind_of(self.config)
        self.sees_images = self.kind == CAUSAL and _sees_images(self.config)

    def take_tokenizer(self, adapter: str) -> bool:
        """If an adapter has one, that has the tokens and the chat template of its training."""
        if not find_file(adapter, "tokenizer_config.json"):
            return False
        try:
            self.tokenizer = Source(adapter).load_tokenizer()
        except Exception as error:  # transformers' errors come in any type
            raise ValueError(
                f"cannot load the tokenizer in {adapter}: {describe(error)}"
            ) from error
        return True

    def load_stock(self, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
        name = "AutoModelForImageTextToText" if self.sees_images else _AUTO_CLASSES[self.kind]
        auto = getattr(self._transformers, name)
        with self._reading("*.safetensors*", "*.bin*", "config.json", "generation_config.json"):
            return auto.from_pretrained(self.source, dtype=dtype).eval()

    @contextlib.contextmanager
    def _reading(self, *patterns: str) -> Iterator[None]:
        """transformers' errors come in any type, and seldom say which file they are about."""
        try:
            yield
        except Exception as error:
            files = [path for pattern in patterns for path in Path(self.source).glob(pattern)]
            suspects = [path for path in files if is_damaged(path)] or files
            named = " or ".join(map(str, suspects)) or self.source
            raise ValueError(f"cannot load {named}: {describe(error)}") from error

    def encode(self, prompt: str, new_tokens: int, chat: bool = False) -> Tensor:
        tokenizer = self.tokenizer
        _check_text(prompt)
        chat = chat and self.kind == CAUSAL and bool(tokenizer.chat_template)
        if self.kind == FILL_MASK:
            prompt, masks = re.subn(r"<mask>|\[MASK\]", tokenizer.mask_token, prompt)
            if not masks and tokenizer.mask_token not in prompt:
                raise ValueError(f"a fill-mask model needs {tokenizer.mask_token} in its prompt")
        elif chat:
            is_in_parts = self.sees_images and not _takes_plain_text(tokenizer)
            content = [{"type": "text", "text": prompt}] if is_in_parts else prompt
            prompt = _as_chat(tokenizer, content)
        ids = tokenizer(prompt, return_tensors="pt", add_special_tokens=not chat)["input_ids"]
        self._check_length(ids, new_tokens)
        return ids

    def encode_with_images(
        self, prompt: str, paths: Sequence[Path], new_tokens: int, chat: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The ids, and the model's other arguments that stand for the images."""
        _check_text(prompt)
        if not self.sees_images:
            raise ValueError(f"{self.source} takes no image")
        images = [open_image(path) for path in paths]
        with self._reading("*processor_config.json"):
            processor = self._transformers.AutoProcessor.from_pretrained(self.opened.home)
        chat = chat and bool(processor.chat_template)
        if chat:
            content = [*({"type": "image"} for _ in images), {"type": "text", "text": prompt}]
            prompt = _as_chat(processor, content)
        inputs = processor(
            text=[prompt], images=[images], return_tensors="pt", add_special_tokens=not chat
        )
        ids = inputs.pop("input_ids")
        inputs.pop("attention_mask", None)
        self._check_length(ids, new_tokens)
        return ids, dict(inputs)

    def _check_length(self, ids: Tensor, new_tokens: int) -> None:
        config = self.config.get_text_config() if self.sees_images else self.config
        limit = getattr(config, "max_position_embeddings", None)
        needed = ids.shape[1] + (new_tokens if self.kind == CAUSAL else 0)
        if not limit:
            return
        limit = min(limit, self.tokenizer.model_max_length)
        if needed > limit:
            raise ValueError(f"this needs {needed} tokens, and the model takes at most {limit}")

    @torch.no_grad()
    def answer(
        self,
        model: PreTrainedModel,
        ids: Tensor,
        new_tokens: int,
        exactly: bool = False,
        **settings: object,
    ) -> Tensor:
        """The tokens that fill the masks, or those that decoding adds. By default it is greedy."""
        if self.kind == FILL_MASK:
            return self.logits(model, ids, ids).argmax(-1)
        output = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=new_tokens,
            min_new_tokens=new_tokens if exactly else None,
            **{"do_sample": False, "num_beams": 1, **settings},
        )
        return output[0, 1 if self.kind == SEQ2SEQ else ids.shape[1] :]

    @torch.no_grad()
    def logits(
        self, model: PreTrainedModel, ids: Tensor, answer: Tensor, **images: Tensor
    ) -> Tensor:
        """For each token of `answer`, the scores that the model gives after the ones before it."""
        if self.kind == FILL_MASK:
            return model(ids).logits[ids == self.tokenizer.mask_token_id]
        if self.kind == SEQ2SEQ:
            return model(ids, labels=answer[None]).logits[0]
        for name, kinds in images.items():
            if name.endswith("token_type_ids"):  # the answer's tokens are text
                images[name] = torch.nn.functional.pad(kinds, (0, len(answer) - 1))
        text = torch.cat([ids, answer[None, :-1]], 1)
        return model(input_ids=text, **images).logits[0, -len(answer) :]

    def text(self, ids: Tensor, answer: Tensor) -> str:
        if self.kind == FILL_MASK:
            answer = ids.masked_scatter(ids == self.tokenizer.mask_token_id, answer)[0]
        return self.tokenizer.decode(answer, skip_special_tokens=True)


def _check_text(prompt: str) -> None:
    if re.search("[\ud800-\udfff]", prompt):  # how Python keeps bytes that it cannot decode
        raise ValueError(f"the prompt is not valid {sys.getfilesystemencoding()} text")
    if not prompt.strip():
        raise ValueError("the prompt is empty")


def _as_chat(template: PreTrainedTokenizerBase | ProcessorMixin, content: object) -> str:
    messages = [{"role": "user", "content": content}]
    return template.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def _takes_plain_text(tokenizer: PreTrainedTokenizerBase) -> bool:
    """A vision model's chat template may take only a text, or only a list of parts."""
    probe = "a probe"
    try:
        return probe in _as_chat(tokenizer, probe)
    except Exception:  # a template can raise anything
        return False


def _sees_images(config: PreTrainedConfig) -> bool:
    auto = require("transformers.models.auto.modeling_auto", "transformers")
    name = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    return name in config.architectures


def _kind_of(config: PreTrainedConfig) -> str:
    names = config.architectures or []
    if any(name.endswith("ForMaskedLM") for name in names):
        return FILL_MASK
    if any(name.endswith(_GENERATING_CLASSES) for name in names):
        return SEQ2SEQ if config.is_encoder_decoder else CAUSAL
    raise ValueError(f"{names} is not a {CAUSAL}, {SEQ2SEQ} or {FILL_MASK} language model")
