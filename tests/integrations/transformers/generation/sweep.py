"""Decodes a tiny model of each of transformers' architectures for text: `make sweep`.

In int8, with padding, past a window and a growth of the cache, each logit must have the bits of the
model's own steps. In float, the injected model must agree with the stock one. A wrong result, or a
crash where the stock model runs, fails the sweep; a model that gets no graph does not.
"""

import copy
import sys
import warnings
from collections import Counter
from unittest import mock

import torch
import transformers
from architectures import every_name, padded_batch, padded_logits, tiny_model
from decoding import GRAPH, counting_captures
from models import without_fused_blocks

import opdeck
from opdeck.inject import execution_path
from opdeck.inject.decode import stepping

TASKS = ("CausalLM", "Seq2SeqLM", "ImageTextToText")  # the last with no image
LEAST = 160  # causal architectures that must decode on graphs
TOKENS = 30  # after a prompt of 7; a window of 8 has moved to the front of its cache by then
WINDOWS = {
    "sliding_window": 8,
    "sliding_window_size": 8,
    "window_size": 8,
    "attention_chunk_size": 8,
}


def small_capacities(request, most_tokens, steps):
    """So that the cache grows within a few tokens."""
    capacity = 16 if request.length < 14 else 48
    return request.length + 2, capacity, capacity


def decoded(model, tokens, *, stock_loop=False):
    inputs = padded_batch()
    settings = {"do_sample": True, "top_k": 0, "num_beams": 1, "use_cache": True}
    settings |= {"min_new_tokens": tokens, "max_new_tokens": tokens}
    if model.config.is_encoder_decoder:
        settings["decoder_start_token_id"] = 1
    generate = type(model).generate.__get__(model) if stock_loop else model.generate
    torch.manual_seed(0)
    outputs = generate(**inputs, **settings, return_dict_in_generate=True, output_logits=True)
    return torch.stack(outputs.logits)


def outcome(name, task):
    if (stock := tiny_model(name, task, **WINDOWS)) is None:
        return "no tiny model", ""
    try:
        expected = decoded(stock, 4)
    except Exception as failure:
        return "stock fails", repr(failure)[:100]
    actual = decoded(opdeck.inject_model(copy.deepcopy(stock)), 4)
    if not (error := float((actual - expected).norm() / expected.norm())) < 1e-4:
        return "WRONG", f"in float, its logits are off by {error:.2g}"

    model = opdeck.inject_model(stock, quantize="int8")
    if not torch.equal(padded_logits(model), padded_logits(without_fused_blocks(model))):
        return "WRONG", "a fused layer differs from its own code"
    with mock.patch.object(stepping, "capacities", small_capacities), counting_captures() as made:
        actual = decoded(model, TOKENS)
    path = execution_path(model)
    differences = (actual != decoded(model, TOKENS, stock_loop=True)).flatten(1).any(1)
    if differences.any():
        return "WRONG", f"its logits differ from token {differences.nonzero()[0, 0]} on, on {path}"
    if path == GRAPH:
        return "graph", f"{made.call_count} captures"
    return "no graph", path.removeprefix("the model's own steps, since ")


def sweep(task, names):
    counts = Counter()
    for name in names:
        try:
            verdict, detail = outcome(name, task)
        except Exception as crash:
            verdict, detail = "CRASHED", repr(crash)[:200]
        counts[verdict] += 1
        print(f"{name:<28}{verdict:<15}{detail}", flush=True)
    totals = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    print(f"Of {len(names)} for {task}: {totals}\n")
    return counts


def main(chosen):
    """Each of those `chosen` is an architecture's name or a task."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    if unknown := set(chosen).difference(TASKS, *map(every_name, TASKS)):
        return f"transformers has no architecture {min(unknown)!r} that generates text"
    has_failed = False
    for task in TASKS:
        is_whole = not chosen or task in chosen
        if names := [name for name in every_name(task) if is_whole or name in chosen]:
            counts = sweep(task, names)
            is_short = is_whole and task == "CausalLM" and counts["graph"] < LEAST
            has_failed |= bool(counts["WRONG"] or counts["CRASHED"] or is_short)
    return has_failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
