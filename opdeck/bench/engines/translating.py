"""T5's decoding in int8, beside CTranslate2."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from opdeck.bench.results import OURS, Case, Goal, short_name, with_goal
from opdeck.inject import inject_model
from opdeck.integrations.transformers.running.task import Task
from opdeck.testing.timing import race

from .peers import ctranslate2, if_installed

MODELS = ("google-t5/t5-small",)
_PROMPT = "translate English to German: The river carries more than water towards the sea."
_TOKENS, _CHECKED = 64, 4


def run(source: str, folder: Path, options: argparse.Namespace) -> Iterator[Case | Goal]:
    task = Task(source)
    model, ids = task.load_stock(), task.encode(_PROMPT, _TOKENS)
    expected = task.answer(model, ids, _CHECKED).tolist()
    ours = partial(task.answer, inject_model(model, quantize="int8"), ids, _TOKENS, True)
    calls: dict[str, Callable[[], list[int]]] = {OURS: lambda: ours().tolist()}
    with if_installed("CTranslate2"):
        words = [task.tokenizer.convert_ids_to_tokens(ids[0])]
        lengths = {"min_decoding_length": _TOKENS, "max_decoding_length": _TOKENS}
        translate = ctranslate2("Translator", source, folder).translate_batch
        calls["CTranslate2 int8"] = lambda: task.tokenizer.convert_tokens_to_ids(
            translate(words, beam_size=1, **lengths)[0].hypotheses[0]
        )
    for name, call in calls.items():
        if len(tokens := call()) != _TOKENS or tokens[:_CHECKED] != expected:
            raise RuntimeError(f"{source}: {name} does not start as the stock model does")
    seconds = {n: s / _TOKENS for n, s in race(calls, options.seconds, own_threads=True).items()}
    case = Case(f"{short_name(source)} int8 decoding, a token", seconds)
    yield from with_goal(case, "CTranslate2", 1.1)
