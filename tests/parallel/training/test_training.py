"""Training tensor-parallel models on a mesh, against one process."""

import contextlib
import copy
import functools
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from parallel import rank_checks
from parallel.comparing import (
    TIED_LLAMA,
    assert_same_everywhere,
    assert_same_gradients,
    assert_same_parameters,
    counting_collectives,
    split,
    whole,
)
from parallel.moved_targets import moved
from parallel.tiny_models import VOCABULARY, build, padded_batch
from parallel.user_modules import HEADS, Attention
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from opdeck.integrations.deepspeed.sharded_models import init_engine
from opdeck.ops.adam import AdamBuilder
from opdeck.ops.all_reduce import functions
from opdeck.optim import FusedAdamW
from opdeck.parallel import clip_grad_norm_

checks = rank_checks.RankChecks(__name__)
BOTH = {"sequence_parallel": True, "loss_parallel": True}
NO_DROPOUT = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)


def run_checks(labels):
    return rank_checks.run(checks, labels)


@functools.cache
def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def even_llama(**changes):
    sizes = {"num_key_value_heads": 2, "num_attention_heads": 4}
    return build(TIED_LLAMA, **sizes, **changes).train()


def with_fsdp(model):
    blocks = model.model.layers if hasattr(model, "model") else model.transformer.h
    for part in (*blocks, model):
        fully_shard(part, mesh=square()["dp"])
    return model


def with_ddp(model):
    return DistributedDataParallel(model, process_group=square()["dp"].get_group())


def train(model, optimizer, rows, clip, steps=20):
    """Each step accumulates two batches, of which this process takes `rows`."""
    data = torch.randint(VOCABULARY, (steps, 2, 4, 9), generator=torch.Generator().manual_seed(1))
    history = []
    for batches in data:
        total = 0
        for number, ids in enumerate(batches[:, rows]):
            is_held = number == 0 and hasattr(model, "no_sync")
            with model.no_sync() if is_held else contextlib.nullcontext():
                (loss := model(ids, labels=ids).loss / 2).backward()
            total += loss.detach()
        history.append(torch.stack([total, whole(clip(model.parameters(), 0.5))]))
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(history)


def own_rows():
    return slice(start := 2 * square()["dp"].get_local_rank(), start + 2)


TORCHS = torch.nn.utils.clip_grad_norm_
MESHES = {
    "FSDP2": (TIED_LLAMA, with_fsdp, TORCHS, {}),
    "FSDP2, fused heads": ("gpt2", with_fsdp, clip_grad_norm_, {}),
    "FSDP2, sequence and loss": (TIED_LLAMA, with_fsdp, clip_grad_norm_, BOTH),
    "FSDP2, experts": ("mixtral", with_fsdp, clip_grad_norm_, {}),
    "DDP": (TIED_LLAMA, with_ddp, TORCHS, {}),
    "DDP, sequence and loss": ("gpt2", with_ddp, clip_grad_norm_, BOTH),
}


@checks.on(4, each=MESHES)
def twenty_steps_follow_one_process(case):
    name, wrap, clip, options = case
    stock = build(name, **NO_DROPOUT if name == "gpt2" else {}).train()
    ours = split(stock, tp_size=1, device_mesh=square()["tp"], **options)
    ours.gradient_checkpointing_enable()
    ours = wrap(ours)
    expected = train(stock, torch.optim.AdamW(stock.parameters(), 3e-3), slice(None), TORCHS)
    assert (expected[:, 1] > 0.5).all()  # so that every step is clipped
    actual = train(ours, FusedAdamW(ours.parameters(), 3e-3), own_rows(), clip, 20)
    dist.all_reduce(actual, dist.ReduceOp.AVG, square()["dp"].get_group())
    assert_close(actual[:, 0], expected[:, 0], rtol=0, atol=1e-4)
    assert_close(actual[:, 1], expected[:, 1], rtol=1e-3, atol=0)


class Branches(torch.nn.Module):
    """Only the first replica takes one branch, and none takes the other."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.sometimes, self.never = (torch.nn.Linear(VOCABULARY, 1) for _ in range(2))

    def forward(self, ids, replica):
        logits = self.body(ids).logits
        return (logits if replica else self.sometimes(logits)).square().mean()


def replicated(stock, **options):
    return split(stock, tp_size=1, device_mesh=square()["tp"], **options)


def gradients(model):
    return {n: None if p.grad is None else whole(p.grad) for n, p in model.named_parameters()}


DDP_OPTIONS = {
    "none": {},
    "find unused": {"find_unused_parameters": True},
    "static graph": {"static_graph": True},
    "bucket views": {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.01},
}


@checks.on(4, each=DDP_OPTIONS)
def ddp_averages_what_any_replica_used(options):
    stock, ids = Branches(even_llama()), torch.randint(VOCABULARY, (2, 1, 5))
    ours, replica = copy.deepcopy(stock), square()["dp"].get_local_rank()
    ours.body = replicated(stock.body)
    parameters = list(ours.parameters())
    ddp = DistributedDataParallel(ours, device_mesh=square()["dp"], **options)
    assert ddp.module is ours and list(map(id, ddp.parameters())) == list(map(id, parameters))
    for is_cleared in (True, False, True):
        ((stock(ids[0], 0) + stock(ids[1], 1)) / 2).backward()
        ddp(ids[replica], replica).backward()
        assert_close(gradients(ours), gradients(stock), rtol=1e-3, atol=1e-5)
        assert ours.never.weight.grad is None
        if is_cleared:
            stock.zero_grad(), ddp.zero_grad()


@checks.on(4, each={"plain": None, "reentrant": True})
def ddp_takes_passes_in_any_order(is_reentrant):
    stock, ids = even_llama(), torch.randint(VOCABULARY, (3, 2, 1, 5))
    ours, replica = replicated(stock), square()["dp"].get_local_rank()
    if is_reentrant:
        ours.gradient_checkpointing_enable({"use_reentrant": True})
    ddp = with_ddp(ours)
    first, second, third = (ddp(each[replica], labels=each[replica]).loss for each in ids)
    first.backward()
    (second + third).backward()
    sum(stock(each[:, 0], labels=each[:, 0]).loss for each in ids).backward()
    assert_close(gradients(ours), gradients(stock), rtol=1e-3, atol=1e-5)


class Recomputes(torch.nn.Module):
    """It uses `gain` in a reentrant checkpoint and after it, and `table` has a sparse gradient."""

    def __init__(self):
        super().__init__()
        self.table, self.attention = torch.nn.Embedding(9, 32, sparse=True), Attention()
        self.gain, self.own = (torch.nn.Parameter(torch.randn(32)) for _ in range(2))

    def forward(self, ids, is_recomputed):
        x = self.table(ids)
        if is_recomputed:
            x = checkpoint(lambda x: self.attention(x * self.gain), x, use_reentrant=True)
        else:
            x = self.attention(x * self.gain)
        return (x * self.gain + self.own).square().mean()


@checks.on(4, each={"shared memory": None, "overlapped": allreduce_hook})
def ddp_loses_no_gradient_to_a_reentrant_checkpoint(hook):
    stock, ids = Recomputes(), torch.randint(9, (2, 1, 5))
    replica = square()["dp"].get_local_rank()
    for is_view, is_recomputed in ((False, True), (True, True), (True, replica == 0)):
        ours = copy.deepcopy(stock)
        ours.attention = replicated(stock.attention, injection_policy={Attention: HEADS})
        ours._ddp_params_and_buffers_to_ignore = ["own", ".own"]
        ddp = DistributedDataParallel(
            ours, device_mesh=square()["dp"], gradient_as_bucket_view=is_view, bucket_cap_mb=0.001
        )
        if hook:
            ddp.register_comm_hook(ddp.process_group, hook)
        for set_to_none in (True, False, False):
            ddp.zero_grad(set_to_none), stock.zero_grad()
            ddp.forward(ids[replica], is_recomputed).backward()  # which runs no hook of the module
            stock(ids[:, 0], False).backward()
            (stock.own.grad,) = torch.autograd.grad(stock(ids[replica], False), stock.own)
            actual, expected = (
                {name: grad.to_dense() for name, grad in gradients(model).items()}
                for model in (ours, stock)
            )
            assert_close(actual, expected)


@checks.on(4)
def ddp_sums_in_shared_memory_and_outlives_a_failed_pass():
    stock, ids = even_llama(), torch.randint(VOCABULARY, (2, 1, 5))
    ours, own = replicated(stock), ids[square()["dp"].get_local_rank()]
    ddp = with_ddp(ours)
    with ours.lm_head.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        ddp(own, labels=own).loss.backward()
    ddp.zero_grad()
    with counting_collectives() as found:
        ddp(own, labels=own).loss.backward()
    assert sum(p.to_local().nbytes for p in ours.parameters()) in found["sum"]
    stock(ids[:, 0], labels=ids[:, 0]).loss.backward()
    assert_same_gradients(ours, stock)


@checks.on(4)
def fully_shard_without_its_check_is_refused_at_the_first_call():
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    plain, ids = replicated(even_llama()), torch.tensor([[3, 4]])
    ours = with_fsdp(replicated(even_llama()))
    with moved(sys.modules[FSDPParamGroup.__module__], "FSDPParamGroup"):
        plain(ids)
        with pytest.raises(RuntimeError, match="FSDP over a tensor-parallel model does not work"):
            ours(ids)


@checks.on(4)
def ddp_may_be_compiled():
    stock, x = Attention(), torch.randn(2, 1, 5, 32)
    ours = replicated(stock, injection_policy={Attention: HEADS})
    compiled = torch.compile(with_ddp(ours), backend="aot_eager")
    for _ in range(2):
        compiled(x[square()["dp"].get_local_rank()]).square().mean().backward()
        stock(x[:, 0]).square().mean().backward()
    assert_close(gradients(ours), gradients(stock))


@checks.on(4)
def ddp_reduces_its_buckets_while_backward_runs():
    ours, ids, waiting = replicated(even_llama()), torch.randint(VOCABULARY, (1, 5)), []
    ddp = DistributedDataParallel(ours, device_mesh=square()["dp"], bucket_cap_mb=0.01)

    def note(group, bucket):
        waiting.append(sum(parameter.grad is None for parameter in ours.parameters()))
        return allreduce_hook(group, bucket)

    ddp.register_comm_hook(ddp.process_group, note)
    for _ in range(2):  # the first pass finds the order of the buckets
        waiting.clear(), ddp.zero_grad()
        ddp(ids, labels=ids).loss.backward()
    assert waiting[0] > 10 and waiting[-1] == 0
    waiting.clear()
    with ddp.no_sync():
        ddp(ids, labels=ids).loss.backward()
    assert not waiting
    with pytest.raises(RuntimeError, match="does not support join"), ddp.join():
        pass


@checks.on(4)
def ddp_gives_every_replica_the_first_ones_codes_and_adapters():
    stock, replica = even_llama(), square()["dp"].get_local_rank()
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter.mul_(1 + replica)
    torch.manual_seed(replica)
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    ours = get_peft_model(replicated(stock, quantize="int8"), config)
    ddp, ids = with_ddp(ours), torch.arange(5)[None]
    assert_same_everywhere(ours(ids).logits)
    ddp(ids + replica, labels=ids).loss.backward()
    grads = [grad.flatten() for grad in gradients(ours).values() if grad is not None]
    assert len(grads) == 28
    assert_same_everywhere(torch.cat(grads))


@checks.on(2)
def fused_adam_runs_its_kernel_on_the_shards():
    stock = even_llama()
    ours, ids = split(stock), torch.randint(VOCABULARY, (2, 5))
    for model, kind in ((stock, torch.optim.AdamW), (ours, FusedAdamW)):
        model(ids, labels=ids).loss.backward()
        with torch.profiler.profile() as profile:
            kind(model.parameters(), 1e-3, eps=1e-4).step()
    assert_same_parameters(ours, stock)
    names = {event.name for event in profile.events()}
    assert "opdeck::adam_" in names and "aten::addcdiv_" not in names
    assert AdamBuilder().kernel().library


@checks.on(4, each={"alone": {}, "sequence and loss": BOTH})
def with_dropout_the_replicas_stay_equal(options):
    ours = split(build("gpt2").train(), tp_size=1, device_mesh=square(), **options)
    ours.gradient_checkpointing_enable()
    torch.manual_seed(dist.get_rank())
    train(with_ddp(ours), FusedAdamW(ours.parameters(), 3e-3), own_rows(), clip_grad_norm_, 5)
    replicas = [p.to_local().flatten() for p in ours.parameters() if p.placements[0].is_replicate()]
    assert_same_everywhere(torch.cat(replicas))


@checks.on(2, each={"alone": {}, "sequence": BOTH})
def checkpointing_draws_the_same_dropout_again(options):
    models = [split(build("gpt2").train(), **options)]
    for is_reentrant in (False, True):
        models.append(copy.deepcopy(models[0]))
        models[-1].gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    ids, grads = torch.randint(VOCABULARY, (2, 7)), []
    for model in models:
        torch.manual_seed(1)
        model(ids, labels=ids).loss.backward()
        grads.append([p.grad.to_local() for p in model.parameters()])
    assert_close(grads[1], grads[0])
    assert_close(grads[2], grads[0])


@checks.on(2, each={"alone": {}, "sequence": {"sequence_parallel": True}})
def every_way_of_checkpointing_a_block_with_a_parameter_of_its_own(options):
    stock, ids = even_llama(), torch.randint(VOCABULARY, (2, 7))

    class Scaled(GradientCheckpointingLayer):
        def __init__(self, block):
            super().__init__()
            self.norm, self.mlp = block.input_layernorm, block.mlp
            self.gain = torch.nn.Parameter(torch.randn(72))

        def forward(self, x, **_):
            return x + self.gain * self.mlp(self.norm(x))

    stock.model.layers[1] = Scaled(stock.model.layers[1])
    stock(ids, labels=ids).loss.backward()
    for is_reentrant in (False, True, None):
        ours = split(stock, **options)
        if is_reentrant is None:
            apply_activation_checkpointing(ours, check_fn=list(ours.model.layers).__contains__)
        else:
            ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        ours(ids, labels=ids, use_cache=False).loss.backward()
        assert_same_gradients(ours, stock)


@checks.on(2)
def dropout_on_heads_differs_by_rank_and_by_layer():
    ours, masks = split(even_llama(attention_dropout=0.5)), []
    ours.config._attn_implementation = "eager"
    for layer in ours.model.layers:
        layer.self_attn.register_forward_hook(lambda _, x, y: masks.append(y[1] == 0))
    ours(torch.randint(VOCABULARY, (1, 12)))
    dist.all_gather_object(everyones := [None, None], masks)
    assert len({str(mask.tolist()) for masks in everyones for mask in masks}) == 4


@checks.on(2, 3, each=[TIED_LLAMA, "gpt2", "t5", "llama, one key head, biases", "gpt-oss"])
def clipping_sees_the_whole_model(name):
    stock = build(name)
    inputs, first = padded_batch(stock), split(stock)
    for clip in (TORCHS, clip_grad_norm_):
        for order in (2, 1, float("inf")):
            theirs, ours = copy.deepcopy(stock), copy.deepcopy(first)
            for model in (theirs, ours):
                model(**inputs).logits[0].square().mean().backward()
            expected = TORCHS(theirs.parameters(), 0.01, order)
            assert_close(whole(clip(ours.parameters(), 0.01, order)), expected, rtol=1e-4, atol=0)
            assert_close(TORCHS(theirs.parameters(), 1), clip_grad_norm_(ours.parameters(), 1))


@checks.on(2)
def our_clipping_also_takes_plain_parameters():
    stock, head = even_llama(), torch.nn.Linear(VOCABULARY, 1)
    models = [torch.nn.ModuleList([m, copy.deepcopy(head)]) for m in (stock, split(stock))]
    for body, last in models:
        last(body(torch.tensor([[3, 4]])).logits).sum().backward()
    with pytest.raises(RuntimeError, match="Tensor and DTensor"):
        TORCHS(models[1].parameters(), 1)
    assert_close(clip_grad_norm_(models[1].parameters(), 1), TORCHS(models[0].parameters(), 1))
    assert_close(models[1][1].weight.grad, models[0][1].weight.grad)
    models[1][1].bias.grad.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="norm is nan"):
        clip_grad_norm_(models[1].parameters(), 1, error_if_nonfinite=True)


@checks.on(2)
def a_llama_layer_sums_twice_each_way():
    ids, counts = torch.randint(VOCABULARY, (2, 8)), []
    for layers in (1, 3):
        ours = split(even_llama(num_hidden_layers=layers))
        with counting_collectives() as forward:
            loss = ours(ids, labels=ids).loss
        with counting_collectives() as backward:
            loss.backward()
        counts.append((len(forward["sum"]), len(backward["sum"])))
        # Three numbers from each rank, and the logits. No random state.
        assert forward["gather"] == [2 * 3 * 8, 2 * 8 * VOCABULARY * 4]
        # Ten from each, for the gradients of the loss, the logits and the last hidden states.
        assert backward["gather"] == [2 * 10 * 8] * 3
    assert counts == [(1 + 2, 1 + 2), (1 + 6, 1 + 6)]


@checks.on(2, 3, each=[TIED_LLAMA, "gpt2", "qwen3", "gemma", "phi3", "gpt-neox", "mixtral"])
def split_positions_and_a_split_loss(name):
    stock = build(name, **NO_DROPOUT if name == "gpt2" else {}).train()
    ours, inputs = split(stock, **BOTH), padded_batch(stock)
    inputs["labels"] = inputs["input_ids"].where(inputs["attention_mask"] == 1, -100)
    inputs["labels"][1, 3] = -100  # a pad would have to predict it
    expected, actual = stock(**inputs), ours(**inputs)
    assert isinstance(actual.logits, DTensor)
    assert_close(actual.logits.full_tensor()[0], expected.logits[0], rtol=1e-4, atol=1e-4)
    assert_close(actual.loss, expected.loss)
    expected.loss.backward(), actual.loss.backward()
    assert_same_gradients(ours, stock)
    short = torch.tensor([[5]])  # some ranks get no position
    assert_close(ours(short).logits, stock(short).logits, rtol=1e-4, atol=1e-4)
    assert_close(ours.eval()(**inputs).logits[0], expected.logits[0], rtol=1e-4, atol=1e-4)


@checks.on(2)
def a_sharded_layer_that_is_a_blocks_own_child_gets_all_positions():
    stock, ids = even_llama(), torch.randint(VOCABULARY, (2, 7))

    class Projected(torch.nn.Module):
        def __init__(self, block):
            super().__init__()
            self.norm, self.mlp = block.input_layernorm, block.mlp
            self.projection = torch.nn.Linear(72, 72)

        def forward(self, x, **_):
            return x + self.mlp(self.norm(x + self.projection(x)))

    stock.model.layers[1] = Projected(stock.model.layers[1])
    ours = split(stock, sequence_parallel=True)
    assert ours.model.layers[1].projection.weight.placements[0].is_shard()
    for model in (stock, ours):
        model(ids, labels=ids).loss.backward()
    assert_same_gradients(ours, stock)


@checks.on(2)
def split_positions_over_the_process_group():
    with mock.patch.object(functions, "channel_of", lambda group: None):
        split_positions_and_a_split_loss(TIED_LLAMA)


@checks.on(2)
def the_norms_see_half_the_positions_and_no_logits_are_gathered():
    ours, seen = split(even_llama(vocab_size=5000), **BOTH), []
    ours.model.layers[1].input_layernorm.register_forward_hook(lambda _, x, y: seen.append(y.shape))
    ids = torch.randint(5000, (2, 8))
    with counting_collectives() as found:
        ours(ids, labels=ids, num_items_in_batch=3).loss.backward()
    assert seen == [(2, 4, 72)]
    assert max(found["gather"] + found["sum"]) == 2 * 8 * 72 * 4
    with pytest.raises(IndexError, match="outside the vocabulary"):
        ours(ids, labels=ids + 5000)
    with pytest.raises(RuntimeError, match="only some positions"):
        ours(ids, output_hidden_states=True)


@checks.on(2)
def a_wrapper_over_the_same_ranks_is_refused():
    for quantize in (None, "int8"):
        ours, ids = split(even_llama(), quantize=quantize), torch.tensor([[3, 4]])
        expected = ours(ids).logits
        with pytest.raises(ValueError, match=r"average ranks \[0, 1\]"):
            DistributedDataParallel(ours)
        with pytest.raises(ValueError, match="would corrupt"):
            FullyShardedDataParallel(ours)
        with pytest.raises(ValueError, match="DeepSpeedEngine would corrupt"):
            init_engine(lambda engine, args, model: None, None, None, ours)
        for mesh in (None, ours.model.norm.weight.device_mesh):
            with pytest.raises(ValueError, match="fully_shard would average"):
                fully_shard(ours if mesh else ours.model, mesh=mesh)
        assert torch.equal(ours(ids).logits, expected)


@checks.on(4)
def a_mesh_that_does_not_say_where_to_shard():
    with pytest.raises(ValueError, match="none is named 'tp'"):
        split(even_llama(), tp_size=1, device_mesh=init_device_mesh("cpu", (2, 2)))
    with pytest.raises(ValueError, match="tp_size is 4, but device_mesh has 2"):
        split(even_llama(), device_mesh=square()["tp"])


test_on_ranks = checks.as_test()
