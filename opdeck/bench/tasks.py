"""Runs a causal, sequence-to-sequence or fill-mask model on a prompt."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from opdeck._utils.imports import require
from opdeck.accelerator.errors import describe
from opdeck.integrations.transformers.folders.finding import find_file, is_damaged
from opdeck.integrations.transformers.sources.source import Source

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import (
        PreTrainedConfig,
        PreTrainedModel,
        PreTrainedTokenizerBase,
        ProcessorMixin,
    )

CAUSAL, SEQ2SEQ, FILL_MASK = "causal", "sequence-to-sequence", "fill-mask"
PROMPT = "translate English to German: The river {} more than water towards the sea, and"
_TOLERANCES = {"int8": 0.1, "int4": 0.5}
_AUTO_CLASSES = {
    CAUSAL: "AutoModelForCausalLM",
    SEQ2SEQ: "AutoModelForSeq2SeqLM",
    FILL_MASK: "AutoModelForMaskedLM",
}


def quiet_transformers() -> ModuleType:
    # transformers imports torchao if it is installed, which logs about its GPU libraries.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).setLevel(logging.ERROR)
    transformers = require("transformers", "transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


@contextlib.contextmanager
def progress_on_a_terminal() -> Iterator[None]:
    """Brings transformers' bars back for a long load, unless the user has turned them off."""
    switches = require("transformers", "transformers").logging
    hub = require("huggingface_hub.constants", "transformers")
    if sys.stderr.isatty() and not hub.HF_HUB_DISABLE_PROGRESS_BARS:
        switches.enable_progress_bar()
    try:
        yield
    finally:
        switches.disable_progress_bar()


class Task:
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
            named = " or ".join(map(str, [*filter(is_damaged, files)] or files)) or self.source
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
        images = [_open_image(path) for path in paths]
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
        if limit and needed > (limit := min(limit, self.tokenizer.model_max_length)):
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

    def check_values(self, model: PreTrainedModel, stock: PreTrainedModel, mode: str) -> None:
        """A quantized model whose logits are far from the stock one's must not be timed."""
        word = "<mask>" if self.kind == FILL_MASK else "carries"
        ids = self.encode(PROMPT.format(word), 4).to(stock.device)
        answer = self.answer(stock, ids, 4)
        actual, expected = (self.logits(each, ids, answer) for each in (model, stock))
        error = float((actual - expected).norm() / expected.norm())
        if not error <= _TOLERANCES[mode]:
            raise RuntimeError(
                f"{self.source}: {mode}'s logits are off by {error:.2g} of their norm"
            )

    def text(self, ids: Tensor, answer: Tensor) -> str:
        if self.kind == FILL_MASK:
            answer = ids.masked_scatter(ids == self.tokenizer.mask_token_id, answer)[0]
        return self.tokenizer.decode(answer, skip_special_tokens=True)


def weight_bytes(model: torch.nn.Module) -> int:
    """The bytes of the state dict's tensors, with a tied one counted once."""
    return sum({t.data_ptr(): t.nbytes for t in _plain(model.state_dict())}.values())


def _plain(value: object) -> Iterator[Tensor]:
    """Looks inside the peers' packed parameters and tensor subclasses."""
    if isinstance(value, (dict, tuple)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _plain(item)
    elif hasattr(value, "__tensor_flatten__"):
        yield from _plain(tuple(getattr(value, name) for name in value.__tensor_flatten__()[0]))
    elif isinstance(value, Tensor):
        yield value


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


def _open_image(path: Path) -> Image:
    """As a viewer shows it: upright, in 8 bits, and on white where it is transparent."""
    images = require("PIL.Image", "vision")
    try:
        with images.open(path) as stored:
            image = require("PIL.ImageOps", "vision").exif_transpose(stored)
    except (OSError, images.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {describe(error)}") from error
    if image.mode.startswith("I;16"):  # a conversion would clip nearly all of it to white
        image = image.convert("I").point(lambda value: value / 256)
    white = images.new("RGBA", image.size, "white")
    return images.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _sees_images(config: PreTrainedConfig) -> bool:
    auto = require("transformers.models.auto.modeling_auto", "transformers")
    name = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    return name in config.architectures


def _kind_of(config: PreTrainedConfig) -> str:
    names = config.architectures or []
    endings = {
        FILL_MASK: ("ForMaskedLM",),
        SEQ2SEQ if config.is_encoder_decoder else CAUSAL: (
            "ForCausalLM",
            "ForConditionalGeneration",
            "LMHeadModel",
            "MTModel",
        ),
    }
    for kind, known in endings.items():
        if any(name.endswith(known) for name in names):
            return kind
    raise ValueError(f"{names} is not a {CAUSAL}, {SEQ2SEQ} or {FILL_MASK} language model")
