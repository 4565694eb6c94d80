"""No code takes a shard for a whole weight, and no rank goes its own way in silence."""

import copy
import io
from dataclasses import dataclass, replace
from pathlib import Path
from types import MethodType, SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from parallel import rank_checks
from parallel.comparing import (
    TIED_LLAMA,
    assert_same_everywhere,
    assert_same_gradients,
    common_folder,
    split,
    whole,
)
from parallel.tiny_models import VOCABULARY, build
from parallel.user_modules import (
    HEADS,
    QUERIES,
    Attention,
    Biased,
    BiasedStack,
    Masked,
    NeedsContext,
    OneKeyHead,
    Scaled,
    context,
)
from safetensors.torch import load_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import LlamaForCausalLM

from opdeck import inject_model
from opdeck.inject import execution_path
from opdeck.parallel import Policy

checks = rank_checks.RankChecks(__name__)
IDS = torch.tensor([[5, 6, 7, 90, 91, 92]])
CLOSE = {"rtol": 1e-4, "atol": 1e-4}
MODES = {"float": None, "int8": "int8"}
SHARD = "only a shard"


def run_checks(labels):
    return rank_checks.run(checks, labels)


class Reading(LlamaForCausalLM):
    """It takes its `branch` for more tokens than the trial gives."""

    def forward(self, input_ids=None, **kwargs):
        output = super().forward(input_ids, **{**kwargs, "output_hidden_states": True})
        if input_ids.shape[1] != 5:
            output.logits = self.branch(output.hidden_states[-1])
        return output

    def branch(self, hidden):
        return hidden @ self.lm_head.weight.T


def reading(branch=None):
    model = build(TIED_LLAMA, num_hidden_layers=1)
    model.__class__ = Reading if branch is None else type("Own", (Reading,), {"branch": branch})
    return model


def small(**changes):
    sizes = {"num_key_value_heads": 2, "num_attention_heads": 4, "num_hidden_layers": 1}
    return build(TIED_LLAMA, **{**sizes, **changes})


READS = {
    "product": Reading.branch,
    "linear": lambda self, h: F.linear(h, self.get_output_embeddings().weight),
    "rows": lambda self, h: h @ F.embedding(IDS[0], self.model.embed_tokens.weight).T,
    "parameters": lambda self, h: h @ next(self.parameters()).detach()[40:].float().T,
    "shape": lambda self, h: h / self.lm_head.weight.shape[0] / len(self.lm_head.weight),
    "norm": lambda self, h: h / self.lm_head.weight.square().sum().sqrt(),
    "explicit head": lambda self, h: h @ whole(self.lm_head.weight).T,
    "explicit": lambda self, h: h * whole(self.model.layers[0].mlp.up_proj.weight).abs().mean(),
}


@checks.on(2)
def an_untried_branch_reads_the_whole_weight():
    for branch in READS.values():
        stock = reading(branch)
        ours = split(stock)
        assert len(ours.lm_head.weight.to_local()) < VOCABULARY
        for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
            with mode():
                expected, actual = stock(IDS).logits, ours(IDS).logits
            assert_close(actual, expected, **CLOSE)
        expected.sin().sum().backward(), actual.sin().sum().backward()
        assert_same_gradients(ours, stock)


@checks.on(2)
def an_untried_branch_reads_the_whole_quantized_weight():
    for branch in READS.values():
        stock = reading(branch)
        ours = split(stock, quantize="int8")
        for mode in (torch.inference_mode, torch.enable_grad):
            with mode():
                expected, actual = stock(IDS).logits, ours(IDS).logits
            assert actual.shape == expected.shape
            assert (actual - expected).norm() < 0.05 * expected.norm()
        actual.sum().backward()


@checks.on(2)
def an_untried_branch_generates_the_same_tokens():
    stock, options = reading(), {"max_new_tokens": 10, "min_new_tokens": 10}
    assert torch.equal(split(stock).generate(IDS, **options), stock.generate(IDS, **options))


@checks.on(2, each=MODES)
def a_hook_finds_the_whole_or_an_error(mode):
    stock, seen = small(), []
    ours = split(stock, quantize=mode)
    expected = ours(IDS).logits
    with ours.lm_head.register_forward_hook(lambda m, *_: seen.append(m.weight + 0)):
        ours(IDS)
    assert_close(seen[0], stock.lm_head.weight, rtol=0, atol=0.01 if mode else 0)
    layer = ours.model.layers[0].self_attn.q_proj
    for wrong in (
        lambda *_: layer.weight.norm(),
        lambda *_: sum(p.abs().sum() for p in ours.parameters()),
        lambda *_: ours.lm_head.weight.data.zero_(),
        lambda *_: ours.lm_head.weight.detach()[0].zero_(),
    ):
        with layer.register_forward_pre_hook(wrong), pytest.raises(RuntimeError, match=SHARD):
            ours(IDS)
    assert torch.equal(ours(IDS).logits, expected)


@checks.on(2, each=MODES)
def a_replaced_forward_is_not_given_the_whole_weight(mode):
    ours = split(small(), quantize=mode)
    table = ours.model.embed_tokens
    table.forward = MethodType(lambda self, ids: F.embedding(ids, self.weight), table)
    with pytest.raises(RuntimeError, match=SHARD):
        ours(IDS)


@checks.on(2, each=["qkv", "out"])
def a_forward_that_was_replaced_earlier_must_work_on_shards(name):
    def with_forward(forward):
        torch.manual_seed(0)
        layer = (model := Attention()).get_submodule(name)
        layer.forward = MethodType(forward, layer)
        return model

    def doubled(self, x):
        return F.linear(x, 2 * self.weight, self.bias)

    x, options = torch.randn(2, 5, 32), {"injection_policy": {Attention: HEADS}, "tp_size": 2}
    assert_close(inject_model(with_forward(doubled), **options)(x), with_forward(doubled)(x))
    model = with_forward(lambda self, x: F.linear(x, self.weight / self.weight.norm(), self.bias))
    expected = model(x)
    with pytest.raises(ValueError, match=f"{name}: its forward has been replaced"):
        inject_model(model, **options)
    assert torch.equal(model(x), expected)


@checks.on(2)
def a_table_by_head_is_hidden_outside_its_attention():
    for heads in (4, 5):
        ours = split(build("t5", num_heads=heads, num_layers=1))
        table = ours.encoder.block[0].layer[0].SelfAttention.relative_attention_bias
        hook = ours.lm_head.register_forward_hook(lambda *_, table=table: table.weight.sum())
        with hook, pytest.raises(RuntimeError, match=SHARD):
            ours(IDS, decoder_input_ids=IDS)


@checks.on(2)
def a_bias_that_is_tied_to_a_layers_is_hidden_too():
    ours = split(build("bert", num_hidden_layers=1))
    head = ours.cls.predictions
    assert head.bias is head.decoder.bias
    head.transform.register_forward_hook(lambda *_: head.bias.sum())
    for mode in (torch.no_grad, torch.enable_grad):
        with mode(), pytest.raises(RuntimeError, match=SHARD):
            ours(IDS)


@checks.on(2)
def a_quantized_shard_between_calls():
    stock = small()
    ours = split(stock, quantize="int8")
    expected, weight = ours(IDS).logits, ours.lm_head.weight
    assert weight.shape == stock.lm_head.weight.shape
    assert len(weight.to_local()) == 51 - dist.get_rank()
    assert_close(weight.full_tensor(), stock.lm_head.weight, rtol=0, atol=0.01)
    for use in (ours.lm_head.dequantize, weight.tolist, lambda: torch.ones(72) @ weight.T):
        with pytest.raises(RuntimeError, match=SHARD):
            use()
    torch.save(ours, file := io.BytesIO())
    file.seek(0)
    for other in (copy.deepcopy(ours), torch.load(file, weights_only=False)):
        other.tie_weights()
        other.lm_head.weight.copy_(torch.zeros(weight.shape))
        assert not other(IDS).logits.any()
        other.load_state_dict(ours.state_dict())
        assert other.bfloat16().lm_head.weight.dtype is torch.bfloat16
        assert other.lm_head.weight is other.model.embed_tokens.weight
        assert other.lm_head.weight.shape == weight.shape
        assert (other(IDS).logits - expected).norm() < 0.05 * expected.norm()
    assert torch.equal(ours(IDS).logits, expected)


@checks.on(2, each=MODES)
def a_static_cache_that_is_filled_in_chunks(mode):
    ours, options = split(build(TIED_LLAMA), quantize=mode), {"max_new_tokens": 10}
    expected = ours.generate(IDS, min_new_tokens=10, **options)
    assert execution_path(ours) == "a graph for each step"
    chunked = {"cache_implementation": "static", "prefill_chunk_size": 4}
    assert torch.equal(ours.generate(IDS, min_new_tokens=10, **options, **chunked), expected)


@checks.on(2)
def a_parameter_that_acts_on_every_head_gets_its_whole_gradient():
    stock, x = Scaled(), torch.randn(2, 5, 32)
    ours = split(stock, injection_policy={Scaled: HEADS})
    stock(x).sin().sum().backward(), ours(x).sin().sum().backward()
    assert_same_gradients(ours, stock)


@checks.on(2)
def a_module_that_runs_on_no_guess_is_verified_at_its_first_call():
    stock, x = NeedsContext(), torch.randn(2, 5, 32)
    ours = split(stock, injection_policy={NeedsContext: HEADS})
    assert_close(ours(x, context()), stock(x, context()))
    assert not ours._forward_pre_hooks
    unfused = Policy(columns="qkv", row="out", head_size=8, sizes="heads")
    ours = split(stock, injection_policy={NeedsContext: unfused})
    for _ in range(2):
        with pytest.raises(ValueError, match="policy for NeedsContext is wrong"):
            ours(x, context())


@checks.on(2)
def a_wrong_guess_does_not_refuse_a_right_policy():
    stock, x, keep = Masked(), torch.randn(2, 5, 32), torch.rand(2, 5, 1)
    assert_close(split(stock, injection_policy={Masked: HEADS})(x, keep), stock(x, keep))
    ours = split(stock, injection_policy={Masked: replace(HEADS, fused={})})
    with pytest.raises(ValueError, match="policy for Masked is wrong"):
        ours(x, keep)


@checks.on(2)
def a_first_call_is_verified_under_the_callers_autocast():
    stock, x = NeedsContext(), torch.randn(2, 5, 32).bfloat16()
    ours = split(stock, injection_policy={NeedsContext: HEADS})
    with torch.autocast("cpu"):
        assert_close(ours(x, context()), stock(x, context()), rtol=0, atol=0.02)


@checks.on(2)
def a_first_call_may_be_in_an_activation_checkpoint():
    stock, x = Masked(), torch.randn(2, 5, 32)
    ours = split(stock, injection_policy={Masked: HEADS})
    for model in (stock, ours):
        checkpoint(model, x, x[..., :1], use_reentrant=False).sin().sum().backward()
    assert_same_gradients(ours, stock)


@checks.on(2)
def a_first_call_may_take_values_for_the_ranks_own_heads():
    stock, x = BiasedStack([Biased(), Biased()]), torch.randn(2, 5, 32)
    assert_close(split(stock, injection_policy={Biased: HEADS})(x, None), stock(x, None))
    bias = torch.randn(4, 1, 5)
    state = SimpleNamespace(bias=bias.chunk(2)[dist.get_rank()])
    with pytest.raises(ValueError, match="verify=False"):
        split(stock[0], injection_policy={Biased: HEADS})(x, state)
    trusted = split(stock[0], injection_policy={Biased: replace(HEADS, verify=False)})
    assert_close(trusted(x, state), stock[0](x, SimpleNamespace(bias=bias)))


@checks.on(2, each=MODES)
def a_policy_with_partial_gradients_serves_only_inference(mode):
    stock, x = nn.Sequential(OneKeyHead()), torch.randn(2, 5, 32, requires_grad=True)
    ours = split(stock, injection_policy={OneKeyHead: QUERIES}, quantize=mode)
    assert_close(y := ours(x), stock(x), rtol=0, atol=0.02 if mode else 1e-5)
    with pytest.raises(ValueError, match=r"kv reaches 0.out .* gradients would be wrong"):
        y.sum().backward()
    assert x.grad is None


@dataclass
class Batch:
    positions: object
    cache: torch.Tensor


class TakesABatch(Attention):
    def forward(self, x, batch=None):
        return super().forward(x if batch is None else x[:, batch.positions])


@checks.on(2)
def ids_in_a_dataclass_or_an_array_are_compared():
    stock, x, rank = TakesABatch(), torch.randn(2, 5, 32), dist.get_rank()
    ours, own = split(stock, injection_policy={TakesABatch: HEADS}), torch.full([2], rank / 2)
    for ids in (torch.arange(3), torch.arange(3).numpy()):
        for model in (ours, compiled(ours)):
            with torch.no_grad():
                assert_close(model(x, Batch(ids, own)), stock(x[:, :3]))
                with pytest.raises(ValueError, match=r"batch.positions: rank 1"):
                    model(x, Batch(ids + rank, own))


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


@checks.on(2)
def a_compiled_call_compares_arguments_and_generators():
    stock, rank = Attention().eval(), dist.get_rank()
    ours, x = compiled(split(stock, injection_policy={Attention: HEADS})), torch.randn(2, 5, 32)
    with torch.no_grad():
        assert_close(ours(x), stock(x))
        with pytest.raises(ValueError, match="x: rank 1 has other values"):
            ours(x + rank)
        with pytest.raises(ValueError, match=r"rank 1 has torch.float32 \[2, 4, 32\]"):
            ours(x[:, rank:])
        torch.manual_seed(rank)
        ours(x)
        assert_same_everywhere(torch.rand(3))
        torch.rand(rank)
        with pytest.raises(ValueError, match="different random numbers"):
            ours(x)
        assert_close(ours(x), stock(x))


@checks.on(2)
def a_compiled_training_step_compares_losses_and_dropout():
    ours, rank = compiled(split(small().train())), dist.get_rank()
    ours(IDS, labels=IDS).loss.backward()
    with pytest.raises(ValueError, match="input_ids: rank 1 has other values"):
        ours(IDS + rank, labels=IDS)
    with pytest.raises(ValueError, match="different loss"):
        (ours(IDS, labels=IDS).loss * (1 + rank)).backward()
    uneven = split(Attention(heads=3, dropout=0.5), injection_policy={Attention: HEADS})
    with pytest.raises(ValueError, match="different random numbers"):
        compiled(uneven)(torch.randn(2, 5, 24))


@checks.on(2, each=MODES)
def a_compiled_block_in_an_eager_model(mode):
    stock = small()
    ours = split(stock, quantize=mode)
    expected = ours(IDS).logits
    torch.compiler.reset()
    ours.model.layers[0].mlp.compile(backend="aot_eager", fullgraph=True)
    assert_close(actual := ours(IDS).logits, expected, **CLOSE)
    if mode is None:
        stock(IDS).logits.sin().sum().backward(), actual.sin().sum().backward()
        assert_same_gradients(ours, stock)


@checks.on(2)
def floats_that_differ_by_rounding_are_the_first_ranks():
    ours, rank = split(small()), dist.get_rank()
    first = torch.randn(1, 200, 72)
    own = (first * (1 + 1e-5 * rank)).requires_grad_()
    logits = ours(inputs_embeds=own).logits
    assert torch.equal(logits, ours(inputs_embeds=first).logits)
    logits.sum().backward()
    assert own.grad.any()
    first[0, 0, 0] += 0.01 * rank  # far less than a rounding of the norm
    with pytest.raises(ValueError, match="inputs_embeds: rank 1"):
        ours(inputs_embeds=first)


@checks.on(2)
def rounding_is_measured_by_the_size_of_a_typical_value():
    ours, rank = split(small()), dist.get_rank()
    sparse, large, noise = torch.randn(3, 1, 50, 72)
    ours(inputs_embeds=(sparse - 1 + 1e-6 * rank * noise).relu() + 1e-7 * rank)
    ours(inputs_embeds=1000 * (large + 1e-6 * rank * noise))
    mask = torch.full([1, 1, 6, 6], torch.finfo().min).triu(-1)
    mask[..., 5, 0] = 0.01 * rank
    with pytest.raises(ValueError, match="attention_mask: rank 1"):
        ours(IDS, attention_mask=mask)


@checks.on(2)
def losses_that_differ_by_rounding_are_one_loss():
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        ours = split(small().to(dtype))
        for _ in range(10):
            teacher, noise = torch.randn(2, 6, VOCABULARY)
            teacher += dist.get_rank() * torch.finfo(dtype).eps / 2 * noise
            F.cross_entropy(ours(IDS).logits[0].float(), teacher.softmax(-1)).backward()
        with pytest.raises(ValueError, match="different loss"):
            F.cross_entropy(ours(IDS).logits[0], IDS[0] + dist.get_rank()).backward()


@checks.on(2)
def ranks_that_compute_different_losses_are_refused():
    ours, labels = split(small()), IDS[0].clone()
    labels[3] += dist.get_rank()
    for loss in (
        lambda: F.cross_entropy(ours(IDS).logits[0], labels),
        lambda: ours(IDS, labels=IDS).loss / (1 + dist.get_rank()),
        lambda: ours.model(IDS).last_hidden_state[0, dist.get_rank()].sum(),
        lambda: ours(IDS, output_hidden_states=True).hidden_states[-1][0, dist.get_rank()].sum(),
    ):
        with pytest.raises(ValueError, match=r"rank 1 .* different loss"):
            loss().backward()
    assert all(parameter.grad is None for parameter in ours.parameters())


@checks.on(2)
def ranks_that_generate_different_tokens_are_refused():
    ours = split(small())
    processors = [lambda ids, scores: -scores] * dist.get_rank()
    with pytest.raises(ValueError, match="the generated tokens"):
        ours.generate(IDS, max_new_tokens=1, use_cache=False, logits_processor=processors)


@checks.on(2)
def the_ranks_start_from_one_model():
    stock = small()
    own = copy.deepcopy(stock)
    own.model.norm.weight.data += dist.get_rank()
    own.model.rotary_emb.inv_freq += dist.get_rank()
    assert_close(split(own)(IDS).logits, stock(IDS).logits, **CLOSE)
    own.model.layers[0].mlp.up_proj.weight.data[3, 3] += 1e-6 * dist.get_rank()
    with pytest.raises(ValueError, match="ranks hold different models"):
        split(own)


@checks.on(2, each=MODES)
def accelerate_saves_safetensors(mode):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    ours, other = (split(small(**sizes), quantize=mode) for _ in range(2))
    expected = ours(IDS).logits
    saver, loader = Accelerator(cpu=True), Accelerator(cpu=True)
    saver.prepare(ours), loader.prepare(other)
    for is_safe, name in ((True, "model.safetensors"), (False, "pytorch_model.bin")):
        with common_folder() as folder:
            saver.save_state(folder, safe_serialization=is_safe)
            dist.barrier()
            assert [path.name for path in Path(folder).glob("*model*")] == [name]
            other.model.norm.weight.detach().zero_()
            loader.load_state(folder)
            assert torch.equal(other(IDS).logits, expected)
            if is_safe and mode is None:
                load_model(unsplit := small(**sizes), Path(folder, name))
                assert_close(unsplit(IDS).logits, expected, **CLOSE)


@checks.on(4)
def replicas_share_their_buffers_before_each_pass():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = nn.Sequential(Attention(), nn.BatchNorm1d(5))
    inject_model(model, injection_policy={Attention: HEADS}, device_mesh=mesh["tp"])
    wrapped = DistributedDataParallel(model, process_group=mesh["dp"].get_group())
    x = torch.randn(2, 5, 32)
    wrapped(x + mesh["dp"].get_local_rank()).sum().backward()
    assert_same_everywhere(wrapped.eval()(x))


test_on_ranks = checks.as_test()
