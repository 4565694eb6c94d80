"""peft is patched only once there is a quantized weight, and a moved target stops one feature."""

import pytest
import torch
from support import run_python
from torch import nn

from opdeck import inject_model
from opdeck._utils import patching
from opdeck._utils.patching import Feature
from opdeck.integrations.patches import PATCHES

peft = pytest.importorskip("peft")


def test_a_model_from_before_the_patches_and_a_moved_method():
    run_python("""
        import peft, pytest, torch, opdeck
        from peft.tuners.lora import Linear
        from peft.tuners.tuners_utils import BaseTunerLayer

        def adapted():
            config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
            return peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(64, 64)), config)

        stock = Linear.merge, torch.utils.swap_tensors
        floats, model, x = adapted(), adapted(), torch.randn(2, 64)
        assert (Linear.merge, torch.utils.swap_tensors) == stock

        del BaseTunerLayer.unmerge
        expected = opdeck.inject_model(model, quantize="int8")(x)
        with pytest.raises(RuntimeError, match="Merging an adapter.*BaseTunerLayer.unmerge"):
            model.merge_and_unload()
        floats.merge_and_unload()
        model.base_model.model[0].merge()  # this method was found
        assert (model(x) - expected).norm() < 0.03 * expected.norm()
    """)


@pytest.mark.parametrize(
    ("feature", "settings"),
    [
        (Feature.INITIALIZING_ADAPTERS, {"init_lora_weights": "pissa"}),
        (Feature.MODULES_TO_SAVE, {"modules_to_save": ["1"]}),
    ],
)
def test_an_adapter_that_needs_a_moved_target_is_refused(monkeypatch, feature, settings):
    def adapt(**more):
        model = inject_model(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8)), quantize="int8")
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], **more))

    moved = next(patch for patch in PATCHES if patch.feature == feature)
    adapt(**settings)
    monkeypatch.setitem(patching._failures, moved, "it has moved")
    with pytest.raises(patching.MovedTargetError, match=moved.target.partition(":")[2]):
        adapt(**settings)
    assert adapt()(torch.ones(64)).shape == (8,)
