"""Run by test_install.py, with "before" or "after": when `install()` comes against the import."""

import copy
import inspect
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import opdeck
from opdeck._utils.patching import Need, installed_patches
from opdeck.integrations.patches import PATCHES

if sys.argv[-1] == "after":
    import deepspeed

    assert not deepspeed.ops.__compatible_ops__.get("quantizer")
for _ in range(2):
    opdeck.integrations.deepspeed.install()

import deepspeed  # noqa: E402
from deepspeed.accelerator import DeepSpeedAccelerator  # noqa: E402
from deepspeed.ops import op_builder  # noqa: E402

ours, theirs = opdeck.get_accelerator(), deepspeed.get_accelerator()
device = theirs.current_device_name()


def check_members():
    assert isinstance(theirs, DeepSpeedAccelerator)
    assert (theirs._name, device) == (ours.name, ours.current_device_name())
    assert (theirs.Stream, theirs.Event) == (ours.Stream, ours.Event)
    for name in DeepSpeedAccelerator.__abstractmethods__:
        member = getattr(DeepSpeedAccelerator, name)
        if name.startswith("is_") and len(inspect.signature(member).parameters) == 1:
            assert getattr(theirs, name)() == getattr(ours, name)(), name
    assert deepspeed.runtime.utils.torch_memory_reserved.__self__ is theirs
    rows = {patch for patch in PATCHES if Need.DEEPSPEED_BRIDGE in patch.needs}
    assert rows and rows <= set(installed_patches())
    assert not hasattr(theirs, "no_such_member")
    pinned = theirs.pin_memory(torch.arange(6.0))
    assert pinned.tolist() == [0, 1, 2, 3, 4, 5]
    assert theirs.is_pinned(pinned) == ours.supports("pinned_memory")
    if hasattr(DeepSpeedAccelerator, "pin_empty"):
        assert theirs.pin_empty(2, 0, 3, dtype=torch.half).shape == (2, 0, 3)


def check_builders():
    for name in ("FusedAdamBuilder", "CPUAdamBuilder", "QuantizerBuilder", "InferenceBuilder"):
        builder = getattr(op_builder, name)
        assert builder is theirs.get_op_builder(name) is type(theirs.create_op_builder(name))
        assert builder.__module__.startswith("opdeck.")
        assert deepspeed.ops.__compatible_ops__[builder.NAME] is True
    assert op_builder.CPUAdamBuilder().load().kernel.name == "cpp"
    assert op_builder.AsyncIOBuilder.__module__.startswith("opdeck.")
    assert op_builder.FusedLambBuilder().is_compatible()
    assert deepspeed.ops.__compatible_ops__["evoformer_attn"] is False
    with pytest.raises(ValueError, match=f"does not run on {ours.name}: .*CUTLASS"):
        op_builder.EvoformerAttnBuilder().load()


def check_optimizers():
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam

    for where, make, plain in (
        (device, lambda p, **o: FusedAdam(p, adam_w_mode=False, **o), torch.optim.Adam),
        ("cpu", DeepSpeedCPUAdam, torch.optim.AdamW),
    ):
        expected = [torch.randn(37, requires_grad=True)]
        actual = [copy.deepcopy(expected[0]).detach().to(where).requires_grad_()]
        options = {"lr": 0.1, "weight_decay": 0.3}
        optimizers = make(actual, **options), plain(expected, **options)
        for _ in range(3):
            expected[0].grad = torch.randn(37)
            actual[0].grad = expected[0].grad.to(where)
            for optimizer in optimizers:
                optimizer.step()
        assert_close(actual[0].cpu(), expected[0])


def check_norms():
    from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig
    from deepspeed.ops.transformer.inference.op_binding import layer_norm, pre_rms_norm, rms_norm

    x, residual, gamma, beta = torch.randn(2, 3, 40), torch.randn(2, 3, 40), *torch.randn(2, 40)
    for op, args, expected in (
        (layer_norm.LayerNormOp, (x, gamma, beta), F.layer_norm(x, [40], gamma, beta)),
        (rms_norm.RMSNormOp, (x, gamma), F.rms_norm(x, [40], gamma, 1e-5)),
        (
            pre_rms_norm.PreRMSNormOp,
            (x, residual, gamma),
            pre_rms_norm.PreRMSNormOp.pre_rms_norm_fallback(x, residual, gamma, 1e-5),
        ),
    ):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            actual = op(DeepSpeedInferenceConfig())(*(arg.to(device) for arg in args), 1e-5)
        assert_close(actual, expected, check_device=False)
        ran = {event.name for event in profile.events()}
        if actual[0].is_cpu:
            assert any(name.startswith("opdeck::") for name in ran)
        else:  # a device without our kernel keeps torch's fused norm
            assert ran & {"aten::layer_norm", "aten::rms_norm"}, ran


def check_dequantizer():
    """DeepSpeed's own torch code writes these codes, and reads them when asked for fp32."""
    from deepspeed.inference.quantization.utils import DeQuantizer, Quantizer

    for bits in (4, 8):
        config = {"num_bits": bits, "symmetric": False, "group_size": 16, "group_dim": 1}
        parts = Quantizer(config).quantize(torch.randn(5, 48).half())
        actual = DeQuantizer(config, torch.half).dequantize(*(part.to(device) for part in parts))
        expected = DeQuantizer(config, torch.float).dequantize(*parts)
        assert_close(actual.cpu(), expected.half())


for check in (check_members, check_builders, check_optimizers, check_norms, check_dequantizer):
    check()
print("checked", theirs._name)
if sys.argv[-1] == "after":
    opdeck.set_accelerator("sim")
    assert theirs.device_name() == "sim"
    opdeck.integrations.deepspeed.install()
    assert "does not run on sim" in op_builder.all_ops.ALL_OPS["evoformer_attn"].error_log
