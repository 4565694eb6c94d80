"""The tuner, on a clock that each configuration winds by its own cost."""

import json
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support import run_python
from torch.utils.flop_counter import FlopCounterMode

from opdeck._utils.torch_internals import fake_mode
from opdeck.cli import main
from opdeck.op_builder import KernelFallbackWarning, Target, Tuner, create_op_builder
from opdeck.op_builder.gpu.tuning import clock, records, trial
from opdeck.op_builder.gpu.tuning import tuner as tuner_module

CPU = torch.device("cpu")
GELU = create_op_builder("activation").kernel_operators["gelu"]


class Bench:
    """Its configurations are named for their cost, or their fault."""

    def __init__(self):
        self.now, self.ran, self.trials = 0.0, [], 0

    def clock(self, call):
        start = self.now
        call()
        return self.now - start

    def run(self, name, cost, x):
        self.ran.append(name)
        if isinstance(cost, Exception):
            raise cost
        y = torch.nn.functional.gelu(x)
        if callable(cost):
            return cost(y)
        self.now += cost
        return y

    def example(self, size, generator):
        self.trials += 1
        return (torch.randn(size, generator=generator),)

    def tuner(self, operator=GELU, **costs):
        functions = {name: partial(self.run, name, cost) for name, cost in costs.items()}
        return Tuner(operator, lambda size: functions, self.example)

    def choice(self, tuner=None, size=64, **costs):
        """Without a tuner, as in a new process."""
        function = (tuner or self.tuner(**costs)).choose(size, CPU)
        return function.args[0] if isinstance(function, partial) else "reference"


@pytest.fixture
def bench(monkeypatch, tmp_path):
    bench = Bench()
    monkeypatch.setenv("OPDECK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("OPDECK_TUNING", raising=False)
    monkeypatch.setattr(clock, "has_clock", lambda device: True)
    monkeypatch.setattr(clock, "DeviceClock", lambda device: bench.clock)
    return bench


def use_target(monkeypatch, **changes):
    target = replace(Target("plain", "cpu", ("plain", "reference")), **changes)
    monkeypatch.setattr(tuner_module, "target_for", lambda device_type: target)


def test_the_fastest_is_kept_for_the_process_and_for_the_next(bench):
    tuner = bench.tuner(a=3, b=1, c=2)
    assert bench.choice(tuner) == "b"
    bench.ran.clear()
    assert bench.choice(tuner) == bench.choice(a=1, b=3, c=2) == "b" and not bench.ran
    assert bench.choice(size=65, a=1, b=3, c=2) == "a"
    assert bench.choice(a=2, b=3, new=1) == "new"


def test_noise_does_not_unseat_the_default(bench):
    assert bench.choice(a=1.02, b=1) == "a"


def test_a_process_holds_to_its_choice_whatever_another_stores(bench, tmp_path):
    tuner = bench.tuner(a=2, b=1)
    assert bench.choice(tuner) == "b"
    next(tmp_path.rglob("*.json")).unlink()
    assert (bench.choice(a=1, b=2), bench.choice(tuner)) == ("a", "b")


@pytest.mark.parametrize(
    "fault",
    [
        lambda y: y * 1.001,
        lambda y: y.index_fill(0, torch.tensor(63), torch.nan),
        lambda y: y[None],
        lambda y: y.double(),
        RuntimeError("out of resource: shared memory"),
    ],
)
def test_a_faulty_configuration_cannot_win_even_as_the_default(bench, fault):
    assert bench.choice(faulty=fault, slow=9, right=5) == "right"
    assert bench.ran.count("faulty") == 1


def test_the_reference_runs_where_none_passes_and_the_next_process_tries_again(bench):
    with pytest.warns(KernelFallbackWarning, match="no configuration passed"):
        assert bench.choice(a=torch.neg, b=OSError("the disk is full")) == "reference"
    assert bench.choice(a=torch.neg, b=1) == "b"


def test_a_lack_of_memory_leaves_the_default_and_no_record(bench):
    tuner = bench.tuner(a=2, b=torch.OutOfMemoryError("no room"))
    with pytest.warns(KernelFallbackWarning, match="keeps its default.*no room"):
        assert bench.choice(tuner) == "a"
    assert (bench.choice(a=2, b=1), bench.choice(tuner)) == ("b", "a")


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: "",
        lambda record: "[1]",
        lambda record: json.dumps({**record, "seconds": {"a": "1", "b": 2}}),
        lambda record: json.dumps({**record, "seconds": {"a": float("nan"), "b": 2}}),
        lambda record: json.dumps({**record, "seconds": {"gone": 1}}),
        lambda record: json.dumps({**record, "set_aside": []}),
    ],
)
def test_a_damaged_record_is_measured_again(bench, tmp_path, damage):
    bench.choice(a=2, b=1)
    (path,) = tmp_path.rglob("*.json")
    path.write_text(damage(json.loads(path.read_text())))
    assert bench.choice(a=1, b=2) == "a" == records.read(path).chosen and bench.trials == 2


def test_a_cache_that_cannot_be_written_costs_a_trial_in_each_process(bench, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert (bench.choice(a=2, b=1), bench.choice(a=1, b=2)) == ("b", "a")


def test_an_outside_ops_record_lasts_as_long_as_its_kernel_and_device(shop, bench, monkeypatch):
    shop.write("plain_kernel.py", "def scale(x):\n    return x + x")
    operator = shop.builder().kernel_operators["scale"]

    def trials(**target):
        use_target(monkeypatch, **target)
        functions = {"sum": lambda x: x + x, "product": lambda x: 2 * x}
        Tuner(operator, lambda size: functions, bench.example).choose(8, CPU)
        return bench.trials

    assert (trials(), trials(), trials(fingerprint=lambda: "a newer driver")) == (1, 1, 2)
    shop.edit("plain_kernel.py", "x + x", "2 * x")
    assert trials() == 3
    monkeypatch.setattr(torch, "__version__", "9.0")
    assert trials() == 4


@pytest.mark.parametrize("when", ["captured", "compiled", "traced", "turned off"])
def test_nothing_is_timed_and_the_default_stays(bench, monkeypatch, when):
    tuner = bench.tuner(a=2, b=1)
    with monkeypatch.context() as patch, fake_mode() as fake:
        if when == "captured":
            use_target(patch, is_capturing=lambda: True)
        elif when == "compiled":
            patch.setattr(torch.compiler, "is_compiling", lambda: True)
        elif when == "turned off":
            patch.setenv("OPDECK_TUNING", "off")
        with fake if when == "traced" else torch.no_grad():
            assert bench.choice(tuner) == "a"
    assert bench.choice(tuner) == "a" and not bench.ran


def test_a_cpu_takes_the_default():
    bench = Bench()
    assert bench.choice(a=2, b=1) == "a" and not bench.ran


def test_deterministic_algorithms_take_the_default_whatever_was_measured(bench):
    tuner = bench.tuner(a=2, b=1)
    assert bench.choice(tuner) == "b"
    torch.use_deterministic_algorithms(True)
    try:
        assert bench.choice(tuner) == bench.choice(a=2, b=1) == bench.choice(tuner, 8) == "a"
    finally:
        torch.use_deterministic_algorithms(False)
    assert bench.choice(tuner) == "b" and bench.trials == 1


def test_ranks_take_the_choice_of_the_first_even_if_they_had_their_own(
    bench, monkeypatch, tmp_path
):
    def choice_on_another_host(tuner):
        monkeypatch.setenv("OPDECK_CACHE_DIR", str(tmp_path / str(id(tuner))))
        return bench.choice(tuner)

    first, early, late = bench.tuner(a=2, b=1), bench.tuner(a=1, b=2), bench.tuner(a=1, b=2)
    unable = bench.tuner(a=1, b=RuntimeError("out of resource"))
    assert choice_on_another_host(early) == "a"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert list(map(choice_on_another_host, (first, early, late))) == ["b"] * 3
        with pytest.warns(KernelFallbackWarning, match="other ranks' 'b'"):
            assert choice_on_another_host(unable) == "a"
    finally:
        dist.destroy_process_group()


def test_threads_share_one_trial(bench):
    tuner, together = bench.tuner(a=2, b=1), threading.Barrier(8)

    def choose(_):
        together.wait()
        return bench.choice(tuner)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(choose, range(8))) == {"b"} and bench.trials == 1


def test_a_configuration_may_call_another_tuned_op(bench):
    inner = bench.tuner(slow=5, quick=1)
    functions = {"own": partial(bench.run, "own", 3), "nested": lambda x: inner.choose(8, CPU)(x)}
    outer = Tuner(GELU, lambda size: functions, bench.example)
    assert outer.choose(64, CPU) is functions["nested"]


def test_the_caller_notices_nothing(bench):
    def with_a_product(y):
        return y @ torch.eye(len(y))

    state = torch.get_rng_state()
    with torch.autocast("cpu"), FlopCounterMode(display=False) as counter, torch.device("meta"):
        assert bench.choice(a=1, b=with_a_product) == "b"
    assert torch.equal(torch.get_rng_state(), state) and counter.get_total_flops() == 0


def test_each_configuration_writes_into_its_own_copy():
    operator = create_op_builder("quantizer").kernel_operators["fake_quantize_"]
    x = torch.randn(4, 32)
    functions = {"right": operator.reference, "idle": lambda *args: None}
    faults = trial.faults_of(operator, functions, (copy := x.clone(), None, 4, 32, True))
    assert list(faults) == ["idle"] and torch.equal(copy, x)


def test_trials_are_limited(bench, monkeypatch):
    monkeypatch.setattr(tuner_module, "_MOST_TRIALS", 2)
    tuner = bench.tuner(a=2, b=1)
    assert [bench.choice(tuner, size) for size in (1, 2, 3)] == ["b", "b", "a"]


def test_bad_settings_are_named(bench, monkeypatch):
    for costs in ({}, {"reference": 1}):
        with pytest.raises(ValueError, match="gelu needs configurations for 64"):
            bench.choice(**costs)
    monkeypatch.setenv("OPDECK_TUNING", "maybe")
    with pytest.raises(ValueError, match="OPDECK_TUNING='maybe' is not one of: on, off"):
        bench.choice(a=1, b=2)


def test_the_report_shows_what_was_chosen_and_tried(bench, capsys):
    bench.choice(a=2e-6, b=1e-6, c=torch.neg)
    assert main(["report"]) == 0
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "gelu 64 b a: 2.0 us; b: 1.0 us; c: it disagrees with the reference" in rows
    assert main(["report", "--json"]) == 0
    (record,) = json.loads(capsys.readouterr().out)["tuning"]
    assert (record["op"], record["chosen"]) == ("activation", "b")


def test_the_clock_leaves_out_the_time_that_the_host_takes(monkeypatch):
    """On a model of a queue: a fill takes the device 10 ms, and a call takes the host 65."""
    time = SimpleNamespace(host=0, device=0)

    def queue(work, delay=0):
        time.host += delay
        time.device = max(time.device, time.host) + work

    class Event:
        def __init__(self, enable_timing): ...

        def record(self):
            queue(0)
            self.at = time.device

        def query(self):
            return self.at <= time.host

        def synchronize(self):
            time.host = max(time.host, self.at)

        def elapsed_time(self, end):
            return end.at - self.at

    monkeypatch.setattr(torch.cpu, "Event", Event)
    device_clock = clock.DeviceClock(CPU)
    device_clock._filler = SimpleNamespace(zero_=partial(queue, 10))
    assert device_clock(partial(queue, 3, 65)) == 0.003


def test_a_trial_on_a_second_simulated_device_beside_a_side_stream(tmp_path):
    code = """
        import gc, torch, opdeck
        from opdeck.op_builder import Tuner, create_op_builder
        from opdeck.op_builder.gpu.tuning.records import records_of

        accelerator, builder = opdeck.get_accelerator(), create_op_builder("activation")
        tuner = Tuner(
            builder.kernel_operators["gelu"],
            lambda size: {"wrong": torch.relu, "right": torch.nn.functional.gelu},
            lambda size, generator: (torch.randn(size, generator=generator),),
        )
        gc.disable()  # a trial's memory must not wait for a collection
        with accelerator.stream(accelerator.Stream()):
            assert tuner.choose(8, torch.device("sim:1")) is torch.nn.functional.gelu
        assert accelerator.max_memory_allocated(1) > accelerator.max_memory_allocated(0) == 0
        assert accelerator.memory_allocated(1) == accelerator.current_device() == 0
        with accelerator.capture_to_graph(accelerator.create_graph()):
            assert tuner.choose(9, torch.device("sim:0")) is torch.relu
        (record,) = records_of(builder)
        assert list(record.seconds) == ["right"]

        query = torch.randn(1, 2, 5, 8, device="sim")
        with torch.profiler.profile() as profile:
            opdeck.ops.tiled_attention(query, query, query, causal=True)
        assert "aten::scaled_dot_product_attention" in {event.name for event in profile.events()}
    """
    run_python(code, DS_ACCELERATOR="sim", OPDECK_CACHE_DIR=tmp_path, OPDECK_TUNING=None)


def test_the_docstrings_example_runs_its_default_on_a_cpu():
    blocks = []

    def launch(block, x, y, alpha):
        blocks.append(block)
        return x + alpha * y

    names = {"launch": launch, "_operator": None}
    exec(textwrap.dedent(Tuner.__doc__.partition("::\n")[2]), names)
    x, y, alpha = names["example"](5, torch.Generator())
    assert torch.equal(names["scaled_add"](x, y, alpha), x + alpha * y) and blocks == [256]
