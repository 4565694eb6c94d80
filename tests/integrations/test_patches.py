"""The list of patches is true of the installed libraries, and no patch is outside it."""

import importlib.metadata
import pkgutil

import pytest
from support import ROOT, run_python

from opdeck._utils.patching import Feature, Need
from opdeck.integrations.patches import PATCHES


@pytest.mark.parametrize("library", sorted({patch.library for patch in PATCHES}))
def test_each_patch_names_the_release_that_these_tests_run(library):
    release = ".".join(importlib.metadata.version(library).split(".")[:2])
    patches = [patch for patch in PATCHES if patch.library == library]
    assert [patch.target for patch in patches if release not in patch.tested_with] == []
    for patch in patches:
        pkgutil.resolve_name(patch.target)


def test_every_feature_and_need_has_a_patch():
    assert {patch.feature for patch in PATCHES} == set(Feature)
    assert {need for patch in PATCHES for need in patch.needs} == set(Need)


def test_only_listed_attributes_are_replaced():
    code = """
        import sys

        import accelerate.accelerator, deepspeed, peft, sentence_transformers, torch
        import torch.distributed.checkpoint.state_dict, torch.distributed.fsdp
        import transformers.trainer

        import opdeck
        from opdeck._utils.patching import Need, install_patches, require_feature
        from opdeck.integrations.patches import PATCHES

        sys.path.append(sys.argv[1])
        from patched import patched_attributes

        # Whatever these do outside the list shows below.
        config = transformers.LlamaConfig(
            vocab_size=32, hidden_size=32, num_hidden_layers=1, num_attention_heads=2
        )
        model = opdeck.inject_model(transformers.LlamaForCausalLM(config).eval(), quantize="int8")
        model.generate(torch.tensor([[1, 2]]), max_new_tokens=2)
        opdeck.nn.TrainableEmbeddingBags.from_float([torch.ones(2, 4)], optimizer="sgd", lr=0.1)
        opdeck.integrations.deepspeed.install()
        for need in Need:
            install_patches(need)
        for patch in PATCHES:
            require_feature(patch.feature)

        listed = {patch.target.replace(":", ".").rpartition(".")[2] for patch in PATCHES}
        listed.add("__init_subclass__")  # how the rows for peft's tuners reach later ones
        found = patched_attributes()
        assert len(found) >= len(listed) / 2
        strays = [(owner, name) for owner, name in found if name not in listed]
        assert strays == [], strays
    """
    run_python(code, ROOT / "tests")
