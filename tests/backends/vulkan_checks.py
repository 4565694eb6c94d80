"""Run by `make test-vulkan` on torchvulkan, a real device for which opdeck has no backend.

What is known of torchvulkan 0.2.1 on Mesa's lavapipe, a Vulkan driver for the CPU:

- Operators that it lacks go through the host, with a warning. On lavapipe so does all of bf16.
- Its allocator keeps one spare block of up to 256 MiB, which `empty_cache()` does not release.
- Its reserved memory is the driver's figure, and lavapipe's is what the whole machine uses.
- Its fused Adam step, which `FusedAdamW` uses, is a chain of 13 operators for each tensor, and
  reads the step counts on the host. torch's default `AdamW` takes 8.
- Counting its devices starts the driver, so detection does too.
"""

import copy
import json
import sys

import pytest
import torch
import torch.nn.functional as F
from backends.moved_layers import assert_as_its_float_twin, assert_as_on_the_cpu
from compact_weights import compact_layer
from decoding import IDS, generate
from models import error
from support import run, run_python

import opdeck
from opdeck.accelerator import CAPABILITIES
from opdeck.nn import QuantizedLinear, QuantizedWeight
from opdeck.optim import FusedAdamW

VULKAN = "vulkan:0"


@pytest.fixture(autouse=True)
def vulkan(accelerator):
    assert accelerator.name == "vulkan"
    return accelerator


def test_it_claims_what_it_has(vulkan):
    """So the conformance suite skips only bf16, graphs and collectives."""
    claimed = set(filter(vulkan.supports, CAPABILITIES))
    assert claimed == {"fp16", "fp64", "memory_stats", "peak_memory", "empty_cache"}


def test_emptying_the_cache_gives_back_all_but_one_block(vulkan):
    """The conformance suite asks for that block too, and torchvulkan's allocator keeps it."""
    size, block = 128 << 20, 256 << 20
    tensors = [torch.empty(size, dtype=torch.uint8, device=VULKAN) for _ in range(6)]
    del tensors
    vulkan.synchronize()
    cached = vulkan.memory_reserved()
    vulkan.empty_cache()
    assert cached - vulkan.memory_reserved() > 5.5 * size - block


@pytest.mark.parametrize("has_driver", [True, False])
def test_it_is_detected_once_it_is_imported(has_driver, tmp_path):
    code = "import torchvulkan, opdeck; print(opdeck.get_accelerator().name)"
    driver = {} if has_driver else {"VK_DRIVER_FILES": tmp_path / "missing.json"}
    done = run_python(code, DS_ACCELERATOR=None, **driver)
    assert done.stdout.split() == ["vulkan" if has_driver else "cpu"]


def test_the_report_finds_it_by_its_name_alone():
    report = json.loads(run(sys.executable, "-m", "opdeck", "report", "--json").stdout)
    assert report["accelerator"] == "vulkan" and report["ops"]["linear"]["kernel"] == "reference"


@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (8, 32), (4, None), (4, 48)])
def test_a_quantized_layer_gives_the_cpus_values(bits, group_size):
    layer = QuantizedLinear.from_float(torch.nn.Linear(96, 40), bits=bits, group_size=group_size)
    assert_as_on_the_cpu(layer, torch.randn(3, 96), VULKAN)


@pytest.mark.parametrize("kind", ["IQ4_XS", "Q4_K", "Q6_K", "8-bit zero points"])
def test_a_compact_layer_acts_as_its_float_twin(kind):
    assert_as_its_float_twin(compact_layer(kind), torch.randn(3, 320), VULKAN)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_a_model_that_is_injected_there_generates_as_on_the_cpu(tiny, quantize):
    """The stock model gets the same weights as floats, since the CPU's kernels round inputs."""
    stock = tiny("llama", initializer_range=0.2)
    model = opdeck.inject_model(copy.deepcopy(stock).to(VULKAN), quantize=quantize)
    weights = {name: model.get_parameter(name).cpu() for name, _ in stock.named_parameters()}
    assert any(isinstance(weight, QuantizedWeight) for weight in weights.values()) == bool(quantize)
    for name, weight in weights.items():
        is_quantized = isinstance(weight, QuantizedWeight)
        stock.get_parameter(name).data = weight.dequantize() if is_quantized else weight.data
    actual, expected = generate(model, tokens=5), generate(stock, tokens=5)
    assert torch.equal(actual.sequences.cpu(), expected.sequences)
    assert error(torch.stack(actual.logits).cpu(), torch.stack(expected.logits)) < 1e-4


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_pretrained_model_writes_the_cpus_text(quantize):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, text = "distilbert/distilgpt2", "The President of the United"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = opdeck.inject_model(AutoModelForCausalLM.from_pretrained(name), quantize=quantize)
    ids = tokenizer(text, return_tensors="pt").input_ids
    expected = generate(model, ids, tokens=3)
    actual = generate(model.to(VULKAN), ids, tokens=3)
    assert isinstance(model.lm_head.weight, QuantizedWeight) and actual.logits[0].is_vulkan
    assert torch.equal(actual.sequences.cpu(), expected.sequences)
    assert tokenizer.decode(actual.sequences[0].cpu()).startswith(f"{text} States")
    ours, cpus = (torch.cat(each.logits).cpu().log_softmax(-1) for each in (actual, expected))
    # The CPU rounds each product's input to 8 bits, and the device does not.
    assert F.kl_div(ours, cpus, log_target=True, reduction="batchmean") < 0.01


def test_fused_adamw_trains_as_torchs_does_on_the_cpu(tiny):
    stock = tiny("llama").train()
    injected = opdeck.inject_model(copy.deepcopy(stock).to(VULKAN)).train()
    losses = []
    for model, kind in ((injected, FusedAdamW), (stock, torch.optim.AdamW)):
        optimizer, batch = kind(model.parameters(), lr=1e-2, eps=1e-5), IDS.to(model.device)
        losses.append([])
        for _ in range(8):
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step(), optimizer.zero_grad()
            losses[-1].append(loss.item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and losses[0][-1] < losses[0][0] / 2
    for ours, theirs in zip(injected.parameters(), stock.parameters(), strict=True):
        assert ours.is_vulkan and error(ours.detach().cpu(), theirs.detach()) < 1e-4


def test_its_compile_backend_takes_our_ops(vulkan):
    x = torch.randn(4, 64)
    backend = vulkan.get_compile_backend()
    compiled = torch.compile(lambda x: opdeck.ops.rms_norm(x) * 2, backend=backend, fullgraph=True)
    torch.testing.assert_close(compiled(x.to(VULKAN)).cpu(), opdeck.ops.rms_norm(x) * 2)
