"""Subclasses, patches and remote code get graphs, if they do nothing but compute."""

import dataclasses
import functools
import inspect
import itertools
import logging
import math
import os
import random
import re
import time
from collections import Counter
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from decoding import (
    CACHE,
    GRAPH,
    assert_as_stock_loop,
    assert_identical,
    counting_captures,
    generate,
)
from torch import nn
from transformers import AutoModelForCausalLM, LlamaForCausalLM, dynamic_module_utils
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.llama import modeling_llama

from opdeck import inject_model
from opdeck.graphs.replay.program import Program
from opdeck.inject import execution_path

SCALE, CALLS = 2.0, 0
SETTINGS = {"scales": [2.0]}
OPTIONS = ModuleType("options")
OPTIONS.strength = 2.0
logger = logging.getLogger(__name__)


@pytest.fixture
def model(tiny):
    return inject_model(tiny("llama", num_hidden_layers=1, initializer_range=0.2), quantize="int8")


def with_activation(model, function, **attributes):
    """Its activation becomes a module of a new class, whose `forward` is that function."""
    module = type("Outside", (nn.Module,), {"forward": function, "__module__": __name__})().eval()
    for name, value in attributes.items():
        setattr(module, name, value)
    model.model.layers[0].mlp.act_fn = module
    return module


@dataclasses.dataclass
class CappedOutput(CausalLMOutputWithPast):
    cap: float | None = None


class Capped(LlamaForCausalLM):
    cap = 3.0

    @functools.wraps(LlamaForCausalLM.forward)
    def forward(self, *args, **kwargs):
        outputs = super().forward(*args, **kwargs)
        if self.cap < 0:
            logger.warning("a line that does not run does not count")
        outputs.logits = self.cap * torch.tanh(outputs.logits / self.cap)
        return CappedOutput(**outputs, cap=self.cap)


def test_a_subclass(tiny, monkeypatch):
    model = inject_model(Capped(tiny("llama").config).eval(), quantize="int8")
    before = assert_as_stock_loop(model)
    monkeypatch.setattr(Capped, "cap", 0.01)
    assert not torch.equal(assert_as_stock_loop(model).logits[-1], before.logits[-1])


def test_remote_code(tiny, tmp_path, monkeypatch):
    stock = tiny("llama", initializer_range=0.2)
    stock.config.auto_map = {"AutoModelForCausalLM": "modeling_other.LlamaForCausalLM"}
    stock.save_pretrained(folder := tmp_path / "other")
    source = inspect.getsource(modeling_llama).replace("from ...", "from transformers.")
    source = source.replace("from .", "from transformers.models.llama.")
    (folder / "modeling_other.py").write_text(source, encoding="utf-8")
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules.")
    inject_model(model, quantize="int8")
    with mock.patch.object(
        Program, "__init__", autospec=True, side_effect=Program.__init__
    ) as made:
        actual = assert_as_stock_loop(model)
    steps = Counter(step.operator.overloadpacket.__name__ for step in made.call_args.args[1])
    assert steps["norm"] + steps["add_norm"] == 5 and steps["attention"] == 2
    assert steps["quantized_linears"] == 4 and steps["gated_activation"] == 2
    # A norm, an activation or attention that is left on torch's kernel gives other bits.
    assert_identical(actual, generate(inject_model(stock, quantize="int8")))


def helper(x, scale=2.0):
    return x * scale


def strength_in(options):
    return options.strength


def closure():
    scale = 2.0

    def change(*_):
        nonlocal scale
        scale = 3.0

    return (lambda self, x: sum(x * scale for _ in range(1))), change


def set_global(name, value):
    return lambda patch, _: patch.setitem(globals(), name, value)


# What a step reads, and a change to that.
READS = {
    "a global": (lambda self, x: x * SCALE, set_global("SCALE", 3.0)),
    "a function": (lambda self, x: helper(x), set_global("helper", lambda x: x * 3)),
    "a builtin": (lambda self, x: abs(x), set_global("abs", torch.neg)),
    "a default": (
        lambda self, x: helper(x),
        lambda patch, _: patch.setattr(helper, "__defaults__", (3.0,)),
    ),
    "a closure": closure(),
    "a list in a dict": (
        lambda self, x: x * SETTINGS["scales"][0],
        lambda patch, _: patch.setitem(SETTINGS, "scales", [3.0]),
    ),
    "a member of a module": (
        lambda self, x: F.gelu(x) * math.tau,
        lambda patch, _: patch.setattr(math, "tau", 3.0),
    ),
    "a module that is handed on": (
        lambda self, x: x * strength_in(OPTIONS),
        lambda patch, _: patch.setattr(OPTIONS, "strength", 3.0),
    ),
    "an object's attribute": (
        lambda self, x: x * self.options.scale,
        lambda _, module: setattr(module.options, "scale", 3.0),
    ),
    "a child that is never called": (
        lambda self, x: x * self.child.p,
        lambda _, module: setattr(module.child, "p", 0.9),
    ),
    "an attribute that is missing": (
        lambda self, x: x * getattr(self, "scale", 2),
        lambda _, module: setattr(type(module), "scale", 3),
    ),
}


@pytest.mark.parametrize("name", READS)
def test_what_it_reads_is_guarded(model, name, monkeypatch):
    function, change = READS[name]
    options, child = SimpleNamespace(scale=2.0), nn.Dropout().eval()
    module = with_activation(model, function, options=options, child=child)
    with counting_captures() as captures:
        before = generate(model, tokens=9)
        generate(model, tokens=9)
    assert execution_path(model) == GRAPH and captures.call_count == 1
    change(monkeypatch, module)
    assert not torch.equal(assert_as_stock_loop(model, tokens=9).logits[-1], before.logits[-1])


def sets_attribute(self, x):
    self.count += 1
    return x * self.count


def sets_item(self, x):
    self.table["count"] += 1
    return x * self.table["count"]


def appends(self, x):
    log = self.log
    log += [1]
    return x * len(log)


def sets_global(self, x):
    global CALLS
    CALLS += 1
    return x


def imports(self, x):
    import math

    return x * math.pi


# Each with the end of its reason.
REFUSED = {
    sets_attribute: "sets_attribute, which sets count",
    sets_item: "each step changes table",
    appends: "each step changes log",
    sets_global: "which sets CALLS",
    imports: "which imports math",
    lambda self, x: x * self.tally.add_(1): "each step changes one of its tensors",
    lambda self, x: x * self.tally.data.add_(1): "which uses data",
    lambda self, x: x * next(self.counter): "which uses counter",
    lambda self, x: x + torch.randn_like(x): "each step draws random numbers",
    lambda self, x: print(end="") or x: "which uses print",
    lambda self, x: logger.debug("a step") or x: "which uses logger",
    lambda self, x: x * (time.time() > 0): "which uses time",
    lambda self, x: x * (random.random() < 1): "which uses random",
    lambda self, x: x * ("PATH" in os.environ): "which uses os",
    lambda self, x: x * (torch.initial_seed() > 0): "which uses torch.initial_seed",
    lambda self, x: x * getattr(self, "COUNT".lower()): "which calls getattr with a computed name",
    lambda self, x: x * self.__dict__["count"]: "which uses __dict__",
}


@pytest.mark.parametrize("function", REFUSED, ids=lambda each: re.sub(r"\W", "_", REFUSED[each]))
def test_code_with_effects_or_hidden_inputs_runs_as_in_stock(model, function):
    def run(stock_loop):
        state = {"count": 1, "table": {"count": 1}, "log": [], "tally": torch.ones(())}
        with_activation(model, function, **state, counter=itertools.count(1))
        before = CALLS
        return generate(model, tokens=9, do_sample=True, stock_loop=stock_loop), CALLS - before

    actual, calls = run(False)
    assert execution_path(model).endswith(REFUSED[function])
    expected, expected_calls = run(True)
    assert_identical(actual, expected)
    assert calls == expected_calls


class Counting:
    def __init__(self, function):
        self.function, self.calls = function, []

    def __call__(self, *args):
        self.calls.append(1)
        return self.function(*args)

    def with_list(self, *args, calls):
        calls.append(1)
        return self.function(*args)


@pytest.mark.parametrize(
    "patch",
    [
        lambda counting: counting,
        lambda counting: counting.__call__,
        lambda counting: functools.partial(counting.with_list, calls=counting.calls),
    ],
)
def test_a_patch_that_counts_sees_every_call(model, patch, monkeypatch):
    counting = Counting(modeling_llama.rotate_half)
    monkeypatch.setattr(modeling_llama, "rotate_half", patch(counting))
    for call in (1, 2):
        generate(model, tokens=9)
        assert len(counting.calls) == call * 2 * 9  # the queries and the keys


@pytest.mark.parametrize("length", [7, 8, 9, 10])
def test_code_that_acts_in_one_step_only_does_so_once(tiny, length):
    class Watching(LlamaForCausalLM):
        seen = 0

        @functools.wraps(LlamaForCausalLM.forward)
        def forward(self, *args, **kwargs):
            if kwargs[CACHE].get_seq_length() == length:
                self.seen += 1
            return super().forward(*args, **kwargs)

    model = inject_model(Watching(tiny("llama", num_hidden_layers=1).config).eval())
    generate(model)
    assert model.seen == 1


def counts_in_a_dict(model, is_due):
    model.counts["steps"] += 1 if is_due else 0


@pytest.mark.parametrize(
    "count",
    [
        counts_in_a_dict,
        lambda model, is_due: is_due and model.log.append(1),
        lambda model, is_due: model.tally.add_(is_due),
    ],
)
def test_a_line_that_always_runs_and_acts_only_at_the_capture_does_so_once(tiny, count):
    class Watching(LlamaForCausalLM):
        @functools.wraps(LlamaForCausalLM.forward)
        def forward(self, *args, **kwargs):
            count(self, kwargs["position_ids"].max() == 8)
            return super().forward(*args, **kwargs)

    model = inject_model(Watching(tiny("llama", num_hidden_layers=1).config).eval())
    model.counts, model.log = {"steps": 0}, []
    model.register_buffer("tally", torch.zeros(()))
    generate(model)
    assert "changed" in execution_path(model) or "changes" in execution_path(model)
    assert model.counts["steps"] + len(model.log) + model.tally == 1


def test_a_librarys_own_step_that_changes_state_is_not_replayed(model):
    namespace = {"__name__": "transformers.models.counting"}
    exec(inspect.getsource(sets_attribute), namespace)

    def run(stock_loop):
        with_activation(model, namespace["sets_attribute"], count=0)
        return generate(model, stock_loop=stock_loop)

    assert_identical(run(False), run(True))
    assert execution_path(model).endswith("each step changes Outside.count")


def test_a_subclass_may_make_its_own_inputs(tiny):
    lengths = []

    class Logging(LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            lengths.append(input_ids.shape[1])
            return super().prepare_inputs_for_generation(input_ids, **kwargs)

    assert_as_stock_loop(inject_model(Logging(tiny("llama").config).eval(), quantize="int8"))
    assert lengths == [*range(6, 18)] * 2
