"""A module of any class is quantized if a check shows that its weights would reach the kernel."""

import copy
import functools
import io
import pickle
import random
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from models import IDS, error, first_output
from safetensors.torch import load, save
from support import native_only, operators
from torch import nn

from opdeck import dequantize_model, inject_model, load_model
from opdeck.nn import QuantizedWeight
from opdeck.testing import run_on_ranks

uses_native_kernels = native_only("linear")
pytestmark = pytest.mark.filterwarnings("ignore:.*stay in float")


class Doubled(nn.Linear):
    def __init__(self):
        super().__init__(64, 64)
        self.calls = []

    def forward(self, x):
        self.calls.append(1)
        return super().forward(x) * (2 + 0 * torch.rand(()))


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(s) / 8) for s in ((96, 64), (64, 96)))

    def forward(self, x):
        return F.linear(x, self.up).tanh() @ self.down.T


class Normalized(Doubled):
    def forward(self, x):
        return F.linear(x, F.normalize(self.weight))


class Untransposed(Doubled):
    def forward(self, x):
        return x @ self.weight


class Clamped(Doubled):
    def forward(self, x):
        if self.training:
            self.weight.data.clamp_(-1, 1)
        return super().forward(x)


class MergesForEvaluation(Doubled):
    def train(self, mode=True):
        self.weight.data += 0
        return super().train(mode)


class Router(Doubled):
    def forward(self, x):
        return super().forward(x).topk(2).values


class OwnHostPath(Doubled):
    def forward(self, x):
        return torch.einsum("...i,oi->...o", x, self.weight) if x.is_cpu else super().forward(x)


class NeedsMore(Doubled):
    def forward(self, x, y):
        return super().forward(x + y)


class Aliased(Doubled):
    def __init__(self):
        super().__init__()
        self.weights = [self.weight]

    def forward(self, x):
        return super().forward(x) + F.linear(x, self.weights[0])


class KeyTaken(Doubled):
    def __init__(self):
        super().__init__()
        self.register_buffer("packed", torch.ones(1))


def scripted():
    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit.script(nn.Linear(64, 64))


class HomeMadeAdapter(Bare):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(64, 64).requires_grad_(False)

    def forward(self, x):
        return self.base(x) + super().forward(x)


def quantized_names(module):
    return {name for name, p in module.named_parameters() if isinstance(p, QuantizedWeight)}


@pytest.mark.parametrize(("kind", "names"), [(Doubled, {"weight"}), (Bare, {"up", "down"})])
def test_it_keeps_its_class_and_runs_the_kernel(kind, names):
    module, x = kind(), torch.randn(3, 64)
    stock, state = copy.deepcopy(module), torch.get_rng_state()
    inject_model(module, quantize="int8")
    assert torch.equal(torch.get_rng_state(), state) and not getattr(module, "calls", None)
    assert type(module) is kind and quantized_names(module) == names
    ran = operators(lambda: module(x))
    assert "quantized_linear" in ran and "weight_rows" not in ran
    assert 0 < error(module(x), stock(x)) < 0.02


def test_a_module_with_many_matrices_is_quantized():
    """Its results are made where the float weights were freed, and must not pass for them."""

    class Chain(nn.Module):
        def forward(self, x):
            for weight in self.parameters():
                x = F.linear(x, weight).tanh()
            return x

    module, names = Chain(), {f"weight{i}" for i in range(32)}
    for name in names:
        module.register_parameter(name, nn.Parameter(torch.randn(64, 64)))
    assert quantized_names(inject_model(module, quantize="int8")) == names


@pytest.mark.parametrize(
    "kind",
    [
        Normalized,
        Untransposed,
        Clamped,
        MergesForEvaluation,
        Router,
        OwnHostPath,
        NeedsMore,
        Aliased,
        KeyTaken,
        scripted,
    ],
)
def test_one_that_needs_its_floats_keeps_them(kind):
    model = inject_model(nn.Sequential(kind(), nn.Linear(64, 8)), quantize="int8")
    assert quantized_names(model) == {"1.weight"}


def test_modules_that_differ_in_a_private_setting_are_each_checked():
    class Sometimes(Clamped):
        def forward(self, x):
            return (Clamped if self._clamps else Doubled).forward(self, x)

    model = nn.Sequential(Sometimes(), Sometimes())
    model[0]._clamps, model[1]._clamps = False, True
    for module in model:
        module.calls = model[0].calls
    assert quantized_names(inject_model(model, quantize="int8")) == {"0.weight"}


def test_an_adapter_of_ones_own_stays_trainable():
    assert quantized_names(inject_model(HomeMadeAdapter(), quantize="int8")) == {"base.weight"}


def test_so_does_one_that_stands_beside_its_frozen_layer():
    model = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), Bare())
    assert quantized_names(inject_model(model, quantize="int8")) == {"0.weight"}


def test_the_check_leaves_nothing_in_a_modules_caches():
    @functools.cache
    def ramp(width):
        return torch.arange(width) / width

    class Cached(Doubled):
        def __init__(self):
            super().__init__()
            self.seen, self.step = types.SimpleNamespace(inputs=[]), self.remember

        def remember(self, x):
            self.seen.inputs.append(x + random.random())
            return super().forward(x)

        def forward(self, x):
            return self.step(x) * ramp(x.shape[-1])

    module, x, state = Cached(), torch.randn(3, 64), random.getstate()
    expected = F.linear(x, module.weight, module.bias) * torch.arange(64) / 32
    assert quantized_names(inject_model(module, quantize="int8")) == {"weight"}
    assert not module.seen.inputs and random.getstate() == state
    assert error(module(x), expected) < 0.02


class OwnHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = Doubled()

    def get_output_embeddings(self):
        return self.head

    def forward(self, x):
        return self.head(x)


class NoHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(99, 64)

    def get_input_embeddings(self):
        return self.tokens

    def forward(self, x):
        return x @ self.tokens.weight.to(x.dtype).T / 8


@pytest.mark.parametrize("kind", [OwnHead, NoHead])
def test_logits_are_not_spoiled_by_a_large_hidden_value(kind):
    model, x = inject_model(kind(), quantize="int8"), torch.randn(30, 64)
    x[:, 5] = 300
    expected = dequantize_model(copy.deepcopy(model))(x)
    assigned, emptied = copy.deepcopy(model).to("meta"), copy.deepcopy(model).to_empty(device="cpu")
    assigned.load_state_dict(model.state_dict(), assign=True)
    emptied.load_state_dict(model.state_dict())
    torch.save(model, file := io.BytesIO())
    opened = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for twin in (model, copy.deepcopy(model).double().float(), assigned, emptied, opened, compiled):
        assert quantized_names(twin)
        torch.testing.assert_close(twin(x), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gpt_oss", "llama4"])
def test_routers_stay_in_float(tiny, family):
    model = inject_model(tiny(family), quantize="int8")
    names = [
        n for n, _ in model.named_parameters() if n.endswith((".gate.weight", "router.weight"))
    ]
    assert names and not quantized_names(model).intersection(names)


@pytest.mark.parametrize("kind", [Doubled, Bare])
def test_it_is_stored_copied_moved_and_dequantized(kind):
    module, other = (inject_model(kind(), quantize="int4") for _ in range(2))
    x, stock = torch.randn(3, 64), kind()
    other.to("meta").to_empty(device="cpu").load_state_dict(load(save(module.state_dict())))
    for twin in (other, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(twin(x), module(x))
        assert twin.state_dict().keys() == module.state_dict().keys()
        assert b"opdeck" not in pickle.dumps(dequantize_model(twin))
        assert vars(twin).keys() == vars(stock).keys()
    assert quantized_names(module.bfloat16()) and module(x.bfloat16()).dtype == torch.bfloat16


def test_it_can_be_exported():
    module, x = (
        inject_model(nn.Sequential(Bare(), nn.Linear(64, 8)), quantize="int8"),
        torch.ones(64),
    )
    assert torch.equal(torch.export.export(module, (x,)).module()(x), module(x))


def test_a_state_dict_of_a_release_that_left_it_in_float():
    stock, x = Bare(), torch.randn(3, 64)
    (module := inject_model(Bare(), quantize="int8")).load_state_dict(stock.state_dict())
    assert torch.equal(module(x), stock(x)) and module.state_dict().keys() == {"up", "down"}


def test_a_state_dict_that_does_not_fit_changes_nothing():
    module, x = inject_model(Doubled(), quantize="int8"), torch.randn(3, 64)
    before = module(x)
    with pytest.raises(RuntimeError, match=r"packed: it was stored as \[64, 64, 4"):
        module.load_state_dict(inject_model(Doubled(), quantize="int4").state_dict())
    assert torch.equal(module(x), before)


def test_calibration_measures_only_what_a_weight_is_multiplied_by():
    x = torch.randn(256, 4) @ torch.randn(4, 64)
    for kind, gains in ((Doubled, True), (Bare, False)):
        stock = kind()
        plain, calibrated = (
            error(inject_model(copy.deepcopy(stock), quantize="int4", calibration=c)(x), stock(x))
            for c in (None, [x])
        )
        assert calibrated < 0.7 * plain if gains else calibrated == plain


def test_gemmas_embedding_keeps_its_class(tiny):
    stock = tiny("gemma").get_input_embeddings()
    table = inject_model(tiny("gemma"), quantize="int8").get_input_embeddings()
    assert type(table) is type(stock) and quantized_names(table) == {"weight"}
    assert torch.equal(table(IDS), table.weight.dequantize()[IDS] * stock.embed_scale)


def falcon():
    sizes = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    return transformers.FalconForCausalLM(transformers.FalconConfig(**sizes)).eval()


def test_falcon_is_quantized_whole_and_saved(tmp_path):
    model = falcon()
    expected = first_output(model)
    inject_model(model, quantize="int8").save_pretrained(tmp_path)
    assert all(isinstance(p, QuantizedWeight) for p in model.parameters() if p.dim() == 2)
    assert 0 < error(first_output(model), expected) < 0.03
    assert "weight_rows" not in operators(lambda: model.transformer.h[0].mlp(torch.ones(1, 64)))
    opened = load_model(tmp_path)
    assert torch.equal(first_output(opened), first_output(model))
    assert opened.state_dict().keys() == model.state_dict().keys()


def shards_of_falcon():
    torch.manual_seed(0)
    model = falcon()
    whole = inject_model(copy.deepcopy(model), quantize="int8")
    inject_model(model, quantize="int8", tp_size=2)
    mlp, x = model.transformer.h[0].mlp, torch.ones(1, 1, 64)
    assert mlp.dense_h_to_4h.weight.to_local().shape == (128, 64)
    ran = operators(lambda: mlp(x))
    assert "quantized_linear" in ran and "weight_rows" not in ran
    model.load_state_dict(model.bfloat16().float().state_dict())
    return error(first_output(model), first_output(whole.bfloat16().float()))


def test_its_shards_run_the_kernel():
    assert max(run_on_ranks(shards_of_falcon, 2)) < 0.005


@pytest.mark.parametrize("exclude", [(), "layers.0"])
def test_torchs_own_fast_paths_stay_right(exclude):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 64)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        inject_model(model, quantize="int8", exclude=exclude)
        found = model(x, src_key_padding_mask=padding)
        ran = operators(lambda: model.layers[1](x))
    assert 0 < error(found[~padding], expected[~padding]) < 0.01
    assert "quantized_linear" in ran and "weight_rows" not in ran
