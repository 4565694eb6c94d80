"""BART's beam search in int8, beside CTranslate2."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

from opdeck.bench.perplexity import default_texts
from opdeck.bench.results import OURS, Case, Goal, short_name, with_goal
from opdeck.bench.steps import generate, require_graph
from opdeck.inject import inject_model
from opdeck.integrations.transformers.running.task import Task
from opdeck.testing.timing import race

from .peers import ctranslate2, if_installed

MODELS = ("facebook/bart-large-cnn",)
_TEXT, _TOKENS, _BEAMS, _NGRAM = 256, 64, 4, 3
# Rounding may lead the search to another summary, which must be about as likely. In nats a token.
_MOST_EXTRA_LOSS = 0.25


def run(source: str, folder: Path, options: argparse.Namespace) -> Iterator[Case | Goal]:
    task = Task(source)
    stock, tokenizer = task.load_stock(), task.tokenizer
    cut = {"truncation": True, "max_length": _TEXT, "return_tensors": "pt"}
    ids = tokenizer(default_texts()["science"], **cut)["input_ids"]
    shared = {"no_repeat_ngram_size": _NGRAM, "length_penalty": 1.0}
    settings = {"num_beams": _BEAMS, "forced_eos_token_id": None, **shared}
    model = inject_model(task.load_stock(), quantize="int8")
    calls: dict[str, Callable[[], list[int]]] = {
        OURS: lambda: generate(model, ids, _TOKENS, **settings)[0, 1:].tolist()
    }
    with if_installed("CTranslate2"):
        words = [tokenizer.convert_ids_to_tokens(ids[0])]
        # It forces no first token unless it is given one.
        start = {"target_prefix": [[tokenizer.bos_token]], "beam_size": _BEAMS, **shared}
        lengths = {"min_decoding_length": _TOKENS, "max_decoding_length": _TOKENS}
        translate = ctranslate2("Translator", source, folder).translate_batch
        calls["CTranslate2 int8"] = lambda: tokenizer.convert_tokens_to_ids(
            translate(words, **start, **lengths)[0].hypotheses[0]
        )

    def loss(tokens: list[int]) -> float:
        return stock(ids, labels=ids.new_tensor([tokens])).loss.item()

    allowed = loss(generate(stock, ids, _TOKENS, **settings)[0, 1:].tolist()) + _MOST_EXTRA_LOSS
    for name, call in calls.items():
        if len(tokens := call()) != _TOKENS or not loss(tokens) <= allowed:
            raise RuntimeError(f"{source}: the stock model finds {name}'s summary unlikely")
    require_graph(model)
    work = f"{_BEAMS} beams, {_TOKENS} tokens from {ids.shape[1]}"
    seconds = race(calls, options.seconds, own_threads=True)
    case = Case(f"{short_name(source)} int8, {work}", seconds)
    yield from with_goal(case, "CTranslate2", 1.1)
