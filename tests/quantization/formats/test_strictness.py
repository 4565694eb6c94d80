"""What a quantized checkpoint says is applied, or the checkpoint is refused by name."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from models import IDS, error, first_output
from safetensors.torch import load_file, save_file
from support import ROOT
from transformers import AutoModelForCausalLM, PreTrainedModel

from opdeck import QuantizationConfig, dequantize_model, inject_model, load_model

FOREIGN = ROOT / "tests/quantization/formats/foreign"
MLP = "model.layers.0.mlp"
UP = f"{MLP}.up_proj"
INT8 = {"quantization_config": QuantizationConfig("int8")}

pytestmark = pytest.mark.filterwarnings("error:.*does not use", "ignore:.*stay in float")


def tensors_of(folder):
    return {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}


def rewrite(folder, *, settings=None, config=None, tensors=None):
    """A tensor that is None is removed, and a function changes the stored one."""
    whole = json.loads((folder / "config.json").read_text()) | (config or {})
    if callable(settings):
        settings(whole["quantization_config"])
    elif settings:
        whole["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(whole))
    stored = tensors_of(folder)
    for name, change in (tensors or {}).items():
        stored[name] = change(stored[name]) if callable(change) else change
    kept = {name: t.contiguous() for name, t in stored.items() if t is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def changed(tmp_path):
    return lambda name, **changes: rewrite(
        Path(shutil.copytree(FOREIGN / name, tmp_path / name)), **changes
    )


@pytest.fixture
def nothing_is_made_up(monkeypatch):
    """That step would allocate whatever a configuration asks for."""

    def fail(*args, **kwargs):
        pytest.fail("transformers went on to make up weights")

    monkeypatch.setattr(PreTrainedModel, "_move_missing_keys_from_meta_to_device", fail)


def up_values(folder):
    return load_model(folder).get_submodule(UP).dequantize().half()


def expected_values(name):
    return load_file(FOREIGN / name / "expected.safetensors")[UP]


def pack(fields, bits=4):
    shifts = torch.arange(0, 32, bits)
    return (fields.long().unflatten(1, (-1, len(shifts))) << shifts).sum(-1).int()


def unpack(words, bits=4):
    return (words[..., None] >> torch.arange(0, 32, bits) & 2**bits - 1).flatten(1)


def of_weights(**changes):
    return lambda settings: settings["config_groups"]["group_0"]["weights"].update(changes)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gptq-4", {"hadamard": True}, "setting hadamard"),
        ("gptq-4", {"rotation": "random"}, "setting rotation"),
        ("gptq-4", {"is_marlin_format": True}, "setting is_marlin_format"),
        ("gptq-4", {"pack_dtype": "int16"}, "pack_dtype int32, not int16"),
        ("gptq-4", {"format": "gptq_v2"}, "contradict"),
        ("gptq-4", {"dynamic": {"+:.*up_proj": {"rotation": "hadamard"}}}, "setting rotation"),
        ("gptq-4", {"bits": 8}, "do not fit the settings bits 8"),
        ("gptq-4", {"bits": "4"}, "bits must be a whole number"),
        ("gptq-4", {"sym": "false"}, "sym must be true or false"),
        ("gptq-4", {"group_size": 2**40}, "group_size 1099511627776"),
        ("gptq-4", {"group_size": 0}, "group_size must be positive"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"w_bit": 3}, "contradict"),
        ("awq", {"group_size": 2**40}, "do not fit the setting group_size"),
        ("awq", {"krot": 8}, "setting krot"),
        ("w4a16", {"moe_sparsity_config": {"method": "reap"}}, "setting moe_sparsity_config"),
        ("w4a16", {"config_groups": {"W4A16": ["Linear"]}}, "W4A16's settings must be"),
        ("w4a16", of_weights(dynamic=True), "setting dynamic"),
        ("w4a16", of_weights(block_structure=[8, 8]), "setting block_structure"),
        ("w4a16", of_weights(group_size=64), "do not fit .* group_size"),
        ("w4a16", of_weights(actorder="group"), "lacks its weight_g_idx"),
        ("w8a8", of_weights(symmetric=False), "no zero point"),
    ],
)
@pytest.mark.usefixtures("nothing_is_made_up")
def test_a_setting_that_cannot_be_applied_is_refused(changed, name, settings, message):
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{message}"):
        load_model(changed(name, settings=settings))


@pytest.mark.parametrize(
    ("name", "tensors", "message"),
    [
        ("gptq-4-act-order", {f"{UP}.g_idx": None}, "up_proj.*lacks its g_idx"),
        ("gptq-4", {f"{UP}.g_idx": lambda t: t[:32]}, r"up_proj.*g_idx \[32\]"),
        ("gptq-4", {f"{UP}.bias": torch.ones(64)}, "up_proj.bias"),
        ("gptq-4", {f"{UP}.lora_A.weight": torch.ones(2, 64)}, "up_proj.lora_A.weight"),
        ("gptq-4", {f"{UP}.weight": torch.ones(64, 64)}, "up_proj.*in float, and also has"),
        ("gptq-4", {f"{MLP}.act_fn.scales": torch.ones(64) * 2}, "act_fn.scales"),
        ("gptq-4", {"model.layers.0.input_layernorm.bias": torch.ones(64)}, "layernorm.bias"),
        ("awq", {f"{UP}.pre_quant_scale": torch.ones(64)}, "up_proj.pre_quant_scale"),
        ("awq", {f"{MLP}.smooth.scales": torch.ones(64)}, "smooth.scales"),
        ("awq", {f"{MLP}.act_fn.scales": torch.zeros(64)}, "act.scales.*a zero"),
        ("awq", {f"{MLP}.act_fn.scales": torch.ones(3) * 2}, "down_proj.*3 scales"),
        ("w4a16", {f"{UP}.weight_global_scale": torch.ones(1)}, "weight_global_scale"),
        ("w4a16", {f"{UP}.weight_scale": lambda t: t[:1, :1]}, "up_proj.*do not fit"),
        ("w4a16", {f"{UP}.weight_shape": torch.tensor([2**40, 128])}, "up_proj.*fit no scheme"),
        ("w8a8", {f"{UP}.weight_offset": torch.ones(256, 1)}, "up_proj.*weight_offset"),
        ("w8a8", {f"{UP}.weight": lambda t: t.float()}, "up_proj.*also has a weight_scale"),
    ],
)
@pytest.mark.usefixtures("nothing_is_made_up")
def test_a_tensor_that_cannot_be_applied_is_refused(changed, name, tensors, message):
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{message}"):
        load_model(changed(name, tensors=tensors))


def test_a_g_idx_is_needed_unless_the_settings_deny_it(changed):
    changes = {"settings": lambda s: s.pop("desc_act"), "tensors": {f"{UP}.g_idx": None}}
    with pytest.raises(ValueError, match="lacks its g_idx"):
        load_model(changed("gptq-4-act-order", **changes))


AUTOGPTQ = {"damp_percent": 0.1, "true_sequential": True, "static_groups": False}
AUTOGPTQ |= {"model_name_or_path": None, "model_file_base_name": "model", "is_marlin_format": False}
OPTIMUM = {"dataset": "c4", "batch_size": 1, "use_exllama": True, "exllama_config": {"version": 1}}
OPTIMUM |= {"block_name_to_quantize": "model.layers", "cache_block_outputs": True}
AUTOROUND = {"provider": "auto-round", "autoround_version": "0.4", "data_type": "int", "iters": 1}
OLD_BUFFER = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
GRIDS = {f"{UP}.input_scale": torch.ones(1), "model.layers.0.self_attn.k_scale": torch.ones(1)}


@pytest.mark.parametrize(
    ("name", "settings", "tensors"),
    [
        ("gptq-4", AUTOGPTQ | OPTIMUM, {f"{UP}.bias": torch.zeros(64), **OLD_BUFFER}),
        ("gptq-4", AUTOROUND | {"meta": {"quantizer": ["gptqmodel:2.0"]}}, {f"{UP}.g_idx": None}),
        ("gptq-4", {"desc_act": True, "static_groups": True}, {f"{UP}.g_idx": None}),
        ("gptq-8", {"bits": 4, "dynamic": {"-:lm_head": {}, ".*_proj": {"bits": 8}}}, {}),
        ("awq", {"backend": "autoawq", "do_fuse": False}, {f"{MLP}.act_fn.scales": torch.ones(64)}),
        ("w8a8", {"kv_cache_scheme": {"num_bits": 8}, "quantization_status": "frozen"}, GRIDS),
        ("w4a16", of_weights(actorder="weight"), {f"{UP}.weight_g_idx": torch.full([128], -1)}),
        ("w4a16", {}, {f"{UP}.weight_zero_point": torch.zeros(256, 1, dtype=torch.int8)}),
    ],
)
def test_what_other_writers_add_changes_nothing(changed, name, settings, tensors):
    model = load_model(changed(name, settings=settings, tensors=tensors))
    assert torch.equal(first_output(model), first_output(load_model(FOREIGN / name)))


@pytest.mark.parametrize(
    ("name", "label", "word"),
    [
        ("gptq-4", "gptq", -0x77777778),
        ("gptq-4", "gptq_v2", 0x77777777),
        ("gptq-8", "gptq", -0x7F7F7F80),
    ],
)
def test_symmetric_zero_points_are_the_middle_under_either_label(changed, name, label, word):
    settings = {"format": label, "checkpoint_format": label}
    tensors = {f"{UP}.qzeros": lambda t: torch.full_like(t, word)}
    folder = changed(name, settings=settings, tensors=tensors)
    assert torch.equal(up_values(folder), expected_values(name))
    with pytest.raises(ValueError, match="not stored as its checkpoint_format says"):
        load_model(rewrite(folder, settings={"dynamic": {".*k_proj": {"sym": False}}}))


@pytest.mark.parametrize("borrows", [False, True])
def test_a_zero_point_of_zero_leaves_its_neighbours_alone(changed, borrows):
    stored = tensors_of(FOREIGN / "gptq-4")
    zero = torch.arange(128).view(2, 64) % 16
    words = pack(zero) - 0x11111111 if borrows else pack((zero - 1) % 16)
    settings = {"sym": False} if borrows else lambda settings: settings.pop("pack_dtype")
    folder = changed("gptq-4", settings=settings, tensors={f"{UP}.qzeros": words})
    zero, scale = (t.T.repeat_interleave(32, 1) for t in (zero, stored[f"{UP}.scales"].float()))
    expected = (unpack(stored[f"{UP}.qweight"].T) - zero) * scale
    assert torch.equal(up_values(folder), expected.half())


def test_quantize_config_adds_to_the_configurations_settings(changed):
    def unlabel(settings):
        del settings["format"], settings["checkpoint_format"]

    folder = changed("gptq-2-v2", settings=unlabel)
    (side := folder / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    assert torch.equal(up_values(folder), expected_values("gptq-2-v2"))
    with pytest.raises(ValueError, match=r"checkpoint_format gptq_v2, and config\.json gptq"):
        load_model(rewrite(folder, settings={"checkpoint_format": "gptq"}))
    for text, message in (('{"rotation": "hadamard"}', "rotation"), ("[4]", "a JSON object")):
        side.write_text(text)
        with pytest.raises(ValueError, match=message):
            load_model(folder)


def test_awq_groups_that_do_not_divide_the_width(changed):
    stored = tensors_of(FOREIGN / "awq")
    whole = expected_values("awq")
    values = up_values(changed("awq", settings={"group_size": 48}))
    assert torch.equal(values[:, :32], whole[:, :32]) and torch.equal(values[:, 48:], whole[:, 48:])
    steps = values[:, 32:48] / stored[f"{UP}.scales"][0, :, None]
    assert (steps - steps.round()).abs().max() < 0.02


@pytest.mark.parametrize("family", ["starcoder2", "gpt_neox", "bloom"])
def test_awq_activation_scales_are_applied(tmp_path, family):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 99}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads)
    (stock := AutoModelForCausalLM.from_config(config).eval()).save_pretrained(tmp_path)
    path, mlp = next((n, m) for n, m in stock.named_modules() if n.endswith(".mlp"))
    activation, scales = "gelu_impl" if family == "bloom" else "act", torch.rand(256) * 3 + 0.3
    tensors = {f"{path}.{activation}.scales": scales}
    mlp.get_submodule(activation).register_forward_hook(lambda module, x, y: y / scales)
    for name, layer in mlp.named_children():
        if isinstance(layer, torch.nn.Linear):
            codes = torch.randint(16, layer.weight.shape)
            layer.weight.data = (codes - 8) / 32
            words = pack(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))
            grid = torch.ones(layer.in_features // 32, layer.out_features)
            parts = {
                "weight": None,
                "qweight": words,
                "qzeros": pack(grid * 8),
                "scales": grid / 32,
            }
            tensors |= {f"{path}.{name}.{part}": tensor for part, tensor in parts.items()}
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    rewrite(tmp_path, config={"quantization_config": settings}, tensors=tensors)

    model = load_model(tmp_path)
    down = next(name for name, m in mlp.named_children() if getattr(m, "in_features", 0) == 256)
    weight = model.get_submodule(f"{path}.{down}").weight
    assert (weight.packing, weight.bits) == ("signed, float16, divided", 4)
    assert torch.equal(weight, mlp.get_submodule(down).weight / scales)
    assert error(first_output(model), first_output(stock)) < 0.02
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(first_output(load_model(tmp_path / "saved")), first_output(model))
    assert error(first_output(dequantize_model(model)), first_output(stock)) < 0.01


@pytest.mark.parametrize("name", ["gptq-4", "awq", "ours"])
@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"num_hidden_layers": 30}, r"holds no tensor model\.layers\.\d\.self_attn"),
        ({"hidden_size": 2**62}, "hidden_size is"),
        ({"intermediate_size": 10**8}, r"bytes cannot hold; .*gate_proj\.weight"),
        ({"vocab_size": 10**8}, r"bytes cannot hold; .*embed_tokens\.weight"),
        ({"vocab_size": 2**18 + 8}, r"embed_tokens\.weight does not have the shape"),
        ({"head_dim": 2**22}, r"bytes cannot hold; .*q_proj\.weight"),
    ],
)
def test_an_absurd_size_is_refused_at_once(changed, tiny, tmp_path, request, name, config, message):
    if name == "ours":
        inject_model(tiny("llama"), quantize="int8").save_pretrained(tmp_path)
    folder = rewrite(tmp_path, config=config) if name == "ours" else changed(name, config=config)
    request.getfixturevalue("nothing_is_made_up")
    with pytest.raises(ValueError, match=message):
        (AutoModelForCausalLM.from_pretrained if name == "ours" else load_model)(folder)


def test_an_absurd_depth_never_reaches_the_configurations_class(changed, monkeypatch):
    folder = changed("awq", config={"model_type": "qwen2", "num_hidden_layers": 10**9})
    monkeypatch.setattr(transformers.Qwen2Config, "__init__", None)  # it lists every layer
    with pytest.raises(ValueError, match="num_hidden_layers is 1000000000"):
        load_model(folder)


@pytest.mark.usefixtures("nothing_is_made_up")
def test_an_absurd_size_that_no_tensor_has(tmp_path):
    config = transformers.GPTJConfig(vocab_size=99, n_embd=64, n_layer=1, n_head=2, rotary_dim=8)
    inject_model(transformers.GPTJForCausalLM(config), quantize="int8").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"embed_positions the shape \[10000000000, 8\]"):
        load_model(rewrite(tmp_path, config={"n_positions": 10**10}))


@pytest.mark.parametrize(
    ("family", "lost", "named"),
    [
        ("llama", "layers.1.mlp.up_proj.", "layers.1.mlp.up_proj.weight"),
        ("llama", "layers.1.", "layers.1.self_attn.q_proj.weight"),
        ("llama", "model.norm.", "norm.weight"),
        ("llama", "embed_tokens.", "embed_tokens.weight"),  # the tied head still has its scales
        ("mixtral", "layers.0.block_sparse_moe.experts.", "experts.gate_up_proj"),
    ],
)
@pytest.mark.usefixtures("nothing_is_made_up")
def test_a_folder_that_lacks_a_layer_is_refused(tiny, tmp_path, family, lost, named):
    inject_model(tiny(family), quantize="int8").save_pretrained(tmp_path)
    rewrite(tmp_path, tensors={name: None for name in tensors_of(tmp_path) if lost in name})
    others = (transformers.AutoModel, transformers.AutoModelForSequenceClassification)
    for load in (load_model, *(kind.from_pretrained for kind in (AutoModelForCausalLM, *others))):
        with pytest.raises(ValueError, match=f"holds no tensor .*{named}"):
            load(tmp_path)


def test_only_a_head_that_was_never_stored_is_made_up(tiny, tmp_path):
    inject_model(tiny("roberta"), quantize="int8").save_pretrained(tmp_path)
    _, report = transformers.AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert set(report["missing_keys"]) == {"pooler.dense.weight", "pooler.dense.bias"}
    rewrite(tmp_path, tensors={n: None for n in tensors_of(tmp_path) if "lm_head.dense" in n})
    with pytest.raises(ValueError, match=r"holds no tensor lm_head\.dense\.weight"):
        transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("source", "tensors", "message"),
    [
        ("gptq-4-act-order", {f"{UP}.weight_g_idx": None}, "lacks its weight_g_idx"),
        ("gptq-4", {f"{UP}.smooth_scale": torch.ones(64)}, "up_proj.smooth_scale"),
        ("awq", {f"{UP}.weight_zero_point": None}, "no zero point"),
    ],
)
def test_a_saved_layer_needs_its_own_parts_and_no_others(tmp_path, source, tensors, message):
    load_model(FOREIGN / source, quantize="int4").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(rewrite(tmp_path, tensors=tensors))


@pytest.mark.parametrize("name", ["w8a8", "awq"])
def test_codes_are_never_taken_for_floats(changed, name):
    folder = changed(name, config={"quantization_config": None})
    for load in (load_model, lambda path: AutoModelForCausalLM.from_pretrained(path, **INT8)):
        with pytest.raises(
            ValueError, match=r"holds the quantized tensor .* no quantization_config"
        ):
            load(folder)


@pytest.mark.parametrize("mode", ["int8", "int4"])
@pytest.mark.parametrize("kept", ["model.decoder.embed_tokens.weight", "lm_head.weight"])
def test_a_tied_matrix_under_another_of_its_names(tmp_path, mode, kept):
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{half}_{n}": size for half in ("encoder", "decoder") for n, size in halves.items()}
    config = transformers.BartConfig(vocab_size=99, d_model=64, max_position_embeddings=32, **sizes)
    (stock := transformers.BartForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    rewrite(tmp_path, tensors={"model.shared.weight": None, kept: stock.model.shared.weight.data})
    expected = first_output(inject_model(stock, quantize=mode))
    stock_way = type(stock).from_pretrained(tmp_path, quantization_config=QuantizationConfig(mode))
    for model in (load_model(tmp_path, quantize=mode), stock_way):
        assert model.lm_head.weight is model.model.shared.weight and model.lm_head.bits == 8
        assert torch.equal(first_output(model), expected)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(first_output(load_model(tmp_path / "saved")), expected)


def test_a_quantized_checkpoints_tied_matrix_under_the_heads_name(changed):
    table = tensors_of(FOREIGN / "awq")["model.embed_tokens.weight"]
    folder = changed("awq", tensors={"model.embed_tokens.weight": None, "lm_head.weight": table})
    model, whole = (load_model(path, quantize="int8") for path in (folder, FOREIGN / "awq"))
    assert torch.equal(model(IDS).logits, whole(IDS).logits)
