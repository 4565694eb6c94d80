"""Files that llama.cpp's converter and llama-quantize wrote, against the gguf package."""

import re
import shutil
import weakref

import gguf
import pytest
import torch
from models import error
from safetensors.torch import load_file
from support import ROOT, native_only, operators

from opdeck import load_model, load_tokenizer, save_model
from opdeck.nn import QuantizedWeight
from opdeck.quantization.formats.gguf.file import GgufFile

FOLDER = ROOT / "tests/quantization/formats/foreign"
FLOAT_LOGITS = load_file(FOLDER / "logits.safetensors")
IDS = FLOAT_LOGITS.pop("ids")
uses_native_kernels = native_only("linear")


@pytest.mark.parametrize("name", FLOAT_LOGITS)
@torch.no_grad()
def test_it_is_the_model_that_was_converted(name, tmp_path):
    model = load_model(FOLDER / f"{name}.gguf")
    logits, limit = model(IDS).logits, {"F1": 0.002, "Q8": 0.06, "Q5": 0.15, "Q4": 0.25}
    assert error(logits[0, :, :32], FLOAT_LOGITS[name]) < limit[name.partition("-")[2][:2]]
    if "F16" not in name:
        assert "compact_linear" in operators(lambda: model(IDS))
        assert torch.equal(load_model(save_model(model, tmp_path).parent)(IDS).logits, logits)


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q4_0", "Q4_1", "Q4_K_M"])
def test_the_values_are_those_of_ggufs_dequantizer(kind):
    path, names = FOLDER / f"llama-{kind}.gguf", gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    model = load_model(path)
    for name, weight in model.named_parameters():
        tensor = tensors.pop(names.get_name(name, try_suffixes=(".weight",)))
        expected = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            heads = expected.unflatten(0, (-1, model.config.head_dim))
            expected = torch.cat([heads[:, 0::2], heads[:, 1::2]], 1).flatten(0, 1)
        if weight.dim() == 2:
            assert weight.bits == int(tensor.tensor_type.name[1])
        assert torch.equal(weight, expected)
    assert tensors.keys() <= {"rope_freqs.weight"}


def test_rotary_scaling_is_kept():
    rope = load_model(FOLDER / "llama-Q8_0.gguf").config.rope_parameters
    assert (rope["rope_type"], rope["factor"], rope["rope_theta"]) == ("llama3", 32, 5e5)


def test_a_float_file_is_quantized_as_it_is_read(monkeypatch):
    stock, held, most = GgufFile.read, [], []

    def read(*args):
        held.append(weakref.ref(tensor := stock(*args)))
        most.append(sum(each() is not None and each().dim() == 2 for each in held))
        return tensor

    monkeypatch.setattr(GgufFile, "read", read)
    model = load_model(FOLDER / "llama-F16.gguf", quantize="int8")
    assert len(held) > 9 and max(most) == 1
    assert all(isinstance(p, QuantizedWeight) == (p.dim() == 2) for p in model.parameters())
    assert error(model(IDS).logits[0, :, :32], FLOAT_LOGITS["llama-F16"]) < 0.06


def test_the_tokenizer_and_a_folder_with_one_file(tmp_path):
    shutil.copy(FOLDER / "llama-Q4_0.gguf", tmp_path)
    tokenizer, text = load_tokenizer(tmp_path), "the text in lines"
    ids = tokenizer(text, add_special_tokens=False).input_ids
    assert len(ids) < len(text) and tokenizer.decode(ids) == text
    assert load_model(tmp_path, dtype=torch.bfloat16).dtype == torch.bfloat16
    shutil.copy(FOLDER / "llama-Q8_0.gguf", tmp_path)
    with pytest.raises(ValueError, match=r"llama-Q4_0\.gguf, llama-Q8_0\.gguf: name one"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: b"version https://git-lfs" + data, "magic"),
        (lambda data: data[:300], "damaged"),
        (lambda data: data[:-200], "damaged"),
        (lambda data: data.replace(b"llama", b"bloom"), "architecture is 'bloom'"),
        (lambda data: data.replace(b"block_count", b"block_total"), "lacks llama.block_count"),
        (lambda data: data.replace(b"ffn_up", b"ffn_on"), "no place for .*ffn_on"),
        (lambda data: data[:-2304] + b"\xff" * 2304, "NaN"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, damage, message):
    (path := tmp_path / "bad.gguf").write_bytes(damage((FOLDER / "llama-Q4_0.gguf").read_bytes()))
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{message}"):
        load_model(path)


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.gguf"):
        load_model(tmp_path / "absent.gguf")
