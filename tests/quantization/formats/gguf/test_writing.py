"""Files that opdeck writes, against the gguf package's reader and against llama.cpp's own files."""

import re
import shutil
import warnings

import gguf
import gguf_architectures
import gguf_files
import numpy as np
import peft
import pytest
import torch
import transformers
from gguf_files import FOREIGN
from models import error
from tokenizers import Regex, normalizers, pre_tokenizers

from opdeck import inject_model, load_model, load_tokenizer, save_model
from opdeck.cli import main
from opdeck.nn import QuantizedWeight
from opdeck.ops.linear.packings.layout import Codes, Layout
from opdeck.ops.linear.packings.schemes import SCHEMES, Scales
from opdeck.quantization.formats.gguf.blocks import BLOCK_TYPES
from opdeck.quantization.formats.gguf.file import GgufFile
from opdeck.quantization.formats.gguf.header import Header
from opdeck.quantization.formats.gguf.writing.tensors import Rounding, choose_encoding, encode
from opdeck.quantization.weight import codes_of, from_codes, in_scheme

IDS = torch.tensor([gguf_files.IDS])
SOURCE = FOREIGN / "llama-Q4_0.gguf"
SIZES = {"vocab_size": 288, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 64}
DELTA |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
pytestmark = pytest.mark.filterwarnings("ignore:llama.cpp does not apply")


@pytest.fixture
def tokenizer():
    return load_tokenizer(SOURCE)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def make(kind="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | {"pad_token_id": None} | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)


def tensors_of(path):
    """Each one's type and values."""
    tensors = gguf.GGUFReader(path).tensors
    return {t.name: (t.tensor_type.name, gguf.dequantize(t.data, t.tensor_type)) for t in tensors}


def kinds_of(path, rank=2):
    return {each.kind for each in Header(path).tensors.values() if len(each.shape) == rank}


def assert_same_tensors(path, expected_path):
    found, expected = tensors_of(path), tensors_of(expected_path)
    assert found.keys() == expected.keys()
    for name, (kind, values) in expected.items():
        assert found[name][0] == kind, name
        # Some vectors pass through a sum or a logarithm.
        np.testing.assert_allclose(found[name][1], values, 1e-6 * (kind == "F32"), err_msg=name)


def written(weight):
    encoding = choose_encoding(weight)
    values = gguf.dequantize(
        encode(weight, encoding).numpy(), gguf.GGMLQuantizationType[encoding.kind]
    )
    return *encoding, torch.tensor(values)


# Weights

# Where each type has its fp16 numbers.
HALVES = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "MXFP4": []}
HALVES |= {kind: [0, 2] for kind in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")}


def random_blocks(kind, rows, width):
    number, random = gguf.GGMLQuantizationType[kind], np.random.default_rng(0)
    size, length = gguf.GGML_QUANT_SIZES[number]
    blocks = random.integers(0, 256, (rows, width // size, length), np.uint8)
    for at in HALVES.get(kind, [0]):
        halves = random.normal(0, 1e-3, (rows, width // size, 1)).astype(np.float16)
        blocks[..., at : at + 2] = halves.view(np.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = blocks[..., 0] % 16 + 112
    return blocks.reshape(rows, -1), number


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_any_blocks_are_written_in_their_own_type(kind, path):
    blocks = random_blocks(kind, 40, 512)
    file = GgufFile(gguf_files.write(path, {"general.architecture": "llama"}, {"w": blocks}), ())
    weights = [weight := file.read("w")]
    if (scheme := SCHEMES[weight.packing]).units:  # as a reordering of columns leaves it
        codes, scheme = codes_of(weight)[0], scheme._replace(scales=Scales.FLOAT32)
        weights.append(in_scheme(Codes(*codes[:3]), weight.code_layout, scheme, torch.float32))
    for each in weights:
        *encoding, values = written(each)
        assert encoding == [kind, Rounding.NONE]
        assert np.array_equal(values, gguf.dequantize(*blocks))


def test_one_late_row_decides_the_type_of_a_large_weight():
    codes = torch.randint(-8, 8, (4200, 512), dtype=torch.int8)
    for last, kind in ((7, "Q4_0"), (8, "Q5_0"), (16, "Q6_K"), (32, "Q8_0")):
        codes[-1, -1] = last
        grid = Codes(codes, torch.full((4200, 8), 3 / 1024), None)
        weight = from_codes(grid, Layout(4200, 512, 8, 64), torch.float32)
        found, _, values = written(weight)
        assert found == kind and torch.equal(values, weight.dequantize())


@pytest.mark.parametrize(
    ("width", "size", "bits", "group", "kind", "rounding", "limit"),
    [
        (128, 1, 8, None, "Q8_0", Rounding.SCALES, 4e-4),
        (128, 1, 4, 64, "Q4_1", Rounding.NONE, 0),
        (128, 1, 4, 8, "Q8_0", Rounding.VALUES, 7e-3),
        (100, 1, 8, None, "F32", Rounding.NONE, 0),
        (128, 1e-7, 8, None, "F32", Rounding.NONE, 0),
        (128, 1e8, 8, None, "F32", Rounding.NONE, 0),
    ],
)
def test_other_codes_lose_the_least(width, size, bits, group, kind, rounding, limit):
    weight = QuantizedWeight.from_float(size * torch.randn(48, width), bits, group)
    *encoding, values = written(weight)
    assert encoding == [kind, rounding] and error(values, weight.dequantize()) <= limit


@pytest.mark.parametrize("name", sorted(each.stem for each in FOREIGN.glob("*.gguf")))
def test_llama_cpps_file_is_written_again_over_itself(name, path):
    original = FOREIGN / f"{name}.gguf"
    assert save_model(load_model(shutil.copy(original, path)), path) == path
    assert_same_tensors(path, original)
    assert load_model(path).config.to_dict() | {"_name_or_path": str(original)} == (
        load_model(original).config.to_dict()
    )
    fields = [gguf.GGUFReader(each).fields for each in (path, original)]
    for key in fields[0].keys() & fields[1].keys():  # llama.cpp insists on their types
        assert fields[0][key].types == fields[1][key].types, key


@pytest.mark.parametrize("name", ["qwen35moe", "gpt-oss", "granitehybrid with experts"])
def test_rearranged_blocks_come_back(name, path, tokenizer):
    def kind_of(tensor):
        return "MXFP4" if "down_exps" in tensor else "Q4_1" if "gate" in tensor else "Q8_0"

    original, _ = gguf_architectures.write_quantized(path.parent, name, kind_of)
    assert_same_tensors(save_model(load_model(original), path, tokenizer=tokenizer), original)


@pytest.mark.parametrize("kind", ["Q2_K", "Q4_K", "Q6_K"])
def test_reordered_columns_find_their_units_again(kind, path, tokenizer):
    """In memory this Q2_K weight takes exactly a byte for each value, and is no fp8 for that."""
    save_model(make("qwen3_5_text", **DELTA), path, tokenizer=tokenizer)
    tensors = {name: values for name, (_, values) in tensors_of(path).items()}
    tensors["blk.0.ssm_out.weight"] = random_blocks(kind, 64, 256)
    original = gguf_files.write(path.with_name("original.gguf"), Header(path).metadata, tensors)
    assert_same_tensors(save_model(load_model(original), path), original)


@pytest.mark.parametrize(
    ("dtype", "kind"), [(torch.float32, "F32"), (torch.bfloat16, "BF16"), (torch.float16, "F16")]
)
def test_floats_stay_floats_and_vectors_are_fp32(dtype, kind, path, tokenizer):
    save_model(model := make("qwen2").to(dtype), path, tokenizer=tokenizer)
    assert (kinds_of(path), kinds_of(path, rank=1)) == ({kind}, {"F32"})
    torch.testing.assert_close(load_model(path, dtype=dtype).state_dict(), model.state_dict())


def test_act_order_codes_warn_as_they_are_rounded_again(path, tokenizer):
    model = load_model(FOREIGN / "gptq-4-act-order")
    with pytest.warns(UserWarning, match="rounded again, to Q8_0"):
        save_model(model, path, tokenizer=tokenizer)
    assert {t.kind for name, t in Header(path).tensors.items() if "attn_q" in name} == {"Q8_0"}
    pairs = zip(load_model(path).parameters(), model.parameters(), strict=True)
    assert 0 < max(error(*pair) for pair in pairs) < 7e-3


# Models


def test_a_fine_tuned_model_keeps_its_adapter_tokens_stops_and_templates(path, tokenizer):
    make().save_pretrained(path.parent)
    tokenizer.save_pretrained(path.parent)
    model = load_model(path.parent, quantize="int8", exclude=["embed_tokens", "lm_head"])
    tokenizer.add_tokens(["<tool>", "<done>"], special_tokens=True)
    tokenizer.add_tokens(["the text"])
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    model.resize_token_embeddings(len(tokenizer) + 5, mean_resizing=False)
    model.generation_config.update(eos_token_id=[288, 289], suppress_tokens=[7])
    model.generation_config.update(do_sample=True, temperature=0.5, top_k=7)
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    )
    with pytest.raises(TypeError, match="merge_and_unload"):
        save_model(adapted, path)
    with pytest.raises(ValueError, match="v_proj has an adapter"):
        save_model(model, path)
    with pytest.raises(ValueError, match=r"resized.*tokenizer="):
        save_model(model := adapted.merge_and_unload(), path)
    save_model(model, path, tokenizer=tokenizer)

    opened, read, text = load_model(path), load_tokenizer(path), "in<tool> the text<done>"
    assert max(map(error, opened.parameters(), model.parameters())) < 4e-4
    assert {288, 289, 290} < {*read(text).input_ids} and read(text) == tokenizer(text)
    assert read.decode([288, 290], skip_special_tokens=True) == "the text"
    assert (len(read), read.chat_template) == (296, tokenizer.chat_template)
    assert opened.generation_config.eos_token_id[:3] == [tokenizer.eos_token_id, 288, 289]
    assert opened.generation_config.suppress_tokens == [7]
    top_k = gguf.GGUFReader(path).fields["general.sampling.top_k"]
    assert (top_k.contents(), top_k.types) == (7, [gguf.GGUFValueType.INT32])


def with_sampling(path, keys):
    keys = {f"general.sampling.{key}": value for key, value in keys.items()}
    return load_model(gguf_files.rewrite(path, SOURCE.stem, keys))


def sampling_of(model):
    names = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    return tuple(getattr(model.generation_config, name) for name in names)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (None,) * 6),
        (
            {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1},
            (True, 0.6, 20, 0.95, 0.05, 1.1),
        ),
        ({"temp": 0.0, "top_k": 20, "penalty_repeat": 1.1}, (False, *[None] * 4, 1.1)),
        ({"top_k": -1, "top_p": 1.5, "min_p": -1.0}, (True, None, 0, 1.0, 0.0, None)),
        ({"penalty_repeat": 1.1, "penalty_last_n": 0, "mirostat": 0}, (None,) * 6),
    ],
)
@pytest.mark.filterwarnings("error:opdeck does not apply")
def test_sampling_defaults_are_read_and_outlast_a_folder(keys, expected, path):
    model = with_sampling(path, keys)
    assert sampling_of(model) == expected
    model.generate(IDS, max_new_tokens=1)
    model.save_pretrained(path.parent / "folder")
    save_model(load_model(path.parent / "folder"), path, tokenizer=SOURCE)
    assert sampling_of(load_model(path)) == expected


def test_sampling_keys_that_have_no_setting_give_a_warning(path):
    with pytest.warns(UserWarning, match=r"sampling\.mirostat, general\.sampling\.temp$"):
        model = with_sampling(path, {"mirostat": 2, "temp": "warm", "top_k": 3})
    assert sampling_of(model) == (True, None, 3, None, None, None)


def test_the_tokenizer_truncates_to_the_context(tokenizer):
    context = Header(SOURCE).metadata["llama.context_length"]
    assert len(tokenizer("a b " * context, truncation=True).input_ids) == context


def test_llama_cpp_is_told_to_keep_the_spaces_before_punctuation(path):
    save_model(load_model(SOURCE), path)
    assert Header(path).metadata["tokenizer.ggml.clean_spaces"] is False


def test_save_pretrained_warns_that_it_writes_no_gguf_file(path):
    with pytest.warns(UserWarning, match="save_model writes a GGUF file"):
        load_model(SOURCE).save_pretrained(path)


NO_MAMBA = {"layer_types": ["attention"], "position_embedding_type": "rope"}
NO_MAMBA |= {"num_local_experts": 0, "mamba_n_heads": 4, "shared_intermediate_size": 32}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}


@pytest.mark.parametrize(
    ("kind", "settings", "name", "absent"),
    [
        ("mistral", {"sliding_window": 128}, "llama", None),
        ("granitemoehybrid", NO_MAMBA, "granite", None),
        ("gemma3_text", GEMMA | {"layer_types": ["full_attention"]}, "gemma3", "sliding_window"),
        ("llama", {"hidden_act": "swish", "attention_bias": True}, "llama", None),
    ],
)
def test_it_is_stored_as_llama_cpp_can_run_it(kind, settings, name, absent, path, tokenizer):
    save_model(model := make(kind, **settings), path, tokenizer=tokenizer)
    keys = Header(path).metadata
    assert keys["general.architecture"] == name and not keys.get(f"{name}.attention.{absent}")
    assert error(load_model(path)(IDS).logits, model(IDS).logits) < 1e-5


def test_a_head_that_was_untied_is_written(path, tokenizer):
    model = make(tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight)
    opened = load_model(save_model(model, path, tokenizer=tokenizer))
    assert torch.equal(opened.lm_head.weight, model.lm_head.weight)


def test_a_vision_language_model_gives_its_language_model(path, tokenizer):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(text_config=SIZES | GEMMA, vision_config=vision)
    config.mm_tokens_per_image = 4
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    with pytest.warns(UserWarning, match="only the language model"):
        save_model(model, path, tokenizer=tokenizer)
    assert error(load_model(path)(IDS).logits, model(IDS).logits) < 1e-5


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **parameters}}


PARTLY = rope("linear", factor=2.0, partial_rotary_factor=0.5)
UNTRUNCATED = rope("yarn", factor=4.0, original_max_position_embeddings=32, truncate=False)
UNBIASED = {"attention_bias": False, "num_local_experts": 4, "head_dim": 16}


def test_gpt_oss_keeps_its_frequencies(path, tokenizer):
    model = make("gpt_oss", num_local_experts=4, head_dim=64, num_hidden_layers=2)
    with pytest.warns(UserWarning, match="truncate = False"):
        save_model(model, path, tokenizer=tokenizer)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*truncate")
        opened = load_model(path)
    torch.testing.assert_close(
        *(m.model.rotary_emb.inv_freq for m in (opened, model)), atol=0, rtol=1e-6
    )


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("olmo", {}, "its type is 'olmo', and opdeck writes .*llama"),
        ("llama", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("llama", rope("dynamic", factor=2.0), "dynamic"),
        ("llama", PARTLY, "rope_parameters"),
        ("llama", UNTRUNCATED, "truncate"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"vocab_size": 200}, "288 tokens, and it embeds only 200"),
        ("llama", {"eos_token_id": [10, 11, 12]}, r"cannot stop at the tokens \[12\]"),
        ("mistral", {"sliding_window": 8}, "sliding_window"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen3", {"attention_bias": True}, "attn_output.bias"),
        ("gpt_oss", UNBIASED, "no bias for blk.0.attn_output"),
        ("gemma", {"tie_word_embeddings": False}, "not tied"),
        ("gemma2", GEMMA | {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma2", GEMMA | {"layer_types": ["full_attention"]}, "layer_types"),
        ("gemma3_text", GEMMA | {"use_bidirectional_attention": True}, "bidirectional"),
    ],
)
def test_what_gguf_cannot_express_is_refused_by_name(kind, settings, message, path, tokenizer):
    with pytest.raises(ValueError, match=f"as GGUF: .*{message}"):
        save_model(make(kind, **settings), path, tokenizer=tokenizer)
    assert not any(path.parent.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.lm_head.weight[-1].fill_(torch.nan), "output.weight holds a NaN"),
        (lambda m: m.model.norm.to("meta"), "model.norm.weight is offloaded"),
        (lambda m: m.add_module("value", torch.nn.Linear(2, 2)), "it has value.bias"),
        (lambda m: m.model.layers.pop(0), "it lacks model.layers.0"),
        (lambda m: m.lm_head.to(torch.float8_e4m3fn), "float8"),
    ],
)
def test_a_failed_save_keeps_the_earlier_file(change, message, path, tokenizer):
    before = save_model(model := make(), path, tokenizer=tokenizer).read_bytes()
    change(model)
    with pytest.raises(ValueError, match=message):
        save_model(model, path, tokenizer=tokenizer)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [before]


def test_a_link_is_replaced_and_its_target_stays(path):
    path.symlink_to(blob := shutil.copy(SOURCE, path.with_name("blob")))
    save_model(make(), path, tokenizer=SOURCE)
    assert not path.is_symlink() and blob.read_bytes() == SOURCE.read_bytes()


def test_a_tokenizer_is_needed_for_a_file_and_only_there(path, tokenizer):
    make().save_pretrained(path.parent)
    for model in (make(), load_model(path.parent)):
        with pytest.raises(ValueError, match="pass tokenizer="):
            save_model(model, path)
    with pytest.raises(ValueError, match="tokenizer is for a GGUF file"):
        save_model(inject_model(make(), quantize="int8"), path.parent, tokenizer=tokenizer)


# Tokenizers


def with_tokenizer(path, tokenizer, **settings):
    model = make(**{"vocab_size": len(tokenizer), "eos_token_id": None} | settings)
    return save_model(model, path, tokenizer=tokenizer)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name",
    [
        *gguf_files._PRE_TOKENIZERS.split(),
        *("BOS and EOS added", "user-defined", "stops by text", "harmony"),
        *("SentencePiece", "no space prefix", "no BOS", "Phi-3"),
    ],
)
def test_the_vocabulary_gives_llama_cpps_ids_and_stops(name, path):
    source = gguf_files.write(path.with_name("source.gguf"), gguf_files.vocabularies()[name])
    recorded = gguf_files.recorded_tokens()[name]
    with_tokenizer(path, load_tokenizer(source))
    assert load_tokenizer(path)(gguf_files.TEXTS).input_ids == recorded["ids"]
    assert sorted(GgufFile(path, ()).vocabulary.stop_ids) == recorded["stops"]


def test_gemma_4_has_its_own_kind_of_vocabulary(path):
    source = gguf_files.write(path.with_name("source.gguf"), gguf_files.vocabularies()["Gemma 4"])
    own, layers = load_tokenizer(source), ["sliding_attention", "full_attention"]
    settings = {"layer_types": layers, "num_hidden_layers": 2, "hidden_size_per_layer_input": 0}
    save_model(make("gemma4_text", vocab_size=len(own), **settings), path, tokenizer=own)
    assert Header(path).metadata["tokenizer.ggml.model"] == "gemma4"
    expected = gguf_files.recorded_tokens()["Gemma 4"]["ids"]
    assert load_tokenizer(path)(gguf_files.TEXTS).input_ids == expected


def test_a_real_tokenizer_keeps_its_ids_and_its_chat(path):
    own = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    read, chat = load_tokenizer(with_tokenizer(path, own)), [{"role": "user", "content": "Hi 12"}]
    assert read(gguf_files.TEXTS).input_ids == own(gguf_files.TEXTS).input_ids
    assert read.apply_chat_template(chat) == own.apply_chat_template(chat)


def test_rules_for_spaces_that_gguf_lacks_give_a_warning(path):
    source = gguf_files.write(path.with_name("source.gguf"), gguf_files.sentencepiece())
    own = load_tokenizer(source)
    own.backend_tokenizer.normalizer = None
    own.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", "first", split=False)
    with pytest.warns(UserWarning, match="spaces before a text"):
        with_tokenizer(path, own)
    assert load_tokenizer(path)("the text") == own("the text")


def test_a_name_does_not_make_it_a_phi3(path):
    source = gguf_files.write(path.with_name("source.gguf"), gguf_files.sentencepiece())
    model = make(vocab_size=len(own := load_tokenizer(source)))
    model.name_or_path = "me/distilled-from-Phi-3"
    assert "general.name" not in Header(save_model(model, path, tokenizer=own)).metadata


@pytest.mark.parametrize("part", ["normalizer", "pre_tokenizer"])
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(part, path):
    own = load_tokenizer(gguf_files.write(path, gguf_files.byte_level("gpt-2")))
    splits = [pre_tokenizers.Split(Regex("."), "isolated"), own.backend_tokenizer.pre_tokenizer]
    parts = {
        "normalizer": normalizers.Lowercase(),
        "pre_tokenizer": pre_tokenizers.Sequence(splits),
    }
    setattr(own.backend_tokenizer, part, parts[part])
    with pytest.raises(ValueError, match=r"none of llama\.cpp's tokenizers .* would give"):
        with_tokenizer(path, own)


# The command

LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16}
LATENT |= {"v_head_dim": 32, "num_key_value_heads": 4, "first_k_dense_replace": 0}
LATENT |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("kind", "settings", "mode"),
    [
        ("llama", {"hidden_size": 256}, "int8"),
        ("llama", {"hidden_size": 256}, "int4"),
        ("qwen3_5_text", DELTA, "int4"),
        ("deepseek_v2", LATENT, "int8"),
    ],
)
def test_the_command_rounds_each_weight_once(kind, settings, mode, path, tokenizer, capsys):
    (floats := make(kind, **settings)).save_pretrained(path.parent)
    tokenizer.save_pretrained(path.parent)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*rounded again")
        assert (
            main(["quantize", str(path.parent), str(path), f"--quantize={mode}", "--verbose"]) == 0
        )
    said, opened = capsys.readouterr().out, dict(load_model(path).named_parameters())
    shown = re.findall(r"^(\S+) .* (\d+\.\d+%)$", said, re.MULTILINE)
    assert len(shown) > 6 and f"{path.stat().st_size / 1e6:.1f} MB" in said
    for layer, fitted in shown:
        name = layer if layer in opened else f"{layer}.weight"
        assert f"{error(opened[name], floats.get_parameter(name)):.2%}" == fitted
    matrices = {n: t for n, t in Header(path).tensors.items() if not re.search("inp|conv", n)}
    kinds = {each.kind for each in matrices.values() if len(each.shape) > 1}
    assert kinds == {"Q8_0"} if mode == "int8" else {"IQ4_XS"} < kinds <= BLOCK_TYPES.keys()
    limit = {"int8": 0.008, "int4": 0.09}[mode]
    assert (
        max(error(opened[name], own) for name, own in floats.named_parameters() if own.any())
        < limit
    )


def test_the_command_refuses_before_it_quantizes(path, tokenizer, capsys):
    make(hidden_act="relu").save_pretrained(path.parent)
    tokenizer.save_pretrained(path.parent)
    assert main(["quantize", str(path.parent), str(path)]) == 1
    said = capsys.readouterr().err
    assert "hidden_act" in said and "[1/" not in said and not path.exists()


def test_the_command_keeps_codes_and_the_only_copy_of_floats(path, capsys):
    assert main(["quantize", str(SOURCE), str(path)]) == 0
    assert_same_tensors(path, SOURCE)
    before = shutil.copy(FOREIGN / "llama-F16.gguf", path).read_bytes()
    assert main(["quantize", str(path), str(path)]) == 1
    assert "own file" in capsys.readouterr().err and path.read_bytes() == before


def test_the_command_does_not_pass_int8_off_as_int4(path, capsys):
    assert main(["quantize", str(FOREIGN / "llama-Q8_0.gguf"), str(path), "--quantize=int4"]) == 1
    assert "needs the float checkpoint" in capsys.readouterr().err and not path.exists()


def test_a_part_of_a_split_model_is_not_replaced(tmp_path, capsys):
    first, second, _ = sorted(shutil.copytree(FOREIGN / "split", tmp_path / "split").iterdir())
    before = second.read_bytes()
    assert main(["quantize", str(first), str(second)]) == 1
    with pytest.raises(ValueError, match="named as a part"):
        save_model(load_model(second), second)
    assert "named as a part" in capsys.readouterr().err and second.read_bytes() == before
