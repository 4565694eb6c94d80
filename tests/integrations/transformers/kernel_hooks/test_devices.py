"""A device that the `kernels` package has never heard of. It is registered for a whole process."""

from support import run_python

ON_AN_ADDED_DEVICE = """
import sys, torch, transformers, opdeck
from opdeck.backends.sim import SimAccelerator
from opdeck.integrations.transformers import KernelConfig, kernel_report
from opdeck.ops.norm import reference as norms
from opdeck.ops.rotary import reference as rotary

ran = set()

def kernel(function):
    return lambda *args: ran.add(function.__name__) or function(*args).contiguous()

class Vendor(SimAccelerator):
    name = "vendor"
    kernels = {"norm": {"norm": kernel(norms.norm)}, "rotary": {"rotate": kernel(rotary.rotate)}}

opdeck.set_accelerator(vendor := Vendor())
load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(12).view(2, 6)
stock = load(sys.argv[1], device_map="cpu")
expected = stock(ids, labels=ids)
expected.loss.backward()
ids = ids.to("sim")
for model in (
    opdeck.kernelize(load(sys.argv[1], device_map="cpu")).to("sim"),
    load(sys.argv[1], device_map="sim", use_kernels=True, kernel_config=KernelConfig()),
):
    loss = model.train()(ids, labels=ids).loss
    assert "its own code: opdeck has no kernel for it" in kernel_report(model)  # to train a norm
    assert "opdeck's rotate (vendor)" in kernel_report(model)
    ran.clear()
    loss.backward()
    assert ran == {"rotate"}, ran
    for ours, theirs in zip(model.parameters(), stock.parameters()):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(ids).logits.cpu(), expected.logits)
        assert ran == {"rotate", "norm"}, ran
        assert "opdeck's norm (vendor)" in kernel_report(model)
        with torch.autocast("sim", torch.bfloat16):
            model(ids)
            ran.clear()
            assert model(ids).logits.dtype is torch.bfloat16 and ran == {"rotate", "norm"}, ran

# A trial under autocast makes tensors on the device, which must be this rank's.
vendor.set_device(1)
model.to("sim:1")
vendor.reset_peak_memory_stats(0)
before = vendor.max_memory_allocated(0)
with torch.no_grad(), torch.autocast("sim", torch.float16):
    model(torch.ones(2, 6, dtype=torch.long, device="sim:1"))
assert "opdeck's rotate (vendor)" in kernel_report(model)
assert vendor.max_memory_allocated(0) == before
print("done")
"""


def test_a_vendors_kernels_run_and_the_modules_own_code_serves_the_rest(tiny, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    assert run_python(ON_AN_ADDED_DEVICE, tmp_path).stdout.endswith("done\n")
