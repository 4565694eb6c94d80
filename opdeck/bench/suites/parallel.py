"""Two ranks against the stock model on one, with one thread a rank; and the all-reduce."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from opdeck._optional import require
from opdeck.accelerator import get_accelerator
from opdeck.bench.results import OURS, Case, Goal
from opdeck.bench.tasks import quiet_transformers
from opdeck.testing import run_on_ranks

_RANKS = 2
_TOKENS = 20
_MIN_ROUNDS = 5
_PATIENCE = 24 * 3600  # in seconds: the ranks may have models to download
# The class in transformers, and the speed-up that is the target.
_MODELS = {
    "google-t5/t5-small": ("T5ForConditionalGeneration", 1.3),
    "FacebookAI/roberta-base": ("RobertaForMaskedLM", 1.5),
}
_MESSAGES = {"3 KB": 768, "60 KB": _TOKENS * 768, "4 MB": 1 << 20}  # in fp32 values


def run(options: argparse.Namespace) -> Iterator[Case | Goal]:
    require("transformers", "transformers")
    accelerator = get_accelerator()
    if accelerator.device_name() != "cpu" and accelerator.device_count() < _RANKS:
        raise RuntimeError(f"this suite needs {_RANKS} devices, or DS_ACCELERATOR=cpu")
    try:
        results = run_on_ranks(_measure, _RANKS, options.seconds, options.quick, timeout=_PATIENCE)
    except Exception as error:
        raise RuntimeError(f"a rank failed: {error.__cause__ or error}") from None
    yield from results[0]


def _measure(seconds: float, quick: bool) -> list[Case | Goal]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    results: list[Case | Goal] = []
    with torch.no_grad():
        for label in list(_MESSAGES)[: 1 if quick else None]:
            results += _all_reduce(label, seconds)
        for name in list(_MODELS)[: 1 if quick else None]:
            results += _model(name, 3 * seconds)
    return results


def _all_reduce(label: str, seconds: float) -> Iterator[Case | Goal]:
    from opdeck.ops.all_reduce import all_reduce_sum

    x = torch.randn(_RANKS, _MESSAGES[label], device=_device())[dist.get_rank()]

    def through_the_group() -> Tensor:
        total = x.clone()
        dist.all_reduce(total)
        return total

    torch.testing.assert_close(all_reduce_sum(x), through_the_group())
    contenders = {OURS: lambda: all_reduce_sum(x), str(dist.get_backend()): through_the_group}
    times = _race_in_step(contenders, seconds, repeats=20)
    yield Case(f"all-reduce of {label}", times)
    if label == "3 KB" and x.is_cpu:
        yield Goal(f"all-reduce of {label}: µs", times[OURS] * 1e6, 50, at_most=True)


def _model(name: str, seconds: float) -> Iterator[Case | Goal]:
    from opdeck.inject import inject_model
    from opdeck.parallel import OneDnnLinear

    class_name, target = _MODELS[name]
    loader = getattr(quiet_transformers(), class_name)
    stock = loader.from_pretrained(name, dtype=torch.float32).to(_device())
    ids = torch.randint(5, stock.config.vocab_size, (1, _TOKENS), device=_device())
    inputs = {"input_ids": ids}
    if stock.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids.flip(1)
    split = inject_model(copy.deepcopy(stock), tp_size=_RANKS)
    error = float((split(**inputs).logits - stock(**inputs).logits).abs().max())
    if not error < 1e-3:
        raise RuntimeError(f"{name}: the split model's logits are off by {error:.2g}")

    def on_the_first_rank() -> None:
        if dist.get_rank() == 0:
            stock(**inputs)

    contenders = {OURS: lambda: split(**inputs), "stock": on_the_first_rank}
    # Where slices run on oneDNN, a twin without it shows what the second rank alone gives.
    twin = copy.deepcopy(split)
    for module in twin.modules():
        if isinstance(module, OneDnnLinear):
            module.__class__ = nn.Linear  # type: ignore[assignment]
            contenders[f"{OURS} without oneDNN"] = lambda: twin(**inputs)
    times = _race_in_step(contenders, seconds)
    share = _largest(_parameters(split) / _parameters(stock))
    label = name.partition("/")[2]
    figures: dict[str, float | str] = {"share of parameters": share, "logit error": error}
    yield Case(f"{label}, {_TOKENS} tokens", times, figures=figures)
    yield Goal(f"{label}: speed-up on {_RANKS} ranks", times["stock"] / times[OURS], target)
    yield Goal(f"{label}: a rank's share of the parameters", share, 0.8, at_most=True)


def _race_in_step(
    contenders: Mapping[str, Callable[[], object]], seconds: float, repeats: int = 1
) -> dict[str, float]:
    """Like `race`, but every rank makes the same calls, and a turn lasts as long as its slowest."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    deadline, rounds = time.perf_counter() + seconds, 0
    while _largest(rounds < _MIN_ROUNDS or time.perf_counter() < deadline):
        rounds += 1
        for name, call in contenders.items():
            call()  # brings the ranks together, and warms the caches
            get_accelerator().synchronize()
            began = time.perf_counter()
            for _ in range(repeats):
                call()
            get_accelerator().synchronize()
            times[name].append(_largest(time.perf_counter() - began) / repeats)
    return {name: statistics.median(turns) for name, turns in times.items()}


def _largest(value: float) -> float:
    values = torch.tensor([float(value)], device=_device())
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return float(values)


def _parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _device() -> str:
    return get_accelerator().current_device_name()
