"""Two ranks against the stock model on one, with one thread a rank; and the all-reduce.

It starts its own ranks. Under torchrun it takes the launcher's two, which may be on two hosts.
"""

import argparse
import copy
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from opdeck._utils.imports import require
from opdeck._utils.tensors import is_dtensor
from opdeck.accelerator import get_accelerator, init_distributed
from opdeck.bench.ranks import training
from opdeck.bench.ranks.timing import device, largest, race_in_step
from opdeck.bench.results import OURS, Case, Goal
from opdeck.integrations.transformers.running.console import quiet_transformers
from opdeck.testing import run_on_ranks

_Result = TypeVar("_Result")

_RANKS = 2
_TOKENS = 20
_PATIENCE = 24 * 3600  # in seconds: the ranks may have models to download
# The class in transformers, and the speed-up that is the target.
_MODELS = {
    "google-t5/t5-small": ("T5ForConditionalGeneration", 1.3),
    "FacebookAI/roberta-base": ("RobertaForMaskedLM", 1.5),
}
_MESSAGES = {"3 KB": 768, "60 KB": _TOKENS * 768, "4 MB": 1 << 20}  # in fp32 values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only", choices=("inference", "training"), help="measure one of the two (default: both)"
    )


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    require("transformers", "transformers")
    halves = [options.only] if options.only else ["inference", "training"]
    with tempfile.TemporaryDirectory(prefix="opdeck-bench-") as folder:
        if "training" in halves:
            training.save_random_model(folder, options.quick)
        job = (halves, folder, options.seconds, options.quick)
        if "WORLD_SIZE" in os.environ:
            init_distributed()
            if dist.get_world_size() != _RANKS:
                raise RuntimeError(f"this suite takes {_RANKS} ranks, not {dist.get_world_size()}")
            yield from _measure(*job)
            return
        accelerator = get_accelerator()
        if accelerator.device_name() != "cpu" and accelerator.device_count() < _RANKS:
            raise RuntimeError(f"this suite needs {_RANKS} devices, or DS_ACCELERATOR=cpu")
        yield from _on_ranks(_measure, _RANKS, *job)[0]
        if "training" in halves and not options.quick:
            one, two = (max(_on_ranks(training.peak_bytes, n, folder)) for n in (1, _RANKS))
            figures: dict[str, float | str] = {
                "one process, MB": one / 1e6,
                "a rank, MB": two / 1e6,
            }
            yield Case("training: peak memory", {}, figures=figures)
            yield Goal("training: a rank's share of the peak memory", two / one, 0.65, at_most=True)


def _on_ranks(function: Callable[..., _Result], ranks: int, *args: Any) -> list[_Result]:
    try:
        return run_on_ranks(function, ranks, *args, timeout=_PATIENCE)
    except Exception as error:
        raise RuntimeError(f"a rank failed: {error.__cause__ or error}") from None


def _measure(halves: list[str], folder: str, seconds: float, quick: bool) -> list[Case | Goal]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    results: list[Case | Goal] = []
    if "inference" in halves:
        with torch.no_grad():
            for label in list(_MESSAGES)[: 1 if quick else None]:
                results += _all_reduce(label, seconds)
            for name in list(_MODELS)[: 1 if quick else None]:
                results += _model(name, 3 * seconds)
    if "training" in halves:
        results += training.race(folder, 30 * seconds, with_peers=not quick)
    return results


def _all_reduce(label: str, seconds: float) -> Iterator[Case | Goal]:
    from opdeck.ops import all_reduce_sum

    x = torch.randn(_RANKS, _MESSAGES[label], device=device())[dist.get_rank()]

    def through_the_group() -> Tensor:
        total = x.clone()
        dist.all_reduce(total)
        return total

    torch.testing.assert_close(all_reduce_sum(x), through_the_group())
    contenders = {OURS: lambda: all_reduce_sum(x), str(dist.get_backend()): through_the_group}
    times = race_in_step(contenders, seconds, repeats=20)
    yield Case(f"all-reduce of {label}", times)
    if label == "3 KB" and x.is_cpu:
        yield Goal(f"all-reduce of {label}: µs", times[OURS] * 1e6, 50, at_most=True)


def _model(name: str, seconds: float) -> Iterator[Case | Goal]:
    from opdeck.inject import inject_model
    from opdeck.parallel.runtime.scope import Scope

    class_name, target = _MODELS[name]
    loader = getattr(quiet_transformers(), class_name)
    stock = loader.from_pretrained(name, dtype=torch.float32).to(device())
    ids = torch.randint(5, stock.config.vocab_size, (1, _TOKENS), device=device())
    inputs = {"input_ids": ids}
    if stock.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids.flip(1)
    sharded = inject_model(copy.deepcopy(stock), tp_size=_RANKS)
    error = float((sharded(**inputs).logits - stock(**inputs).logits).abs().max())
    if not error < 1e-3:
        raise RuntimeError(f"{name}: the tensor-parallel logits are off by {error:.2g}")

    def on_the_first_rank() -> None:
        if dist.get_rank() == 0:
            stock(**inputs)

    contenders = {OURS: lambda: sharded(**inputs), "stock": on_the_first_rank}
    # Where shards run on oneDNN, a copy without it shows what the second rank alone gives.
    plain = copy.deepcopy(sharded)
    for module in plain.modules():
        if isinstance(module.forward, Scope) and module.forward.uses_onednn:
            module.forward.uses_onednn = False
            contenders[f"{OURS} without oneDNN"] = lambda: plain(**inputs)
    times = race_in_step(contenders, seconds)
    share = largest(_parameters(sharded) / _parameters(stock))
    label = name.partition("/")[2]
    figures: dict[str, float | str] = {"share of parameters": share, "logit error": error}
    yield Case(f"{label}, {_TOKENS} tokens", times, figures=figures)
    yield Goal(f"{label}: speed-up on {_RANKS} ranks", times["stock"] / times[OURS], target)
    yield Goal(f"{label}: a rank's share of the parameters", share, 0.8, at_most=True)


def _parameters(model: nn.Module) -> int:
    """Those that this rank holds."""
    return sum((p.to_local() if is_dtensor(p) else p).numel() for p in model.parameters())
