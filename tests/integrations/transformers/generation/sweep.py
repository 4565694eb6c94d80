"""Decodes a tiny model of each of transformers' architectures for text: `make sweep`.

In int8, with padding, past a window and a growth of the cache, each logit must have the bits of the
model's own steps. In float, the injected model must agree with the stock one. Requests that join
and leave a batch must get what `generate` gives each alone. A wrong result, or a crash where the
stock model runs, fails the sweep; a model that gets no graph, or no pages, does not.
"""

import copy
import sys
import warnings
from collections import Counter
from unittest import mock

import torch
import transformers
from architectures import every_name, padded_batch, padded_logits, tiny_model
from batches import IN_TURN, ON_GRAPHS, PAGED, alone, mixed_requests, scored, serve, small_batcher
from decoding import GRAPH, counting_captures
from models import without_fused_blocks

import opdeck
from opdeck.inject import execution_path
from opdeck.inject.batch_invariant.forward import add_invariant_forwards, has_invariant_forward
from opdeck.inject.decode import stepping
from opdeck.integrations.transformers.batching.served import batching_obstacle

TASKS = ("CausalLM", "Seq2SeqLM", "ImageTextToText")  # the last with no image
LEAST = 160  # causal architectures that must decode on graphs
LEAST_PAGED = 133  # and that must share their steps in a batch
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


def decoding_outcome(stock):
    expected = decoded(stock, 4)
    actual = decoded(opdeck.inject_model(copy.deepcopy(stock)), 4)
    if not (error := float((actual - expected).norm() / expected.norm())) < 1e-4:
        return "WRONG", f"in float, its logits are off by {error:.2g}"

    model = opdeck.inject_model(copy.deepcopy(stock), quantize="int8")
    plain = without_fused_blocks(model)
    if any(map(has_invariant_forward, model.modules())):  # which went with the fused ones
        add_invariant_forwards(plain.modules())
    if not torch.equal(padded_logits(model), padded_logits(plain)):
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


def batched(model):
    """The batcher's path, and how far its log-probabilities are from those of `generate`."""
    batcher, requests, errors = small_batcher(model), mixed_requests(), []
    for request, updates in zip(requests, serve(batcher, requests, 1), strict=True):
        for ours, theirs in zip(scored(updates), alone(model, request), strict=True):
            errors.append(abs(ours[1] - theirs[1]) if ours[0] == theirs[0] else torch.inf)
    return batcher.path, float(torch.tensor(errors).max())


def batching_outcome(stock):
    """In int8 a last bit can move a code, so the float model shows whether that is all."""
    if stock.config.is_encoder_decoder:
        stock.generation_config.decoder_start_token_id = 1
    model = opdeck.inject_model(copy.deepcopy(stock), quantize="int8")
    if reason := batching_obstacle(model):
        return "no batch", reason
    path, error = batched(model)
    if error != 0 and not (in_float := batched(opdeck.inject_model(stock))[1]) < 1e-4:
        return "WRONG", f"in float, its log-probabilities are off by {in_float:.2g}, in {path}"
    notes = [] if path == ON_GRAPHS else [path.removeprefix(IN_TURN).removeprefix(PAGED)]
    if error != 0:
        notes.append("its last bits differ")
    return "in turn" if path.startswith(IN_TURN) else "paged", "; ".join(notes)


def outcomes(name, task):
    if (stock := tiny_model(name, task, **WINDOWS)) is None:
        yield "no tiny model", ""
        return
    try:
        decoded(stock, 4)
    except Exception as failure:
        yield "stock fails", repr(failure)[:100]
        return
    for outcome in (decoding_outcome, batching_outcome):
        try:
            yield outcome(stock)
        except Exception as crash:
            yield "CRASHED", repr(crash)[:200]


def sweep(task, names):
    counts = Counter()
    for name in names:
        for verdict, detail in outcomes(name, task):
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
            has_few = counts["graph"] < LEAST or counts["paged"] < LEAST_PAGED
            is_short = is_whole and task == "CausalLM" and has_few
            has_failed |= bool(counts["WRONG"] or counts["CRASHED"] or is_short)
    return has_failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
