"""Run by `make test-xla` on the real torch_xla, whose runtime is the CPU unless a TPU is there."""

import copy
import io
import json
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch_xla
from backends import empty_places
from backends.moved_layers import assert_as_its_float_twin, assert_as_on_the_cpu
from compact_weights import compact_layer
from decoding import GRAPH, IDS, generate
from models import error
from support import ROOT, run_python
from torch_xla.debug import metrics

import opdeck
from opdeck.nn import QuantizedLinear, TableBatchedEmbedding
from opdeck.optim import FusedAdamW

XLA = "xla:0"


@pytest.fixture(autouse=True)
def xla(accelerator):
    assert accelerator.name == "xla"
    torch.manual_seed(0)
    return accelerator


@contextmanager
def counted():
    """XLA's own counts: compilations, ops sent back to the host, and values read there."""
    counts = {}
    opdeck.get_accelerator().synchronize()
    metrics.clear_all()
    yield counts
    opdeck.get_accelerator().synchronize()
    counts["on the host"] = [name for name in metrics.counter_names() if name.startswith("aten::")]
    for name, metric in {"compiled": "CompileTime", "read": "TransferFromDeviceTime"}.items():
        counts[name] = (metrics.metric_data(metric) or [0])[0]


def test_the_counters_can_tell():
    with counted() as counts:
        torch.rand(7, 11, device=XLA).exp2().sum().item()
    assert counts["compiled"] and counts["read"] and "aten::exp2" in counts["on the host"]


@pytest.mark.parametrize(("bits", "group_size"), [(8, None), (8, 32), (4, None), (4, 48)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_quantized_layer_gives_the_cpus_values(bits, group_size, dtype):
    floats = torch.nn.Linear(96, 40, dtype=dtype)
    layer = QuantizedLinear.from_float(floats, bits=bits, group_size=group_size)
    assert_as_on_the_cpu(layer, torch.randn(3, 96, dtype=dtype), XLA)


@pytest.mark.parametrize("kind", ["IQ4_XS", "Q4_K", "Q6_K", "8-bit zero points"])
def test_a_compact_layer_acts_as_its_float_twin_with_no_op_on_the_host(kind):
    layer, x = compact_layer(kind), torch.randn(3, 320)
    assert_as_its_float_twin(layer, x, XLA)
    layer, x, indices = layer.to(XLA), x.to(XLA), torch.tensor([3, 36]).to(XLA)
    with counted() as counts:
        results = layer(x), torch.nn.functional.embedding(indices, layer.weight)
    assert results and not counts["on the host"]


@pytest.mark.parametrize("bits", [8, 4])
def test_a_layer_is_quantized_there_and_saved_from_there(bits):
    floats, file = torch.nn.Linear(96, 40), io.BytesIO()
    here = QuantizedLinear.from_float(floats, bits=bits)
    there = QuantizedLinear.from_float(copy.deepcopy(floats).to(XLA), bits=bits)
    torch.save({name: value.cpu() for name, value in there.state_dict().items()}, file)
    file.seek(0)
    loaded = QuantizedLinear(96, 40, bits=bits)
    loaded.load_state_dict(torch.load(file))
    assert torch.equal(loaded.weight.dequantize(), there.weight.dequantize().cpu())
    # The search for int4's scales sums in another order, so it may choose others as good.
    ours, cpus = (error(layer.weight.dequantize(), floats.weight) for layer in (loaded, here))
    assert ours == pytest.approx(cpus, rel=0.01)
    there.load_state_dict(here.state_dict())
    assert torch.equal(there.weight.dequantize().cpu(), here.weight.dequantize())


def test_a_false_claim_to_be_eager_gives_other_values(xla, monkeypatch):
    """XLA then fuses the product and the sum that the CPU rounds in turn."""
    x, scheme = torch.randn(4, 256), {"bits": 4, "group_size": 16, "symmetric": False}
    expected = opdeck.ops.fake_quantize(x, **scheme)
    assert torch.equal(opdeck.ops.fake_quantize(x.to(XLA), **scheme).cpu(), expected)
    monkeypatch.setattr(xla, "traits", replace(xla.traits, eager=True))
    assert not torch.equal(opdeck.ops.fake_quantize(x.to(XLA), **scheme).cpu(), expected)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_norm_under_autocast_has_the_dtype_of_torchs(name):
    x = torch.randn(2, 8).to(XLA, torch.bfloat16)
    with torch.autocast("xla", torch.bfloat16):
        ours, theirs = getattr(opdeck.ops, name)(x), getattr(torch.nn.functional, name)(x, (8,))
    assert ours.dtype == theirs.dtype


def test_fake_quantize_writes_in_place_and_through_a_view():
    x = torch.randn(4, 64)
    moved = x.to(XLA)
    for each in (x, moved):
        opdeck.ops.fake_quantize_(each[1:3], bits=4, group_size=16, symmetric=False)
    assert torch.equal(moved.cpu(), x)


@pytest.mark.parametrize("bits", [2, 4, 8, 16, 32])
def test_a_lookup_gives_the_cpus_values_with_no_new_program(bits):
    floats = [torch.randn(9, 20), torch.randn(30, 8)]
    tables = TableBatchedEmbedding.from_float(floats, bits=bits, on_bad_index="skip")
    moved = copy.deepcopy(tables).to(XLA)
    for turn, ends in enumerate(([0, 2, 3, 3, 6], [0, 0, 4, 5, 6])):
        request = torch.randint(9, (6,)), torch.tensor(ends)
        there = [tensor.to(XLA) for tensor in request]
        with counted() as counts:
            pooled = moved(*there)
        torch.testing.assert_close(pooled.cpu(), tables(*request))
        assert not counts["on the host"] and not (turn and counts["compiled"])


def test_tables_are_made_loaded_and_saved_there(tmp_path):
    floats = [torch.randn(9, 20), torch.randn(30, 8)]
    here = TableBatchedEmbedding.from_float(floats, bits=4)
    made = TableBatchedEmbedding.from_float([table.to(XLA) for table in floats], bits=4)
    filled = TableBatchedEmbedding(here.tables, device=XLA)
    filled.load_state_dict(here.state_dict())
    filled.save(tmp_path / "tables")
    for there in (made, filled, TableBatchedEmbedding.load(tmp_path / "tables").to(XLA)):
        assert there.weights.device.type == "xla"
        assert torch.equal(there.weights.cpu(), here.weights)
        torch.testing.assert_close(there.dequantize(1).cpu(), here.dequantize(1))


def test_a_bad_index_is_named_though_xla_would_clamp_it():
    tables = TableBatchedEmbedding.from_float([torch.randn(9, 20)]).to(XLA)
    with pytest.raises(IndexError, match="index 9 at position 1"):
        tables(torch.tensor([1, 9]).to(XLA), torch.tensor([0, 2]).to(XLA))


@pytest.mark.parametrize(
    ("family", "quantize"), [("llama", "int8"), ("llama", "int4"), ("mixtral", "int8")]
)
def test_a_quantized_model_generates_as_on_the_cpu(tiny, family, quantize):
    model = opdeck.inject_model(tiny(family, initializer_range=0.2), quantize=quantize)
    expected = generate(opdeck.dequantize_model(copy.deepcopy(model)), tokens=10)
    actual = generate(model.to(XLA), tokens=10)
    assert opdeck.inject.execution_path(model) == GRAPH
    assert torch.equal(actual.sequences.cpu(), expected.sequences)
    assert error(torch.stack(actual.logits).cpu(), torch.stack(expected.logits)) < 1e-5
    (decoder,) = model.generate.graphs._cache._idle
    decoder.step(1), decoder.step(1)
    with counted() as counts:  # at a length that it has not met
        decoder.step(1)
    assert counts == {"on the host": [], "compiled": 0, "read": 0}


@pytest.mark.parametrize("name", empty_places.FACTORS)
def test_a_model_never_sees_its_caches_empty_places(tiny, name):
    empty_places.assert_unseen(tiny, XLA, name)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_pretrained_model_writes_text(quantize, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, text = "distilbert/distilgpt2", "The President of the United"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name)
    opdeck.inject_model(model, quantize=quantize).save_pretrained(tmp_path)
    loaded, texts = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=XLA), []
    for each in (model, loaded):
        prompt = tokenizer(text, return_tensors="pt").to(each.device)
        texts.append(tokenizer.decode(each.generate(**prompt, max_new_tokens=3)[0]))
    assert loaded.device.type == "xla" and texts[0] == texts[1]
    assert texts[1].startswith(f"{text} States")


@pytest.mark.parametrize("name", ["gptq-4-act-order", "awq", "w8a8"])
def test_another_projects_checkpoint_loads_there(name):
    here, there = (
        opdeck.load_model(ROOT / "tests/quantization/formats/foreign" / name) for _ in range(2)
    )
    x, theirs = torch.randn(3, here.config.hidden_size), there.to(XLA).state_dict()
    for name, value in here.state_dict().items():
        assert torch.equal(theirs[name].cpu(), value)
    ours, cpus = (model.model.layers[0].mlp.up_proj for model in (there, here))
    torch.testing.assert_close(ours(x.to(XLA)).cpu(), x @ cpus.dequantize().T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_follows_the_cpu_with_no_new_program_and_no_op_on_the_host(xla, dtype):
    start = torch.nn.Sequential(
        torch.nn.Embedding(32, 48),
        opdeck.nn.RMSNorm(48),
        torch.nn.Linear(48, 48),
        opdeck.nn.LayerNorm(48),
        torch.nn.Linear(48, 32),
    ).to(dtype)
    tokens, losses = torch.randint(32, (64,)), {}
    for device in ("cpu", XLA):
        model, batch = copy.deepcopy(start).to(device), tokens.to(device)
        optimizer = FusedAdamW(model.parameters(), lr=1e-2, compensated=True)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step in range(8):
            with counted() as counts:
                loss = torch.nn.functional.cross_entropy(model(batch).float(), batch)
                loss.backward()
                optimizer.step(), schedule.step(), optimizer.zero_grad()
                xla.mark_step()
            losses.setdefault(device, []).append(loss.item())
            assert step < 3 or counts == {"on the host": [], "compiled": 0, "read": 0}
    assert losses[XLA] == pytest.approx(losses["cpu"], rel=1e-4 if dtype is torch.float32 else 0.02)
    assert losses[XLA][-1] < losses[XLA][0] / 2


def test_an_injected_model_trains_with_no_new_program(xla, tiny):
    model = opdeck.inject_model(tiny("gpt2").to(XLA)).train()
    optimizer, batch, losses = FusedAdamW(model.parameters(), lr=1e-2), IDS.to(XLA), []
    for step in range(6):
        with counted() as counts:
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step(), optimizer.zero_grad()
            xla.mark_step()
        losses.append(loss.item())
        assert step < 3 or not (counts["compiled"] or counts["on the host"]), counts
    assert losses[-1] < 0.8 * losses[0]


def test_the_optimizers_state_moves_to_the_cpu_and_back():
    def stepped(device, state=None):
        param = torch.nn.Parameter(torch.ones(5, device=device))
        optimizer = FusedAdamW([param], amsgrad=True)
        if state:
            optimizer.load_state_dict(copy.deepcopy(state))
        param.grad = torch.arange(5.0, device=device) + bool(state)
        optimizer.step()
        return param.detach().cpu(), optimizer.state_dict()

    expected = stepped("cpu", stepped("cpu")[1])[0]
    for first, second in ((XLA, "cpu"), ("cpu", XLA)):
        torch.testing.assert_close(stepped(second, stepped(first)[1])[0], expected)


def test_its_compile_backend_takes_our_ops(xla):
    layer, x = QuantizedLinear.from_float(torch.nn.Linear(64, 32)), torch.randn(4, 64)

    def block(x):
        return layer(opdeck.ops.rms_norm(x))

    with torch.no_grad():
        expected = opdeck.ops.rms_norm(x) @ layer.dequantize().T + layer.bias
        layer.to(XLA)
        compiled = torch.compile(block, backend=xla.get_compile_backend(), fullgraph=True)
        for _ in range(2):
            torch.testing.assert_close(compiled(x.to(XLA)).cpu(), expected)


def sum_over_ranks(index):
    from torch.testing._internal.distributed import multi_threaded_pg

    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    multi_threaded_pg._install_threaded_pg()  # these ranks are threads, as on a TPU v3
    opdeck.init_distributed()
    mine = torch.ones(2, device=opdeck.get_accelerator().current_device_name())
    dist.all_reduce(mine)
    is_lowered = "all-reduce" in torch_xla._XLAC._get_xla_tensors_hlo([mine])
    print(json.dumps([dist.get_rank(), dist.get_world_size(), is_lowered]) + "\n", end="")


def test_the_ranks_of_torch_xlas_launch_form_a_group():
    """The sum is not run: XLA's CPU runtime cannot bring two devices' programs together."""
    code = """
        import torch_xla
        from backends.xla_checks import sum_over_ranks
        torch_xla.launch(sum_over_ranks)
    """
    lines = run_python(code, CPU_NUM_DEVICES=2).stdout.splitlines()
    assert sorted(map(json.loads, lines)) == [[0, 2, True], [1, 2, True]]


@pytest.mark.parametrize(("runtime", "chosen"), [(None, "cpu"), ("CPU", "cpu"), ("TPU", "xla")])
def test_detection_does_not_even_import_it(runtime, chosen):
    """So it cannot reach the network, as an import on a TPU's host does."""
    code = f"""
        import sys
        from opdeck.backends.xla import hardware
        hardware.has_tpu = lambda: {runtime == "TPU"}
        import opdeck
        print(opdeck.get_accelerator().name, "torch_xla" in sys.modules)
    """
    done = run_python(code, DS_ACCELERATOR=None, PJRT_DEVICE=runtime)
    assert done.stdout.split() == [chosen, "False"]
