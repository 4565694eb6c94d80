"""Shards a tiny model of every causal architecture in transformers over two ranks: `make sweep`.

Logits, gradients and generated text are compared with the whole model's. A wrong result, or a
crash where the whole model runs, fails the sweep; a refusal does not.
"""

import contextlib
import copy
import sys
import warnings
from collections import Counter

import torch
import torch.distributed as dist

import opdeck
from opdeck.parallel.layers.experts import ParallelExperts
from opdeck.parallel.layers.linear import ColumnParallelLinear
from opdeck.parallel.parallelize import local_shard_ranges
from opdeck.parallel.shards.state import layer_of
from opdeck.testing import run_on_ranks

LEAST = 121  # architectures that must be sharded
LARGEST = 30e6  # parameters; past this, the sizes below missed something

_SIZES = {
    "vocab_size vocab_size_per_layer_input text_vocab_size": 131,
    "hidden_size n_embd d_model embed_dim emb_dim dim embedding_size word_embed_proj_dim": 64,
    "lru_width attention_hidden_size input_embedding_size output_embedding_size": 64,
    "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim d_inner": 96,
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size block_ff_dim": 96,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 32,
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size": 32,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads": 4,
    "encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads": 4,
    "num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads": 2,
    "head_dim d_head v_head_dim kv_lora_rank q_lora_rank swa_head_dim global_head_dim": 16,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input": 8,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 4,
    "num_experts_per_tok moe_topk moe_k top_k_experts": 2,
    "n_group topk_group first_k_dense_replace n_groups mamba_n_groups": 1,
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim": 16,
    "linear_num_key_heads linear_num_value_heads linear_num_heads": 4,
    "mamba_n_heads mamba_num_heads n_mamba_heads": 8,
    "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size": 8,
    "mamba_d_ssm": 128,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers": 4,
    "pad_token_id bos_token_id decoder_start_token_id": 1,
    "eos_token_id": 2,
    "num_kv_shared_layers": 0,
    "max_position_embeddings n_positions max_target_positions": 64,
    "is_decoder": True,
    "use_mamba_kernels": False,
}
_UNSET = [
    "num_key_value_heads",
    "head_dim",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_group",
    "topk_group",
]
SIZES = {name: value for names, value in _SIZES.items() for name in names.split()}


def tiny_configs(kind):
    """From the defaults, with each size that they have made small. Some need all their heads."""

    def shrunk(config, more):
        own = {name: value for name, value in vars(config).items() if not name.startswith("_")}
        sizes = {n: v for n, v in (SIZES | more).items() if type(own.get(n, "")) in (int, bool)}
        sizes |= {name: (SIZES | more)[name] for name in _UNSET if name in own}
        if "attention_types" in own:
            sizes["attention_types"] = [[["global", "local"], 2]]
        parts = {n: shrunk(v, more) for n, v in own.items() if hasattr(v, "to_dict")}
        return type(config)(**sizes, **parts)

    for more in ({}, {"num_key_value_heads": 4}, {"num_key_value_heads": 4, "head_dim": 8}):
        with contextlib.suppress(Exception):
            yield shrunk(kind(), more)


def tiny_model(name):
    import transformers

    for config in tiny_configs(transformers.CONFIG_MAPPING[name]):
        with contextlib.suppress(Exception):
            with torch.device("meta"):
                empty = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
            if empty.num_parameters() > LARGEST:
                continue
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.add_(torch.randn_like(parameter), alpha=0.05)
                if model(**batch()).logits.isfinite().all():
                    return model
    return None


def batch():
    ids = torch.randint(3, 131, (2, 7), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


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
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as every

    outcomes = run_on_ranks(sweep, 2, names or list(every), timeout=3000)[0]
    counts = Counter(verdict for verdict, _ in outcomes.values())
    print(
        f"Of {len(outcomes)}:", ", ".join(f"{n} {verdict}" for verdict, n in counts.most_common())
    )
    return bool(counts["WRONG"] or counts["CRASHED"] or (not names and counts["split"] < LEAST))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
