"""What autocast does to a norm is found by trying torch's own, so it holds on any device."""

import torch
from support import run_python

from opdeck import ops
from opdeck._utils.torch_internals import fake_mode


def test_a_norm_has_the_dtype_of_torchs_on_a_device_that_widens_only_one():
    code = """
        import torch
        import opdeck
        from opdeck import ops

        x = torch.randn(2, 8).to(opdeck.get_accelerator().device(), torch.bfloat16)
        with torch.autocast("sim"):
            torch.set_autocast_dtype("sim", torch.float32)  # CUDA's autocast takes this too
            assert ops.rms_norm(x).dtype == torch.bfloat16
        with torch.autocast("sim", torch.bfloat16):
            compiled = torch.compile(ops.add_layer_norm, backend="eager", fullgraph=True)
            assert compiled(x, x)[0].dtype == torch.float32  # it is the first to ask
            for name, dtype in (("layer_norm", torch.float32), ("rms_norm", torch.bfloat16)):
                assert getattr(torch.nn.functional, name)(x, (8,)).dtype == dtype
                assert getattr(ops, name)(x).dtype == dtype
                assert getattr(ops, f"add_{name}")(x, x)[0].dtype == dtype
    """
    run_python(code, DS_ACCELERATOR="sim")


def test_a_fake_tensors_device_need_not_be_on_this_machine():
    with fake_mode() as mode, mode, torch.autocast("xpu", torch.float16):
        x = torch.empty(2, 8, device="xpu", dtype=torch.float16)
        assert ops.layer_norm(x).dtype == ops.add_layer_norm(x, x)[0].dtype == torch.float32
