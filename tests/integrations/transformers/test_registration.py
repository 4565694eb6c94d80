"""What `import opdeck` registers, what a model gets attached, and what a moved name breaks."""

import copy
import gc
import pickle
import pickletools
import sys

import pytest
import torch
import transformers
from models import first_output
from safetensors.torch import load_file
from support import ROOT, run_python
from transformers import AutoModelForCausalLM
from transformers.quantizers import AutoHfQuantizer, AutoQuantizationConfig, HfQuantizer

from opdeck import QuantizationConfig, inject_model, load_model, load_tokenizer
from opdeck._utils.patching import MovedTargetError
from opdeck.integrations.transformers.methods import save_pretrained

pytestmark = pytest.mark.filterwarnings("ignore:.*stay in float")
load = AutoModelForCausalLM.from_pretrained


@pytest.fixture
def saved(tiny, tmp_path):
    inject_model(tiny("llama"), quantize="int8").save_pretrained(tmp_path / "single")
    return tmp_path / "single"


def test_a_program_that_has_made_nothing_of_opdecks(tiny, saved, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "float")
    load(saved).save_pretrained(tmp_path / "shards", max_shard_size="30KB")
    run_python(
        """
        import opdeck.integrations.transformers.quantizer  # which is the first to import them
        import shutil, pytest, torch, opdeck
        from transformers import AutoModelForCausalLM, PreTrainedModel

        load, stock = AutoModelForCausalLM.from_pretrained, PreTrainedModel.save_pretrained
        model = load("float")
        sizes = {"whole": "1GB", "sharded": "30KB"}
        cases = [(old, new) for old in ("single", "shards") for new in sizes]
        for old, new in cases:
            model.save_pretrained(shutil.copytree(old, old + new), max_shard_size=sizes[new])
        early = model.save_pretrained

        assert load("single").lm_head.weight.bits == 8
        assert PreTrainedModel.save_pretrained.__wrapped__ is stock
        with pytest.raises(ValueError, match="holds the quantized tensor .* remove"):
            opdeck.load_model("singlesharded")
        for folder in ("singlewhole", "shardswhole", "shardssharded"):
            assert torch.equal(opdeck.load_model(folder).lm_head.weight, model.lm_head.weight)

        opdeck.inject_model(model, quantize="int8")
        with pytest.raises(RuntimeError, match="looked up before the model was quantized"):
            early("early")
        model.save_pretrained("late")
        assert torch.equal(load("late").lm_head.weight, model.lm_head.weight)
        """,
        cwd=tmp_path,
    )
    assert not list((tmp_path / "early").iterdir())


def test_a_moved_registry_or_method_stops_only_what_needs_it(tiny, saved, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "float")
    run_python(
        """
        import pytest, torch
        from transformers import AutoModelForCausalLM, PreTrainedModel
        from transformers.quantizers import auto
        from transformers.utils import PushToHubMixin

        del auto.register_quantizer, PreTrainedModel.save_pretrained, PushToHubMixin.save_pretrained
        from opdeck import *

        model = inject_model(AutoModelForCausalLM.from_pretrained("float"), quantize="int8")
        assert model(torch.tensor([[5, 6]])).logits.isfinite().all()
        for call in (QuantizationConfig, load_model, AutoModelForCausalLM.from_pretrained):
            with pytest.raises(RuntimeError, match="register_quantizer.*tested with"):
                call("int8" if call is QuantizationConfig else "single")
        with pytest.raises(RuntimeError, match="PreTrainedModel.save_pretrained"):
            save_model(model, "refused")
        """,
        cwd=tmp_path,
    )


@pytest.mark.parametrize("hook", ["validate_environment", "update_weight_conversions"])
def test_a_renamed_hook_refuses_the_load(saved, monkeypatch, hook):
    monkeypatch.delattr(HfQuantizer, hook)
    with pytest.raises(MovedTargetError, match=hook):
        load(saved)


def test_a_model_that_cannot_get_a_quantizer_is_still_injected_and_saved(tiny, tmp_path):
    with pytest.MonkeyPatch.context() as changes:
        changes.delattr(AutoHfQuantizer, "from_config")
        model = inject_model(tiny("llama"), quantize="int8")
        model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path).lm_head.weight, model.lm_head.weight)


def test_a_moved_name_that_the_loader_imports_refuses_the_load(saved, monkeypatch):
    monkeypatch.delitem(sys.modules, "opdeck.integrations.transformers.loading.from_float", False)
    monkeypatch.delattr(transformers.core_model_loading, "ConversionOps")
    with pytest.raises(MovedTargetError, match="ConversionOps"):
        load(saved)


def test_a_save_that_does_not_ask_the_quantizer_changes_nothing(tiny, saved):
    model, before = inject_model(tiny("llama"), quantize="int8"), first_output(load(saved))

    def without_the_hook(model, folder, **options):
        model.config.save_pretrained(folder)
        (folder / "model.safetensors").touch()

    with pytest.raises(MovedTargetError, match="get_state_dict_and_metadata"):
        save_pretrained(without_the_hook, model, saved)
    assert torch.equal(first_output(load(saved)), before)


def test_another_projects_folder_keeps_the_stock_configuration():
    config = AutoQuantizationConfig.from_pretrained(
        ROOT / "tests/quantization/formats/foreign/w4a16"
    )
    assert type(config) is transformers.CompressedTensorsConfig


@pytest.mark.parametrize("is_loaded", [False, True])
def test_the_attached_quantizer_takes_nothing_away(tiny, saved, is_loaded):
    model = load_model(saved) if is_loaded else inject_model(tiny("llama"), quantize="int8")
    assert isinstance(model.hf_quantizer, HfQuantizer) and model.model.norm.weight.requires_grad
    assert model.half().float().to(torch.bfloat16).dtype == torch.bfloat16
    assert type(model.dequantize().lm_head.weight) is torch.nn.Parameter
    assert not hasattr(model, "hf_quantizer")


def test_a_shallow_copy_reads_a_file_after_its_original_is_gone(saved):
    model = copy.copy(load(saved))
    gc.collect()
    for each in (model, copy.deepcopy(model)):
        each.load_state_dict(load_file(saved / "model.safetensors"))
        assert torch.equal(first_output(each), first_output(load(saved)))


def test_adapters_are_saved_from_a_given_state_dict(tiny, tmp_path):
    from peft import LoraConfig

    model = inject_model(tiny("llama"), quantize="int8")
    model.add_adapter(LoraConfig(target_modules=["q_proj"]))
    ones = {k: torch.ones_like(v) for k, v in model.state_dict().items() if "lora" in k}
    model.save_pretrained(tmp_path, state_dict=ones)
    stored = load_file(tmp_path / "adapter_model.safetensors")
    assert len(stored) == len(ones) and all((value == 1).all() for value in stored.values())


@pytest.mark.parametrize("how", ["quantized as it loads", "saved", "load_model"])
def test_a_pickled_model_names_nothing_private_of_the_integration(tiny, tmp_path, how):
    tiny("mixtral").save_pretrained(tmp_path)
    model = load(tmp_path, quantization_config=QuantizationConfig("int8"))
    model.save_pretrained(tmp_path)
    if how != "quantized as it loads":
        model = load(tmp_path) if how == "saved" else load_model(tmp_path)
    data = pickle.dumps(model)
    texts = {text for _, text, _ in pickletools.genops(data) if isinstance(text, str)}
    assert not {text for text in texts if text.startswith("opdeck.integrations.transformers.")}
    again = pickle.loads(data)
    assert again.hf_quantizer.quantization_config == model.hf_quantizer.quantization_config
    again.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(first_output(again), first_output(model))


def test_a_pickled_tokenizer_names_its_public_class():
    tokenizer = load_tokenizer(ROOT / "tests/quantization/formats/foreign/qwen2-Q8_0.gguf")
    assert type(tokenizer).__module__ == "opdeck.integrations.transformers"
    assert type(pickle.loads(pickle.dumps(tokenizer))) is type(tokenizer)


_NEW_OBJECT = b"\x80\x02copdeck%s\nQuantizationConfig\n)\x81"
_STATES = {
    b"": (1, "int4", ["lm_head"], None),
    b".integrations.transformers._config": {  # release 47f9230's
        "quant_method": "opdeck",
        "quantize": "int4",
        "exclude": ["lm_head"],
        "_observer": None,
    },
}


@pytest.mark.parametrize("module", _STATES)
def test_each_version_of_a_pickled_configuration_opens(module):
    config = pickle.loads(_NEW_OBJECT % module + pickle.dumps(_STATES[module], 2)[2:-1] + b"b.")
    assert type(config) is QuantizationConfig and config == QuantizationConfig("int4", "lm_head")


def test_a_later_version_of_a_pickled_configuration_is_refused():
    with pytest.raises(ValueError, match="version 2, and this opdeck reads 1"):
        pickle.loads(_NEW_OBJECT % b"" + pickle.dumps((2,), 2)[2:-1] + b"b.")
