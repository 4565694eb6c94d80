"""Shards a tiny model of every causal architecture in transformers over two ranks: `make sweep`.

Logits, gradients and generated text are compared with the whole model's. A wrong result, or a
crash where the whole model runs, fails the sweep; a refusal does not.
"""

import copy
import sys
import warnings
from collections import Counter

import torch
import torch.distributed as dist
from architectures import batch, every_name, tiny_model

import opdeck
from opdeck.parallel.layers.experts import ParallelExperts
from opdeck.parallel.layers.linear import ColumnParallelLinear
from opdeck.parallel.parallelize import local_shard_ranges
from opdeck.parallel.shards.state import layer_of
from opdeck.testing import run_on_ranks

LEAST = 121  # architectures that must be sharded


def results(model):
    logits = model(**batch()).logits
    (logits * torch.linspace(-1, 1, logits.numel()).view_as(logits).mul(99).sin()).sum().backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return logits, {
        n: g.full_tensor() if hasattr(g, "full_tensor") else g for n, g in grads.items()
    }


def text(model):
    return model.generate(**batch(), max_new_tokens=3, do_sample=False)


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-3))


def outcome(name):
    if (stock := tiny_model(name)) is None:
        return "no tiny model", ""
    try:
        ours = opdeck.inject_model(copy.deepcopy(stock), tp_size=dist.get_world_size())
    except ValueError as refusal:
        return "refused", str(refusal).partition(". ")[0]
    try:
        expected, grads = results(stock)
    except Exception:
        return "no tiny model", ""
    actual, found = results(ours)
    errors = {"logits": error(actual.detach(), expected.detach())}
    scale = max(grad.norm() for grad in grads.values()) * 1e-4  # some are zero but for rounding
    for key, grad in grads.items():
        errors[key] = float((found[key] - grad).norm() / grad.norm().clamp(min=scale))
    try:
        written = text(stock)
    except Exception:
        written = None
    errors["text"] = 0 if written is None else float(not torch.equal(text(ours), written))
    if not errors[worst := max(errors, key=errors.get)] < 2e-3:
        return "WRONG", f"{worst} is off by {errors[worst]:.2g}"
    return describe(ours)


def describe(model):
    shards, sizes = local_shard_ranges(model), Counter()
    for name, parameter in model.named_parameters():
        sizes[name in shards] += parameter.numel()
    hooks = {n: layer_of(m) for n, m in model.named_modules() if layer_of(m)}
    paired = [n for n, hook in hooks.items() if isinstance(hook, ColumnParallelLinear)]
    ways = {
        "heads": any("att" in name.lower() for name in paired),
        "features": any("att" not in name.lower() for name in paired),
        "experts": any(isinstance(hook, ParallelExperts) for hook in hooks.values()),
    }
    share = sizes[True] / sizes.total()
    detail = f"{share:.0%} of the weights; by {', '.join(filter(ways.get, ways)) or 'outputs'}"
    return "split" if share >= 0.5 else "under half", detail


def sweep(names):
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    outcomes = {}
    for name in names:
        try:
            outcomes[name] = outcome(name)
        except Exception as crash:
            outcomes[name] = "CRASHED", repr(crash)[:200]
        if dist.get_rank() == 0:
            print(f"{name:<28}{outcomes[name][0]:<15}{outcomes[name][1]}", flush=True)
    return outcomes


def main(names):
    outcomes = run_on_ranks(sweep, 2, names or every_name(), timeout=3000)[0]
    counts = Counter(verdict for verdict, _ in outcomes.values())
    print(
        f"Of {len(outcomes)}:", ", ".join(f"{n} {verdict}" for verdict, n in counts.most_common())
    )
    return bool(counts["WRONG"] or counts["CRASHED"] or (not names and counts["split"] < LEAST))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
