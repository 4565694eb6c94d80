"""Records the files of `tests/gguf_architectures.py`, and llama.cpp's logits for them:

    PYTHONPATH=SOURCES/gguf-py python record_architectures.py SOURCES PREFIX

llama.cpp's converter writes each tiny model. Only its keys and its tensors' shapes are kept, and
the tests draw the weights from a seed. SOURCES are llama.cpp's, and PREFIX is as for
`record_llama_cpp.py`. The records are from the llama.cpp of llama-cpp-python 0.3.38.
"""

import json
import runpy
import sys
from pathlib import Path

import torch
from record import float_model
from record_llama_cpp import WORK, LlamaCpp
from safetensors.numpy import save_file

YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 32}
LONG = {"max_position_embeddings": 128}
LINEAR, FULL, SLIDING = "linear_attention", "full_attention", "sliding_attention"
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
QWEN = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 100.0, "mrope_section": [3, 3, 2], "rope_type": "default"},
}
GEMMA = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 8}
GEMMA |= {"final_logit_softcapping": 3.0, "vocab_size_per_layer_input": 288}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0}
GRANITE |= {"attention_multiplier": 0.1}
HYBRID = {**GRANITE, "num_hidden_layers": 2, "layer_types": ["mamba", "attention"]}
HYBRID |= {"mamba_n_heads": 4, "mamba_d_state": 16, "shared_intermediate_size": 96}
DENSE_HYBRID = {**HYBRID, "num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": 96}
LFM = {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"]}
DEEPSEEK = {
    **LONG,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 2,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
    "tie_word_embeddings": False,
}
# By name: the model type, its settings, and any flags for the converter.
MODELS = {
    "qwen35": ("qwen3_5_text", QWEN, "--no-mtp"),
    "qwen35moe": (
        "qwen3_5_moe_text",
        {**QWEN, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        | {"shared_expert_intermediate_size": 96},
        "--no-mtp",
    ),
    "gemma4 with shared keys": (
        "gemma4_text",
        {**GEMMA, "num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32},
    ),
    "gemma4 with experts": (
        "gemma4_text",
        {**GEMMA, "num_hidden_layers": 2, "layer_types": [SLIDING, FULL]}
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_key_value_heads": 2, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 32},
    ),
    "gpt-oss": (
        "gpt_oss",
        {**EXPERTS, **LONG, "num_hidden_layers": 2, "sliding_window": 8, "head_dim": 16}
        | {"rope_parameters": YARN, "tie_word_embeddings": False},
    ),
    "granite": ("granite", GRANITE),
    "granite from a hybrid": (
        "granitemoehybrid",
        {**DENSE_HYBRID, "layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS),
    "granitemoe with a shared expert": (
        "granitemoeshared",
        {**GRANITE, **EXPERTS, "shared_intermediate_size": 96},
    ),
    "granitehybrid": ("granitemoehybrid", DENSE_HYBRID),
    "granitehybrid with experts": ("granitemoehybrid", HYBRID | EXPERTS),
    "lfm2": ("lfm2", {**LFM, "block_multiple_of": 32, "intermediate_size": 128}),
    "lfm2moe": (
        "lfm2_moe",
        {**LFM, "num_dense_layers": 1, "num_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 32},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "smollm3, fused": ("smollm3", {"num_hidden_layers": 4}, "--fuse-qkv"),
    "mistral3": (
        "ministral3",
        {**LONG, "head_dim": 16}
        | {
            "rope_parameters": {**YARN, "beta_fast": 2.0, "beta_slow": 0.5}
            | {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.4}
        },
    ),
    "deepseek2, version 2": (
        "deepseek_v2",
        {**DEEPSEEK, "q_lora_rank": 0}
        | {"rope_parameters": {**YARN, "mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
    "deepseek2, version 3": (
        "deepseek_v3",
        {**DEEPSEEK, "q_lora_rank": 32, "n_group": 4, "topk_group": 2, "scoring_func": "sigmoid"}
        | {"rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
}


def convert(sources, kind, settings, *flags):
    """The float model, and the file."""
    import conversion

    # The converter reads these as published models have them, and not as transformers saves them.
    published = {key: settings[key] for key in ("layer_types", "q_lora_rank") if key in settings}
    if settings.get("q_lora_rank") == 0:
        settings = settings | {"q_lora_rank": None}
    model, _, folder = float_model(kind, **settings)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | published))
    converter = conversion.get_model_class(type(model).__name__)
    for each in (converter, getattr(converter, "Ministral3Model", converter)):
        each.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
    path = folder / "f32.gguf"
    sys.argv = ["", str(folder), f"--outfile={path}", "--outtype=f32", *flags]
    runpy.run_path(f"{sources}/convert_hf_to_gguf.py", run_name="__main__")
    return model, path


def outline(path):
    import gguf

    reader = gguf.GGUFReader(path)
    name = reader.fields["general.architecture"].contents()
    keys = {k: f.contents() for k, f in reader.fields.items() if k.startswith(f"{name}.")}
    return {
        "architecture": name,
        "keys": {key.removeprefix(name): value for key, value in keys.items()},
        "shapes": {tensor.name: tensor.shape.tolist()[::-1] for tensor in reader.tensors},
        "values": {t.name: t.data.tolist() for t in reader.tensors if t.name.startswith("rope_")},
    }


@torch.no_grad()
def main(sources, prefix):
    sys.path[:0] = [sources, str(Path(__file__).parents[3])]
    import gguf_architectures as files
    from gguf_files import IDS

    import opdeck

    lines, ids = [], torch.tensor([IDS])
    for name, how in MODELS.items():
        model, path = convert(sources, *how)
        torch.testing.assert_close(
            opdeck.load_model(path)(ids).logits, model(ids).logits, atol=1e-3, rtol=0, msg=name
        )
        lines.append(json.dumps({name: outline(path)}, separators=",:")[1:-1])
    files.OUTLINES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    llama, logits = LlamaCpp(prefix), {}
    for index, name in enumerate([*MODELS, *files.VARIANTS]):
        llama.load(files.write(WORK / f"{index}.gguf", name), vocab_only=False)
        logits[name] = llama.last_logits(IDS)[:64]
    save_file(logits, files.LOGITS)


if __name__ == "__main__":
    main(*sys.argv[1:])
