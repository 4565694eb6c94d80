"""A training step on two ranks: forward, backward, clipping and AdamW, in float32.

The model has SmolLM2-135M's shapes and random weights. Its 9 heads on 3 are 6 on 2 of the same
total width, since the peers need heads that the ranks divide.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from opdeck.accelerator import get_accelerator
from opdeck.bench.results import OURS, Case, Goal
from opdeck.integrations.transformers.running.console import quiet_transformers

from .timing import device, race_in_step

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TOKENS, _RATE, _MAX_NORM = 256, 1e-4, 1.0
_SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "use_cache": False,
}
_STOCK = "stock"

Step = Callable[[Tensor], Tensor]


def save_random_model(folder: str, is_small: bool) -> None:
    transformers = quiet_transformers()
    small = {"vocab_size": 512, "num_hidden_layers": 1} if is_small else {}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SHAPE | small))
    model.should_save_on_this_rank = bool  # each host needs its own
    model.save_pretrained(folder)


def race(folder: str, seconds: float, *, with_peers: bool) -> Iterator[Case | Goal]:
    steps = {OURS: _ours(folder), _STOCK: _stock(folder)}
    if with_peers:
        steps[f"{OURS} with sequence_parallel"] = _ours(folder, sequence_parallel=True)
        steps["transformers' tp_plan"] = _transformers(folder)
        if importlib.util.find_spec("deepspeed"):
            with contextlib.redirect_stdout(sys.stderr):
                steps["DeepSpeed's AutoTP"] = _deepspeed(folder)
    ids = _tokens(folder)
    # The second loss shows the first step's gradients and update.
    losses = {name: [float(step(ids).detach()) for _ in range(2)] for name, step in steps.items()}
    for name, found in losses.items():
        if not all(abs(a - b) < 2e-3 for a, b in zip(found, losses[_STOCK], strict=True)):
            raise RuntimeError(
                f"{name}'s losses are {found}, and the stock model's {losses[_STOCK]}"
            )
    if dist.get_rank():
        steps[_STOCK] = torch.clone  # it only waits
    contenders = {
        name: functools.partial(_on_new_tokens, step, folder) for name, step in steps.items()
    }
    times = race_in_step(contenders, seconds)
    yield Case(f"training step, {_TOKENS} tokens", times)
    for name in steps:
        if not name.startswith(OURS):
            target = 1.6 if name == _STOCK else 1.0
            yield Goal(f"training: speed-up over {name}", times[name] / times[OURS], target)


def peak_bytes(folder: str) -> int:
    """Of a process that loads the model, whole or its shards, and takes some steps."""
    torch.set_num_threads(1)
    step = _stock(folder) if dist.get_world_size() == 1 else _ours(folder)
    torch.manual_seed(0)
    for _ in range(3):
        step(_tokens(folder))
    return get_accelerator().max_memory_allocated()


def _on_new_tokens(step: Step, folder: str) -> None:
    step(_tokens(folder))


def _tokens(folder: str) -> Tensor:
    return torch.randint(_vocabulary(folder), (1, _TOKENS)).to(device())


@functools.cache
def _vocabulary(folder: str) -> int:
    return quiet_transformers().AutoConfig.from_pretrained(folder).vocab_size


def _load(folder: str, **options: Any) -> PreTrainedModel:
    return quiet_transformers().LlamaForCausalLM.from_pretrained(folder, **options).train()


def _step(
    model: PreTrainedModel, optimizer: torch.optim.Optimizer, clip: Callable[..., object]
) -> Step:
    def step(ids: Tensor) -> Tensor:
        (loss := model(ids, labels=ids).loss).backward()
        clip(model.parameters(), _MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _stock(folder: str) -> Step:
    model = _load(folder).to(device())
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, fused=True)
    return _step(model, optimizer, torch.nn.utils.clip_grad_norm_)


def _ours(folder: str, **options: Any) -> Step:
    from opdeck.integrations.transformers import load_model
    from opdeck.optim import FusedAdamW
    from opdeck.parallel import clip_grad_norm_

    model = load_model(folder, tp_size=dist.get_world_size(), loss_parallel=True, **options)
    model.to(device()).train()
    return _step(model, FusedAdamW(model.parameters(), _RATE), clip_grad_norm_)


def _transformers(folder: str) -> Step:
    """It mixes DTensors and plain tensors, which torch's clipping and fused AdamW refuse."""
    from transformers.distributed import DistributedConfig

    from opdeck.parallel import clip_grad_norm_

    model = _load(folder, distributed_config=DistributedConfig(tp_size=dist.get_world_size()))
    by_type: dict[type, list[Tensor]] = {}
    for parameter in model.parameters():
        by_type.setdefault(type(parameter), []).append(parameter)
    groups = [{"params": parameters} for parameters in by_type.values()]
    return _step(model, torch.optim.AdamW(groups, _RATE, fused=True), clip_grad_norm_)


def _deepspeed(folder: str) -> Step:
    import deepspeed

    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": _MAX_NORM,
        "tensor_parallel": {"autotp_size": dist.get_world_size(), "vocab_parallel_lm_head": True},
    }
    engine, *_ = deepspeed.initialize(
        model=(model := _load(folder)),
        model_parameters=model.parameters(),
        optimizer=lambda parameters: torch.optim.AdamW(parameters, _RATE, fused=True),
        config=settings,
    )

    def step(ids: Tensor) -> Tensor:
        engine.backward(loss := engine(ids, labels=ids).loss)
        engine.step()
        return loss

    return step
