"""Which of transformers' models get fast paths, and the patches that those bring."""

import copy
import importlib
import sys

import pytest
import torch
import transformers as hf
from decoding import GRAPH, IDS
from support import aside, run, run_python

from opdeck import inject_model
from opdeck.inject import execution_path
from opdeck.inject.families.registry import FAMILIES


@pytest.mark.parametrize("package", FAMILIES)
def test_a_family_names_classes_that_exist(package):
    family = FAMILIES[package]
    source = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
    suffixes = ["Model", *family.policies]
    assert [s for s in suffixes if not hasattr(source, family.prefix + s)] == []


def test_a_shallow_copy_has_methods_of_its_own(tiny):
    model = inject_model(tiny("llama"), quantize="int8")
    twin = copy.copy(model)
    twin.generation_config = hf.GenerationConfig(max_new_tokens=11, sequence_bias=[[[7], 1e3]])
    assert twin.generate(IDS[1:])[0, 6:].tolist() == [7] * 11
    assert (execution_path(twin), execution_path(model)) == (GRAPH, "not called yet")
    assert twin.float() is twin


def test_training_mode_leaves_the_fast_paths(tiny):
    """`from_pretrained` turns `use_kernels` on, and each change of mode then kernelizes again."""
    pytest.importorskip("kernels")
    model = tiny("llama")
    model.set_use_kernels(True)
    inject_model(model, quantize="int8")
    with torch.no_grad():
        before = model(IDS).logits
        assert torch.equal(model.train().eval()(IDS).logits, before)
    assert "forward" in vars(model.model.layers[0].mlp.act_fn)


def test_a_method_of_another_model_stays_that_models(tiny):
    model = tiny("llama")
    model.other = inject_model(tiny("gpt2"))
    model.generate = model.other.generate
    twin = copy.deepcopy(model)
    assert twin.generate.module is twin.other


def test_a_moved_encode_costs_only_the_skipping():
    run_python(
        """
        import sys, types, pytest, torch, transformers as hf, opdeck

        moved = sys.modules["sentence_transformers"] = types.ModuleType("sentence_transformers")
        moved.SentenceTransformer = type("SentenceTransformer", (), {})
        sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2, vocab_size=9)
        model = hf.BertModel(hf.BertConfig(num_hidden_layers=1, **sizes)).eval()
        with pytest.warns(UserWarning, match="Skipping padding .* cannot patch .*encode"):
            opdeck.inject_model(model, quantize="int8", exclude="embeddings")
        with torch.no_grad():
            for _ in range(4):
                model(torch.tensor([[3, 4]]))
        assert opdeck.inject.execution_path(model) == "one graph"
        """
    )


def test_transformers_4_gets_none():
    script = """
import torch, transformers as hf, opdeck
sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2, vocab_size=64)
model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, **sizes)).eval()
opdeck.inject_model(model, quantize="int8")
assert model.generate(torch.tensor([[3]]), min_new_tokens=9, max_new_tokens=9).shape == (1, 10)
assert "gets no graphs" in opdeck.inject.execution_path(model)
assert not any("forward" in vars(module) for module in model.modules())
"""
    run(sys.executable, "-c", script, PYTHONPATH=aside("transformers"))
