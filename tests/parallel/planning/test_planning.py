"""What the planner accepts and refuses. None of this needs a process group."""

import copy
import pickle
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from parallel.tiny_models import build
from parallel.user_modules import HEADS, Attention, Rotary
from torch import nn

from opdeck import inject_model
from opdeck.parallel import Policy, register_policy
from opdeck.parallel.planning.plan import make_plan
from opdeck.parallel.planning.regions import Region
from opdeck.parallel.planning.tracing.trace import Trace
from opdeck.parallel.planning.verification.verifier import Verifier
from opdeck.parallel.planning.vocabulary import vocabulary_layers


def refused(model, error, message, **options):
    def state():
        return [(type(m), len(m._forward_hooks), *map(id, m.parameters())) for m in model.modules()]

    before = state()
    with pytest.raises(error, match=message):
        inject_model(model, **options)
    assert state() == before and not dist.is_initialized()


class FeedForward(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.up, self.down, self.between = nn.Linear(4, 12), nn.Linear(12, 4), between

    def forward(self, x):
        return self.down(self.between(self.up(x)))


@pytest.mark.parametrize("rows", ["output.dense", ("output.dense",), [".output.dense"]])
def test_a_name_needs_no_tuple(rows):
    model = build("roberta")
    policy = {type(model.roberta.encoder.layer[0]): rows}
    assert inject_model(model, injection_policy=policy) is model


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize(
    "rows, error, message",
    [
        ("output.dnese", ValueError, "matches nothing.*attention.output.dense"),
        (("output.dense", "put.dense"), ValueError, "matches nothing"),
        ((), ValueError, "names no layer"),
        ("intermediate.dense", ValueError, "does not know the layout"),
        ("output.LayerNorm", ValueError, "does not know the layout"),
        ((1, 2), TypeError, "a name or a tuple of names"),
    ],
)
def test_wrong_names(rows, error, message, tp_size):
    model = build("roberta")
    policy = {type(model.roberta.encoder.layer[0]): rows}
    refused(model, error, message, injection_policy=policy, tp_size=tp_size)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"injection_policy": {nn.Conv2d: "down"}}, ValueError, "the model has no Conv2d"),
        ({"injection_policy": {}}, ValueError, "is empty"),
        ({"injection_policy": {"FeedForward": "down"}}, TypeError, "module classes"),
        ({"injection_policy": ("down",)}, TypeError, "must be a dict"),
        ({"tp_size": 0}, ValueError, "positive integer"),
        ({"tp_size": "2"}, ValueError, "positive integer"),
        ({"tp_size": 2}, ValueError, "no policy fits"),
        ({"device_mesh": [0, 1]}, TypeError, "must be a DeviceMesh"),
    ],
)
def test_wrong_arguments(options, error, message):
    refused(FeedForward(nn.ReLU()), error, message, **options)


@pytest.mark.parametrize(
    "between", [nn.Softmax(-1), nn.LayerNorm(12), lambda x: x.flip(-1), lambda x: x / x.shape[-1]]
)
def test_a_module_that_mixes_its_features_is_refused(between):
    policy = {FeedForward: "down"}
    refused(FeedForward(between), ValueError, "does not know", injection_policy=policy, tp_size=2)


def test_the_experiment_leaves_the_generator_alone():
    model, state = FeedForward(nn.Dropout()), torch.get_rng_state()
    inject_model(model, injection_policy={FeedForward: "down"})
    assert torch.equal(torch.get_rng_state(), state) and model.between.training


def planned(model, policy=None):
    plan = make_plan(model, policy, Trace(model), 2)
    names = {module: name for name, module in model.named_modules()}
    return {names[r.module]: r.policy for r in plan.regions}, [names[m] for m in plan.gathered]


def test_attention_is_found_by_experiment():
    regions, gathered = planned(build("opt"))
    assert regions["model.decoder.layers.1.self_attn"] == Policy(
        columns=("k_proj", "v_proj", "q_proj"),
        row="out_proj",
        head_size=8,
        sizes=("num_heads", "embed_dim"),
    )
    assert regions["model.decoder.layers.1"].row == "fc2" and not gathered


def test_attention_that_fails_the_experiment_is_not_sharded_by_heads():
    from transformers import BloomConfig, BloomForCausalLM

    # It is handed a bias for all the heads.
    model = BloomForCausalLM(BloomConfig(vocab_size=20, hidden_size=16, n_layer=2, n_head=2))
    policy = {type(model.transformer.h[0]): "self_attention.dense"}
    refused(model, ValueError, "BloomAttention", injection_policy=policy, tp_size=2)
    regions, gathered = planned(model)
    assert list(regions) == [f"transformer.h.{n}.mlp" for n in range(2)]
    assert "transformer.h.0.self_attention.query_key_value" in gathered


MIXING = {
    "normalizes over the heads": lambda self, y, x: y / y.norm(dim=-1, keepdim=True),
    "rolls the heads": lambda self, y, x: y.roll(8, -1),
    "scales by their number": lambda self, y, x: (
        y.view(1, -1, self.num_heads, 8).flatten(2) * self.num_heads
    ),
    "lets the input past the columns": lambda self, y, x: y * x.mean(-1, keepdim=True),
}


@pytest.mark.parametrize("change", MIXING.values(), ids=MIXING)
def test_attention_that_only_looks_usual(change):
    model = build("opt")

    class Changed(type(model.model.decoder.layers[0].self_attn)):
        def forward(self, hidden_states, **kwargs):
            heads = self.q_proj(hidden_states) * self.k_proj(hidden_states).sigmoid()
            return self.out_proj(
                change(self, heads + self.v_proj(hidden_states), hidden_states)
            ), None

    model.model.decoder.layers[1].self_attn.__class__ = Changed
    regions, gathered = planned(model)
    assert "model.decoder.layers.0.self_attn" in regions
    assert "model.decoder.layers.1.self_attn" not in regions and len(gathered) == 4


def test_a_transformers_plan_that_does_not_cover_the_module_is_not_trusted():
    model = build("gemma")
    plan = model.config.base_model_tp_plan
    model.config.base_model_tp_plan = {**plan, "layers.*.mlp.up_proj": "diagonal"}
    assert planned(model)[0]["model.layers.0.mlp"].columns == ("gate_proj", "up_proj")
    model.forward = model.forward  # so that no trace can run
    refused(model, ValueError, "style 'diagonal'", tp_size=2)
    model.config.base_model_tp_plan = plan
    model.model.layers[1].self_attn.sinks = nn.Parameter(torch.zeros(6))
    refused(model, ValueError, r"layers\.1\.self_attn.*what becomes of sinks", tp_size=2)


@pytest.mark.parametrize(
    "name, option, message",
    [
        ("t5", "sequence_parallel", "not one stack"),
        ("bert", "sequence_parallel", "BertLayer does not treat positions independently"),
        ("t5", "loss_parallel", "has a different one"),
        ("bert", "loss_parallel", "has a different one"),
    ],
)
def test_options_that_do_not_fit_the_model(name, option, message):
    refused(build(name), ValueError, message, tp_size=2, **{option: True})


def test_a_quantized_model_is_refused():
    model = inject_model(build("gpt2"), quantize="int8")
    refused(model, ValueError, "is a QuantizedLinear.* Give tp_size to", tp_size=2)


def test_a_subclass_with_its_own_forward_loses_the_policy():
    class Known(FeedForward):
        pass

    class Changed(Known):
        def forward(self, x):
            return self.down(self.up(x).softmax(-1))

    register_policy(Known, Policy(columns="up", row="down"))
    refused(Changed(None), ValueError, "no policy fits", tp_size=2)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"columns": "missing"}, "missing is missing"),
        ({"head_size": 5}, "do not pair up"),
        ({"head_size": "absent"}, "absent must be a positive integer"),
        ({"fused": {"up": (1, 1)}}, "do not pair up"),
        ({"fused": {"up": (2, 3)}}, "do not divide"),
        ({"sizes": "up.in_features"}, "does not go with"),
        ({"per_head": "down.bias"}, "last dimension"),
        ({"shared": "down"}, "more than one head"),
    ],
)
def test_a_policy_that_does_not_fit_its_module(changes, message):
    policy = {FeedForward: Policy(**{"columns": "up", "row": "down", **changes})}
    refused(FeedForward(nn.ReLU()), ValueError, message, injection_policy=policy, tp_size=2)


@pytest.mark.parametrize(
    "changes",
    [
        {"columns": ()},
        {"row": "a"},
        {"row": ("b",)},
        {"head_size": 0},
        {"fused": {"a": 3}},
        {"fused": (1, 1, 1)},
        {"group_size": 4},
    ],
)
def test_a_malformed_policy(changes):
    with pytest.raises((TypeError, ValueError), match=next(iter(changes)).rstrip("s") + "|once"):
        Policy(**{"columns": "a", "row": "b", **changes})


WRONG_POLICIES = {
    "no layout of the fused projection": {"fused": {}},
    "a count that is not named": {"sizes": ()},
    "half a head": {"head_size": None, "sizes": ()},
}


@pytest.mark.parametrize("tp_size", [1, 2])
@pytest.mark.parametrize("kind", [Attention, Rotary])
@pytest.mark.parametrize("changes", WRONG_POLICIES.values(), ids=WRONG_POLICIES)
def test_a_wrong_policy_is_refused_with_no_sample(changes, kind, tp_size):
    model, state = nn.Sequential(kind()), torch.get_rng_state()
    policy, message = {kind: replace(HEADS, **changes)}, f"{kind.__name__} is wrong, as at 0"
    refused(model, ValueError, message, injection_policy=policy, tp_size=tp_size)
    inject_model(model, injection_policy={kind: HEADS})
    assert torch.equal(torch.get_rng_state(), state)


UNFIT_CODE = {
    "would get other values": lambda self, x: self.out(self.attend(x).softmax(-1)),
    "would return other values": lambda self, x: self.out(y := self.attend(x)) * y.mean(),
    "reads qkv.weight": lambda self, x: self.out(self.attend(x) * self.qkv.weight.norm()),
    "reads out.weight": lambda self, x: nn.functional.linear(self.attend(x), self.out.weight),
}


@pytest.mark.parametrize("message", UNFIT_CODE)
def test_a_registered_policy_is_held_to_the_modules_code(message):
    kind = type("Own", (Attention,), {"forward": UNFIT_CODE[message]})
    register_policy(kind, HEADS)
    refused(nn.Sequential(kind()), ValueError, message, tp_size=2)


def test_verifying_leaves_a_modules_plain_tensors_alone():
    class Remembering(Attention):
        def forward(self, x):
            self.seen += x.mean()
            return super().forward(x)

    model = Remembering()
    model.seen = torch.zeros(())
    inject_model(model, injection_policy={Remembering: HEADS})
    assert model.seen == 0 and not model.seen.requires_grad


def test_a_time_limit_is_not_taken_for_a_wrong_guess():
    def forward(self, x):
        raise TimeoutError

    kind = type("Own", (Attention,), {"forward": forward})
    refused(kind(), TimeoutError, None, injection_policy={kind: HEADS})


def test_values_by_head_may_pass_from_one_layer_to_the_next():
    model = build("t5")
    kind = type(model.encoder.block[0].layer[0].SelfAttention)
    layout = {"columns": ("q", "k", "v"), "row": "o", "head_size": 8, "sizes": "n_heads"}
    refused(model, ValueError, "T5Attention is wrong", injection_policy={kind: Policy(**layout)})
    policy = Policy(**layout, per_head="relative_attention_bias.weight")
    assert inject_model(model, injection_policy={kind: policy}) is model


def test_transformers_plan_is_not_trusted_for_a_subclass():
    model = build("qwen3")
    attention = model.model.layers[1].self_attn

    class Mixing(type(attention)):
        def forward(self, hidden_states, **kwargs):
            return self.o_proj(self.q_proj(hidden_states).softmax(-1)), None

    attention.__class__ = Mixing
    refused(model, ValueError, "Mixing is wrong, as at model.layers.1.self_attn", tp_size=2)


class ReadsItsTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)

    def get_input_embeddings(self):
        return self.table

    def forward(self, ids):
        return self.table(ids) @ self.table.weight.T


def vocabulary(model):
    return vocabulary_layers(model, Trace(model))


def test_a_models_own_methods_name_its_vocabulary_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    model = with_forward(lambda self, ids, decoder_input_ids: self.table(decoder_input_ids))
    assert vocabulary(model) == [model.table]


def with_forward(forward):
    return type("Model", (ReadsItsTable,), {"forward": forward})()


@pytest.mark.parametrize(
    "forward",
    [
        ReadsItsTable.forward,
        lambda self, ids: self.table(ids) @ self.get_input_embeddings().weight.T,
        lambda self, ids: self.table(ids) @ next(self.parameters()).T,
        lambda self, ids: self.table(ids) / self.table.weight.shape[0],
        lambda self, ids, labels=None: self.table(ids) if labels is None else self.table.weight + 0,
        lambda self, ids, pixels: self.table(ids),  # no trace can tell
        eval("lambda self, ids: self.table(ids) @ self.table.weight.T"),  # it has no source
    ],
)
def test_an_embedding_whose_weight_may_be_read_directly_stays_whole(forward):
    assert vocabulary(with_forward(forward)) == []


def test_an_embedding_that_is_only_called_is_sharded():
    model = with_forward(lambda self, ids: self.table(ids).to(self.table.weight.dtype))
    assert vocabulary(model) == [model.table]
    assert len(vocabulary(build("gpt2"))) == 2


@given(st.integers(1, 9), st.integers(1, 8), st.integers(2, 16))
def test_every_head_has_one_rank_that_also_holds_its_key_head(keys, group, ranks):
    policy = Policy(columns=("q", "k"), row="o", head_size=4, group_size="group")
    region = Region(None, policy, 4, keys * group, keys, {"q": [4 * keys * group], "k": [4 * keys]})
    shares = region.head_ranges(ranks)
    assert (shares is None) == (keys * group < ranks)
    held = []
    for share in shares or ():
        ((start, stop),), ((first, last),) = (region.column_ranges(n, share) for n in "qk")
        held += (heads := range(start // 4, stop // 4))
        assert heads and sorted({h // group for h in heads}) == [*range(first // 4, last // 4)]
    assert shares is None or held == [*range(keys * group)]


class Unguessable(Attention):
    def forward(self, x, options):
        return super().forward(x * options.scale)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_still_verified_at_its_first_call(clone):
    def copied(policy):
        model = Unguessable()
        plan = make_plan(model, {Unguessable: policy}, Trace(model), 2)
        Verifier(model, plan, 2, for_quantization=False).attach()
        assert b"opdeck.parallel." not in pickle.dumps(model)  # only public names
        return clone(model)

    x = torch.randn(2, 5, 32)
    options = SimpleNamespace(scale=2)
    (right := copied(HEADS))(x, options)
    assert not right._forward_pre_hooks
    with pytest.raises(ValueError, match="policy for Unguessable is wrong"):
        copied(replace(HEADS, fused={}))(x, options)
