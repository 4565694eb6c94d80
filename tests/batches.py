"""Runs requests through a batcher, and each of them alone through transformers' own loop."""

from collections import defaultdict

import torch
from decoding import stock_generate

from opdeck.inject.batching.requests import Limits, Request
from opdeck.integrations.transformers.batching import open_batcher

PAGED = "continuous batching, with "
ON_GRAPHS = f"{PAGED}a graph for each step"
IN_TURN = "requests in turn, each on its own cache, since "
SMALL = {"max_batch": 3, "page_tokens": 4, "chunk_tokens": 8, "context": 60}


def small_batcher(model, **limits):
    return open_batcher(model, Limits(**SMALL | limits))


def tokens(count, seed=0):
    return torch.randint(3, 90, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def request(prompt, new=6, seed=0, *, adapter=None, processors=(), **settings):
    """It draws exactly so many tokens, unless the settings say otherwise."""
    settings = {"do_sample": True, "min_new_tokens": new} | settings
    return Request(prompt, new, settings, seed, adapter, 0, processors)


def mixed_requests():
    """Some share a prefix, and some are longer than a chunk or a window of 8."""
    shapes = [(13, 5, 16), (0, 1, 14), (13, 2, 12), (9, 9, 4), (0, 20, 3)]
    return [
        request(tokens(13)[:shared] + tokens(own, seed + 1), new, seed, do_sample=seed != 2)
        for seed, (shared, own, new) in enumerate(shapes)
    ]


def drain(batcher, updates=None):
    """Each ticket's updates, until no request is left."""
    updates = defaultdict(list) if updates is None else updates
    while not batcher.is_idle:
        advance(batcher, updates)
    return updates


def advance(batcher, updates, steps=1):
    for _ in range(steps):
        for update in batcher.step():
            updates[update.ticket].append(update)


def serve(batcher, requests, steps_between=0):
    """The updates of each request, which joins so many steps after the last."""
    tickets, updates = [], defaultdict(list)
    for each in requests:
        tickets.append(batcher.add(each))
        advance(batcher, updates, steps_between)
    drain(batcher, updates)
    return [updates[ticket] for ticket in tickets]


def scored(updates):
    """Each token with its log-probability."""
    if updates[-1].error is not None:
        raise updates[-1].error
    return [update.token[:2] for update in updates]


def alone(model, request, **options):
    """The same from `generate`."""
    ids = torch.tensor([request.prompt], device=model.device)
    torch.manual_seed(request.seed)
    outputs = stock_generate(model)(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=request.max_new_tokens,
        **{"num_beams": 1, "use_cache": True, **request.settings, **options},
        return_dict_in_generate=True,
        output_logits=True,
    )
    new = outputs.sequences[0, -len(outputs.logits) :].tolist()
    each = zip(new, outputs.logits, strict=True)
    return [(token, float(logits[0].log_softmax(-1)[token])) for token, logits in each]


def assert_as_generate(model, requests, *, path=ON_GRAPHS, steps_between=2, **limits):
    batcher = small_batcher(model, **limits)
    results = serve(batcher, requests, steps_between)
    assert list(map(scored, results)) == [alone(model, each) for each in requests]
    assert batcher.path.startswith(path), batcher.path
    assert batcher.load().tokens_in_use == 0
    return results
