"""The architectures with experts, recurrent layers or latent attention, against llama.cpp."""

import re

import gguf_architectures as files
import gguf_files
import pytest
import torch
from decoding import GRAPH
from models import error
from safetensors.torch import load_file
from support import native_only, operators

from opdeck import load_model, load_tokenizer, save_model
from opdeck.inject import execution_path
from opdeck.inject.families.registry import GGUF_ARCHITECTURES
from opdeck.integrations.transformers.sources.gguf.settings import read_file
from opdeck.nn import QuantizedWeight
from opdeck.quantization.formats.gguf import rearranging
from opdeck.quantization.formats.gguf.file import GgufFile

LOGITS = load_file(files.LOGITS)
IDS = torch.tensor([gguf_files.IDS])
QWEN, GEMMA, DEEPSEEK = "qwen35moe", "gemma4 with shared keys", "deepseek2, version 3"
HYBRID, SCALING = "granitehybrid with experts", ".rope.scaling."
uses_native_kernels = native_only("linear")
pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp does not apply")


def written_again(path, model):
    tokenizer = load_tokenizer(gguf_files.FOREIGN / "llama-Q4_0.gguf")
    return save_model(model, path.with_name("again.gguf"), tokenizer=tokenizer)


@pytest.mark.parametrize("name", [*files.outlines(), *files.VARIANTS])
@torch.no_grad()
def test_the_logits_are_llama_cpps(name, tmp_path):
    model = load_model(path := files.write(tmp_path / "model.gguf", name))
    for each in (model, load_model(written_again(path, model))):
        limit = 2e-3 if "gemma" in name else 1e-4  # llama.cpp takes GELU from a table in fp16
        assert error(each(IDS).logits[0, -1, :64], LOGITS[name]) < limit


def mixed_types(name):
    kinds = {"ffn_gate": "Q4_1", "ffn_up": "Q8_0", "attn_k": "Q5_0"}
    return next((kind for part, kind in kinds.items() if part in name), "Q4_0")


@pytest.mark.parametrize(
    ("name", "kind_of"),
    [
        *((name, mixed_types) for name in ("qwen35", QWEN, GEMMA, HYBRID, DEEPSEEK, "lfm2moe")),
        *((name, mixed_types) for name in ("gemma4 with experts", "smollm3, fused", "mistral3")),
        ("granitemoe with a shared expert", lambda name: "Q4_0"),
        ("gpt-oss", lambda name: "MXFP4" if "_exps" in name else "Q8_0"),
    ],
)
@torch.no_grad()
def test_a_quantized_file_keeps_its_codes_and_decodes_on_a_graph(name, kind_of, tmp_path):
    model, floats = map(load_model, paths := files.write_quantized(tmp_path, name, kind_of))
    for (key, weight), expected in zip(model.named_parameters(), floats.parameters(), strict=True):
        is_matrix = weight.dim() > 1 and not re.search(r"conv1d|conv\.conv|_bias", key)
        stays_float = re.search(r"router|[._](mlp|forward)\.gate\.|expert_gate|kv_b_proj", key)
        assert isinstance(weight, QuantizedWeight) == (is_matrix and not stays_float), key
        is_turned = name == "gpt-oss" and weight.dim() == 3
        assert torch.equal(weight, expected.mT if is_turned else expected), key
    assert any(re.search("quantized|compact", each) for each in operators(lambda: model(IDS)))
    if name == DEEPSEEK:  # a float product over the whole cache gets no graph
        model = load_model(paths[0], quantize="int8")
    options = {"max_new_tokens": 12, "do_sample": False, "return_dict_in_generate": True}
    out = model.generate(IDS[:, :12], output_logits=True, **options)
    assert execution_path(model) == GRAPH
    expected = floats(out.sequences[:, :-1]).logits[0, -12:]
    assert error(torch.cat(out.logits), expected) < 0.1  # inputs are rounded to int8
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(load_model(tmp_path / "saved")(IDS).logits, model(IDS).logits)


def test_blocks_with_shared_units_are_rearranged_exactly():
    file = GgufFile(gguf_files.FOREIGN / "llama-Q4_K_M.gguf", GGUF_ARCHITECTURES)
    names = {each.kind: name for name, each in file.tensors.items() if "ffn" in name}
    q4, q6 = (file.read(names[kind]) for kind in ("Q4_K", "Q6_K"))
    rows, columns = torch.arange(256).flip(0), torch.arange(256).roll(64)
    for weight in (q4, q6):
        for result, expected in [
            (rearranging.take_rows(weight, rows, 0), weight.dequantize()[rows]),
            (rearranging.take_columns(weight, columns), weight.dequantize()[:, columns]),
        ]:
            assert result.bits == weight.bits and result.packing != "float"
            assert torch.equal(result, expected)


def refused(path, name):
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{re.escape(name)}"):
        load_model(path)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        (QWEN, ".rope.dimension_sections", [4, 4, 0, 0]),
        (QWEN, ".attention.recurrent_layers", [True]),
        (QWEN, ".nextn_predict_layers", 3),
        (QWEN, ".attention.scale", 0.5),
        (GEMMA, ".attention.shared_kv_layers", 1),
        (GEMMA, ".attention.sliding_window_pattern", [False, True] * 2),
        (GEMMA, ".attention.head_count_kv", [1, 2] * 2),
        (GEMMA, ".feed_forward_length", [64, 64, 64, 128]),
        (GEMMA, SCALING + "factor", 2.0),
        ("gpt-oss", ".rope.freq_base_swa", 10.0),
        ("granite", SCALING + "finetuned", False),
        (HYBRID, ".rope.dimension_count", 16),
        ("lfm2", ".attention.sliding_window", 8),
        ("lfm2moe", ".expert_gating_func", 1),
        ("smollm3", ".attention.rope_pattern", [True] * 4),
        ("mistral3", ".realtime.delay_tokens", 4),
        (DEEPSEEK, ".attention.temperature_scale", 0.1),
        (DEEPSEEK, ".expert_gating_func", 4),
        (DEEPSEEK, ".expert_group_used_count", 1),
        (DEEPSEEK, SCALING + "yarn_log_multiplier", None),
        ("deepseek2, version 2", ".expert_weights_norm", True),
    ],
)
def test_a_key_that_is_not_honoured_is_refused_by_name(tmp_path, name, key, value):
    refused(files.write(tmp_path / "bad.gguf", name, {key: value}), key)


@pytest.mark.parametrize(
    ("name", "tensor", "shape"),
    [
        ("qwen35", "blk.0.attn_qkv_gate.weight", [32, 64]),
        ("qwen35", "blk.1.attn_qkv.weight", [384, 64]),
        (GEMMA, "blk.1.attn_k.weight", None),
        ("gpt-oss", "blk.1.attn_sinks.weight", None),
        (HYBRID, "blk.0.ssm_d", [4, 2]),
        (DEEPSEEK, "blk.1.attn_k_b.weight", [2, 32, 64]),
        ("deepseek2, version 2", "blk.1.exp_probs_b.bias", [8]),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(tmp_path, name, tensor, shape):
    refused(files.write(tmp_path / "bad.gguf", name, {}, {tensor: shape}), tensor)


@pytest.mark.parametrize(("name", "tensor"), [(GEMMA, "rope_freqs.weight"), (QWEN, "blk.0.ssm_a")])
def test_values_that_the_model_cannot_hold_are_refused(tmp_path, name, tensor):
    keys, tensors = files.contents(name)
    tensors[tensor] = [2.0] * len(tensors[tensor])
    refused(gguf_files.write(tmp_path / "bad.gguf", keys, tensors), tensor)


@pytest.mark.parametrize("name", [QWEN, GEMMA, HYBRID, DEEPSEEK, "lfm2moe"])
def test_every_absurd_size_is_refused_before_a_model_is_built(tmp_path, name):
    file = GgufFile(files.write(tmp_path / "model.gguf", name), GGUF_ARCHITECTURES)
    metadata, prefix = dict(file.metadata), file.architecture.name
    is_free = re.compile("context_length|sliding_window|interval|shared_kv").search
    for key, value in metadata.items():
        if key.startswith(prefix) and type(value) is int and not is_free(key):
            if key == "qwen35moe.feed_forward_length":  # it has no dense block
                continue
            file.metadata = metadata | {key: 2**31 - 2}
            with pytest.raises(ValueError, match=key.rpartition(".")[2]):
                read_file(file)
