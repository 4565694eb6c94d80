"""Run by test_sim.py with DS_ACCELERATOR=sim: the device cannot be taken out of a process again."""

import copy
import io
import pickle
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from decoding import GRAPH, IDS, assert_as_stock_loop, generate
from models import error
from torch.utils.checkpoint import checkpoint

import opdeck
from opdeck.accelerator import discovery
from opdeck.backends.sim import StreamRaceError
from opdeck.inject import attention

MiB = 2**20


@pytest.fixture(autouse=True)
def sim(accelerator):
    torch.manual_seed(0)
    accelerator.empty_cache()
    yield accelerator
    accelerator.set_memory_limit("8GiB")


def ones(*shape):
    return torch.ones(*shape, device="sim")


def test_tensors_are_plain_and_off_the_cpu():
    x = ones(2, 3)
    assert type(x) is torch.Tensor and x.device == torch.device("sim", 0)
    x.t()[0].mul_(5)
    assert (x % 3).tolist() == [[2, 1, 1], [2, 1, 1]]
    with pytest.raises(TypeError, match="sim"):
        x.numpy()
    with pytest.raises(RuntimeError, match="no sim:8"):
        x.to("sim:8")


@pytest.mark.parametrize(
    "fault",
    [
        lambda: ones(2) + torch.ones(2),
        lambda: torch.cat([torch.ones(2), ones(2)]),
        lambda: torch.zeros(()).add_(ones(())),
        lambda: torch.nn.Linear(2, 2)(ones(1, 2)),
        lambda: torch.nn.Embedding(2, 2).to("sim")(torch.tensor([1])),
        lambda: torch.ones(2)[ones(1).long()],
        lambda: opdeck.ops.layer_norm(ones(2, 2), torch.ones(2)),
    ],
)
def test_a_stray_cpu_tensor_is_caught(fault):
    with pytest.raises(RuntimeError, match="device"):
        fault()


@pytest.mark.parametrize(
    "fault",
    [
        lambda other: ones(2) + other,
        lambda other: torch.cat([other, ones(2)]),
        lambda other: opdeck.ops.layer_norm(ones(2, 2), other),
        lambda other: opdeck.nn.QuantizedLinear(2, 2, device="sim:0")(other),
    ],
)
def test_a_tensor_on_another_device_is_caught(fault):
    with pytest.raises(RuntimeError, match="device"):
        fault(torch.ones(2, device="sim:1"))


def test_each_device_has_its_own_memory_streams_and_random_numbers(sim):
    used, state = sim.memory_allocated(0), sim.get_rng_state(0)
    with sim.use_device(3):
        x = torch.rand(MiB, device="sim")
        assert x.device.index == 3 and sim.current_stream() != sim.current_stream(0)
    assert (sim.memory_allocated(0), sim.memory_allocated(3)) == (used, 4 * MiB)
    assert torch.equal(sim.get_rng_state(0), state) and ones(1).device.index == 0
    assert torch.equal(x.to("sim:0").cpu(), x.cpu())


def test_cpu_scalars_and_indices_are_allowed_as_on_a_gpu():
    x = ones(3) * torch.tensor(2.0)
    x[torch.tensor([0])] = 7
    assert x[torch.tensor([True, True, False])].tolist() == [7, 2]


@pytest.mark.parametrize(
    ("on_side", "on_main", "message"),
    [
        (torch.Tensor.neg_, torch.Tensor.sum, "reads memory that aten::neg_ .* writing"),
        (torch.Tensor.neg_, torch.Tensor.cpu, "reads memory"),
        (torch.Tensor.sum, torch.Tensor.zero_, "writes memory that .* reading"),
        (lambda x: x[:, :3].neg_(), lambda x: x[:, 2:].neg_(), "writes memory"),
    ],
)
def test_a_missing_wait_is_caught_and_a_wait_cures_it(sim, on_side, on_main, message):
    x, side = torch.ones(4, 4).to("sim"), sim.Stream()
    with sim.stream(side):
        on_side(x)
    with pytest.raises(StreamRaceError, match=message):
        on_main(x)
    sim.current_stream().wait_stream(side)
    on_main(x)


def test_an_event_covers_only_what_came_before_it(sim):
    early = ones(2)
    event = sim.current_stream().record_event()
    late = ones(2)
    with sim.Stream() as side:
        side.wait_event(event)
        assert early.sum().item() == 2
        with pytest.raises(StreamRaceError):
            late.sum()


def test_shared_reads_and_disjoint_writes_are_no_race(sim):
    x, y = torch.ones(4, 4).to("sim"), torch.ones(2).to("sim")
    with sim.Stream():
        x[:, :2] += y
    x[:, 2:] += y * 2
    sim.synchronize()
    assert x[0].tolist() == [2, 2, 3, 3]


@pytest.mark.parametrize("recorded", [False, True])
def test_freeing_a_tensor_that_another_stream_reads(sim, recorded):
    x, side = ones(999), sim.Stream()
    side.wait_stream(sim.current_stream())
    with sim.stream(side):
        total = x.sum()
    if recorded:
        x.record_stream(side)
    del x
    if recorded:
        ones(999)
    else:
        with pytest.raises(StreamRaceError, match="record_stream"):
            ones(999)
    side.synchronize()
    assert total.item() == 999


def test_backward_waits_for_the_forward_streams_by_itself(sim):
    weight = torch.ones(3).to("sim").requires_grad_()
    with sim.Stream():
        loss = weight.exp().sum()
    loss.backward()
    torch.testing.assert_close(weight.grad.cpu(), torch.ones(3).exp())


def test_work_is_pending_until_the_host_waits(sim):
    host = ones(2).to("cpu", non_blocking=True)
    start, end = sim.Event(enable_timing=True), sim.Event(enable_timing=True)
    start.record(), end.record()
    assert host.isnan().all() and not end.query()
    with pytest.raises(RuntimeError, match="synchronize"):
        start.elapsed_time(end)
    while not end.query():
        pass
    assert host.tolist() == [1, 1]
    there_and_back = (ones(2) * 3).to("cpu", non_blocking=True).to("sim", non_blocking=True)
    assert there_and_back.tolist() == [3, 3]


def test_running_out_of_memory(sim):
    before = sim.memory_allocated()
    sim.set_memory_limit(before + 5 * MiB)
    x = ones(MiB)
    for too_much in (lambda: x + 1, lambda: ones(2**40), lambda: x.resize_(2 * MiB)):
        with pytest.raises(torch.OutOfMemoryError, match="sim out of memory"):
            too_much()
    assert sim.memory_allocated() == before + 4 * MiB and x.numel() == MiB
    x = None
    assert ones(MiB).sum() == MiB
    with pytest.raises(ValueError, match="512MiB"):
        sim.set_memory_limit("lots")


def test_the_device_has_its_own_random_numbers():
    state = torch.get_rng_state()
    assert not torch.equal(torch.rand(4, device="sim"), torch.rand(4, device="sim"))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_host_cannot_wait_during_a_capture(sim):
    x = ones(2)
    with pytest.raises(RuntimeError, match="capture"), sim.capture_to_graph(sim.create_graph()):
        x.add_(1).cpu()
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("capturable", [False, True])
def test_a_captured_optimizer_step_is_right_or_refused(sim, capturable):
    def stepped(device, **options):
        parameter = torch.ones(3, device=device, requires_grad=True)
        parameter.grad = torch.ones(3, device=device)
        (optimizer := torch.optim.AdamW([parameter], lr=0.1, **options)).step()
        return parameter, optimizer

    (expected, eager), graph = stepped("cpu"), sim.create_graph()
    parameter, optimizer = stepped("sim", capturable=capturable)
    if not capturable:
        with pytest.raises(RuntimeError, match="capturable=True"), sim.capture_to_graph(graph):
            optimizer.step()
        optimizer.step()  # which is allowed again outside the capture
        return
    with sim.capture_to_graph(graph):
        optimizer.step()
    for _ in range(3):
        sim.replay_graph(graph)
        eager.step()
    torch.testing.assert_close(parameter.cpu(), expected)


def test_tensors_can_be_copied_saved_resized_and_conjugated():
    x, file = torch.arange(6.0, device="sim")[2:], io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    out = torch.add(x, 0, out=x.new_empty(0))
    for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x)), torch.load(file), out):
        assert twin.device == x.device and twin.add_(1).tolist() == [3, 4, 5, 6]
    assert (x * 1j).conj().clone().tolist() == [-2j, -3j, -4j, -5j]


@pytest.mark.parametrize(
    "layer", [torch.nn.LSTM(3, 3), torch.nn.GRU(3, 3), torch.nn.Conv1d(2, 2, 2)], ids=repr
)
def test_layers_match_the_cpu(layer):
    x, gradients = torch.randn(4, 2, 3), []
    for device in ("cpu", "sim"):
        moved = copy.deepcopy(layer).to(device)
        moved(x.to(device))[0].square().sum().backward()
        gradients.append([parameter.grad.cpu() for parameter in moved.parameters()])
    torch.testing.assert_close(*gradients)


def test_autocast_and_checkpointing():
    x = ones(64, 2).requires_grad_()
    with torch.autocast("sim", torch.bfloat16):
        assert ((x @ x.t()).dtype, (x @ x.t()).softmax(0).dtype) == (torch.bfloat16, torch.float32)
    y = checkpoint(lambda x: torch.nn.functional.dropout(x).square(), x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_the_step_that_overflows(sim, fused):
    model = torch.nn.Linear(1, 1, bias=False).to("sim")
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler, stepped = torch.amp.GradScaler(sim.device_type), []
    for _ in range(2):  # the first scale, 65536, is beyond float16
        before = model.weight.item()
        with torch.autocast(sim.device_type, torch.float16):
            loss = model(ones(1, 1)).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        stepped.append(model.weight.item() != before)
    assert stepped == [False, True] and scaler.get_scale() == 32768


def test_pinning_in_each_of_torchs_ways(sim):
    loader = torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=2, pin_memory=True)
    packed = sim.pin_memory(torch.nn.utils.rnn.pack_sequence([torch.ones(2)]))
    images = sim.pin_memory(torch.ones(1, 2, 3, 3).to(memory_format=torch.channels_last))
    pinned = [*loader, torch.zeros(2).pin_memory(), packed.data, images]
    assert [tensor.is_pinned() for tensor in pinned] == [True] * 5
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert not torch.zeros(2).is_pinned()


def test_the_host_allocates_without_python(sim):
    """torch allocates under its generator's lock, which others await while holding the GIL."""
    weights, calls = torch.ones(3, device="cpu"), []
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        torch.multinomial(weights, 4, replacement=True)
    finally:
        sys.setprofile(None)
    assert "call" not in calls


def test_torch_accelerator_sees_the_same_device(sim):
    generic, side, x = torch.accelerator, sim.Stream(), ones(MiB)
    with generic.device_index(2):
        assert sim.current_device() == generic.current_device_index() == 2
    assert generic.memory_stats() == sim.memory_stats()
    assert generic.get_memory_info() == sim.mem_get_info()
    assert generic.max_memory_reserved() == sim.max_memory_reserved() >= x.nbytes
    generic.empty_host_cache()
    generic.set_stream(side)
    try:
        assert generic.current_stream() is sim.current_stream() is side
        with pytest.raises(StreamRaceError):
            x.sum()
        side.wait_stream(torch.Stream())  # torch's own classes stand for the default stream
        assert x.sum().item() == MiB
    finally:
        generic.set_stream(sim.default_stream())


def test_a_transformers_model_trains_as_on_the_cpu():
    from transformers import GPT2Config, GPT2LMHeadModel

    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2, **no_dropout)
    start, tokens, losses = GPT2LMHeadModel(config), torch.randint(32, (4, 12)), {}
    for device in ("cpu", "sim"):
        model, batch = copy.deepcopy(start).to(device), tokens.to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        for _ in range(10):
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.setdefault(device, []).append(loss.item())
    assert model.lm_head.weight is model.transformer.wte.weight
    assert losses["sim"] == pytest.approx(losses["cpu"], rel=1e-3)
    assert losses["sim"][-1] < 0.8 * losses["sim"][0]
    assert model.generate(batch[:1, :4], max_new_tokens=3, pad_token_id=0).device.type == "sim"


def test_the_shared_implementation_serves_an_added_device_with_no_code():
    derived = discovery._backend_for_extension("sim")()
    assert derived.probe() == "8 devices" and derived.on_accelerator(derived.HalfTensor([1]))
    assert derived.supported_dtypes() == [torch.float32, torch.float16, torch.bfloat16]
    before, x = derived.memory_allocated(), ones(MiB)
    assert derived.memory_allocated() - before == x.nbytes
    with derived.stream(side := derived.Stream()):
        assert derived.current_stream() == side


@pytest.mark.ranks(2)
def test_data_parallel_training(device):
    for options in ({}, {"device_ids": [dist.get_rank()]}):
        layer = torch.nn.Linear(1, 1).to(device)
        model = torch.nn.parallel.DistributedDataParallel(layer, **options)
        x = torch.ones(1, 1, device="cpu" if options else device)  # with device_ids, DDP moves it
        model(x + dist.get_rank()).sum().backward()
        dist.barrier()
        assert layer.weight.grad.item() == 1.5


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_decoding_runs_on_the_devices_graphs(tiny, family, quantize):
    model = opdeck.inject_model(tiny(family, initializer_range=0.2).to("sim"), quantize=quantize)
    for ids in (IDS, IDS.flip(0)):
        actual, expected = generate(model, ids), generate(model, ids, stock_loop=True)
        assert opdeck.inject.execution_path(model) == GRAPH
        assert torch.equal(actual.sequences, expected.sequences)
        ours, theirs = (torch.stack(output.logits) for output in (actual, expected))
        # torch's attention differs in a last bit, which can move an activation by 1/127.
        assert (ours - theirs).norm() <= (1 / 127 if quantize else 1e-5) * theirs.norm()


def test_a_graph_is_held_to_the_same_step_run_eagerly(tiny, sim, monkeypatch):
    model = opdeck.inject_model(tiny("llama").to("sim"))
    weight, replay = model.model.norm.weight.detach(), type(sim).replay_graph

    def slightly_off(accelerator, graph):
        before = weight.clone()
        weight.mul_(1.001)
        replay(accelerator, graph)
        weight.copy_(before)

    monkeypatch.setattr(type(sim), "replay_graph", slightly_off)
    assert_as_stock_loop(model, path="differ from the same step's, run eagerly")


def test_transformers_own_experts_run(tiny):
    model = tiny("mixtral")
    assert error(copy.deepcopy(model).to("sim")(IDS.to("sim"))[0].cpu(), model(IDS)[0]) < 1e-5


@pytest.mark.parametrize(("family", "quantize"), [("llama", None), ("mixtral", "int4")])
def test_masked_decoding_of_shared_heads_does_not_repeat_the_cache(tiny, family, quantize):
    model = opdeck.inject_model(tiny(family).to("sim"), quantize=quantize)
    generate(model)
    with mock.patch.object(attention, "F", wraps=attention.F) as functions:
        generate(model, tokens=2, stock_loop=True)
    query, key, _, mask = functions.scaled_dot_product_attention.call_args.args
    assert (query.shape, key.shape[1], mask.dtype) == ((2, 2, 2, 16), 2, torch.bool)
    assert opdeck.inject.execution_path(model) == GRAPH


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("last", ["sim:0", "sim:1"])
def test_from_pretrained_follows_a_device_map(tiny, tmp_path, quantize, last):
    from transformers import AutoModelForCausalLM

    model = tiny("qwen2")
    (opdeck.inject_model(model, quantize=quantize) if quantize else model).save_pretrained(tmp_path)
    places = {"model": "sim:0", "lm_head": last} if last != "sim:0" else last
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=places)
    assert [str(p.device) for p in loaded.parameters()][-2:] == ["sim:0", last]
    floats = opdeck.dequantize_model(model) if quantize else model  # sim rounds no input
    assert error(loaded(IDS.to("sim:0")).logits.cpu(), floats(IDS).logits) < 1e-5


def test_trainer_follows_the_chosen_accelerator(tiny, tmp_path, sim, monkeypatch):
    from transformers import Trainer, TrainingArguments

    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", sim.current_device_name())
    tiny("llama").save_pretrained(tmp_path)
    model, batches = opdeck.load_model(tmp_path), [{"input_ids": IDS[1], "labels": IDS[1]}] * 4
    options = {"max_steps": 6, "logging_steps": 1}
    optimizer = (opdeck.optim.FusedAdamW, {"lr": 1e-2})
    arguments = TrainingArguments(tmp_path / "run", **options)
    trainer = Trainer(model, arguments, train_dataset=batches, optimizer_cls_and_kwargs=optimizer)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert model.device == torch.device("sim:0") and losses[-1] < losses[0] / 2
