"""A token gets the same bits in any batch, whichever of torch's operators its model calls."""

import copy
import pickle
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from architectures import tiny_model
from batches import PAGED, alone, mixed_requests, scored, serve, small_batcher
from decoding import GRAPH, generate
from support import native_only, operators

from opdeck import dequantize_model, inject_model
from opdeck._utils.torch_internals import grouped_product
from opdeck.inject import execution_path
from opdeck.inject.batch_invariant import float_models
from opdeck.inject.batch_invariant.products import BatchInvariantMode
from opdeck.op_builder.build import isa

uses_native_kernels = native_only("activation", "float_linear", "linear", "paged_attention")
pytestmark = pytest.mark.filterwarnings("ignore:.*of the weights stay in float")

IDS = torch.randint(3, 90, (3, 9), generator=torch.Generator().manual_seed(0))
AWKWARD = {"num_experts": 5, "num_local_experts": 5, "moe_intermediate_size": 40}
BATCH_DEPENDENT = {
    f"aten::{name}" for name in ("mm", "addmm", "_grouped_mm", "sigmoid", "silu", "softplus")
}


@torch.no_grad()
def assert_steps_as_prompt(model):
    """One sequence's steps, against a pass over all its tokens beside two others."""
    lengths = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    own = model.generate(IDS[:1, :6], **lengths, output_logits=True, return_dict_in_generate=True)
    ids = torch.cat([IDS[1:], own.sequences[:, :-1]])
    assert model(ids).logits[2, -4:].float().equal(torch.cat(own.logits))
    assert not operators(lambda: model(ids)) & BATCH_DEPENDENT


def _turn(x):
    return torch.view_as_real(torch.complex(x, x + 1) * torch.complex(x * 3, x - 0.3))


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (F.silu, torch.float32),
        (partial(F.gelu, approximate="tanh"), torch.float32),
        (lambda x: F.silu(x.T).T, torch.float32),
        (lambda x: x.abs().rsqrt(), torch.bfloat16),
        (_turn, torch.float32),
    ],
)
@torch.no_grad()
def test_a_value_does_not_depend_on_its_place(function, dtype):
    x = torch.randn(300, 5, generator=torch.Generator().manual_seed(0)).to(dtype)
    with BatchInvariantMode():
        whole, by_rows = function(x), torch.cat([function(row) for row in x.split(1)])
    assert whole.equal(by_rows) and whole.stride() == function(x).stride()
    torch.testing.assert_close(whole, function(x))


@torch.no_grad()
def test_products_have_torchs_values_and_layouts():
    x, weight, bias = torch.randn(2, 8, 8), torch.nn.Parameter(torch.randn(8, 8)), torch.randn(8)
    ends = torch.tensor([3, 8], dtype=torch.int32)
    for product in (
        lambda: F.linear(x.mT, weight, bias),
        lambda: F.linear(x[:0], weight),
        lambda: F.linear(bias.expand(3, 8), bias.expand(5, 8)),
        lambda: x @ weight,
        lambda: weight @ x,
        lambda: weight @ x[0],
        lambda: bias @ weight.T,
        lambda: torch.addmm(bias, x[0], weight),
        lambda: grouped_product(weight, x, offs=ends),
    ):
        with BatchInvariantMode():
            actual = product()
            assert "float_linear" in operators(product)
        torch.testing.assert_close(actual, product(), check_stride=True)


@torch.no_grad()
def test_complex_products_that_overflow_or_are_sparse_are_torchs():
    x, y = torch.tensor([complex(torch.inf, 0), 3e38 + 1j]), torch.full((2,), 1 + 2j)
    with BatchInvariantMode():
        actual = x * y, y * x, y * y.to_sparse()
    torch.testing.assert_close(actual, (x * y, y * x, y * y.to_sparse()))


def test_gradients_and_errors_are_torchs():
    x, weight = torch.randn(3, 8), torch.randn(4, 8, requires_grad=True)
    with BatchInvariantMode():
        y = F.silu(F.linear(x, weight))
        with torch.no_grad(), pytest.raises(RuntimeError, match="cannot be multiplied"):
            F.linear(x[:, :7], weight)
    assert y.requires_grad and y.equal(F.silu(F.linear(x, weight)))


@torch.no_grad()
def test_a_patch_to_torch_runs_once():
    x, stock = torch.randn(3, 8), F.softmax
    with mock.patch.object(F, "softmax", lambda *a, **k: stock(*a, **k) + 1), BatchInvariantMode():
        y = F.softmax(x, -1)
    assert y.equal(stock(x, -1) + 1)


@pytest.mark.parametrize(
    ("name", "exclude", "dtype"),
    [
        ("gpt_oss", ["layers.1"], torch.float32),
        ("qwen3_5_moe_text", [], torch.float32),
        ("lfm2_moe", [], torch.float32),
        ("gpt2", ["lm_head", "h.1"], torch.float32),
        ("mamba", ["dt_proj"], torch.float32),
        ("mamba2", [], torch.bfloat16),
    ],
)
def test_a_quantized_model(name, exclude, dtype):
    model = tiny_model(name, **AWKWARD).to(dtype)
    assert_steps_as_prompt(inject_model(model, quantize="int8", exclude=exclude))


def test_adapters_on_float_layers_and_a_trained_head(tiny):
    model = inject_model(tiny("llama"), quantize="int8", exclude=["v_proj"])
    targets = {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["lm_head"]}
    config = peft.LoraConfig(r=4, **targets, init_lora_weights=False)
    assert_steps_as_prompt(peft.get_peft_model(model, config).eval())


def test_graphs_copies_and_going_back_to_float():
    model = inject_model(tiny_model("qwen3_5_text"), quantize="int8", exclude=["lm_head"])
    generate(model)
    assert execution_path(model) == GRAPH
    assert_steps_as_prompt(pickle.loads(pickle.dumps(model)))
    twin = copy.deepcopy(model)
    twin.lm_head.weight.data.zero_()
    with torch.no_grad():
        assert model(IDS).logits.any() and not twin(IDS).logits.any()
    assert not any("forward" in vars(module) for module in dequantize_model(model).modules())


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("llama", torch.float32), ("gpt2", torch.float16), ("qwen3_moe", torch.bfloat16)],
)
def test_a_float_model_in_a_batch_and_in_generate(name, dtype, monkeypatch):
    monkeypatch.setattr(float_models, "matrix_unit_dtypes", set)
    model, requests = inject_model(tiny_model(name, **AWKWARD).to(dtype)), mixed_requests()
    results = serve(batcher := small_batcher(model), requests, 2)
    assert batcher.path.startswith(PAGED) and any(each[0].cached_tokens for each in results)
    assert list(map(scored, results)) == [alone(model, each) for each in requests]
    ran = operators(lambda: generate(model, tokens=2))
    assert "float_linear" in ran and not ran & BATCH_DEPENDENT
    with torch.no_grad():
        assert "float_linear" not in operators(lambda: model(IDS))


def test_generate_takes_a_compiled_callback(tiny):
    def process(ids, scores):
        return scores - scores.sigmoid()

    model, compiled = (
        inject_model(tiny("llama")),
        torch.compile(process, backend="eager", fullgraph=True),
    )
    actual, expected = (
        generate(model, tokens=2, logits_processor=[p]) for p in (compiled, process)
    )
    torch.testing.assert_close(actual.scores, expected.scores)


@pytest.mark.parametrize(("feature", "dtype"), [("bf16", torch.bfloat16), ("amx_fp16", torch.half)])
def test_generate_keeps_torchs_product_for_matrix_units_and_the_compiler(
    feature, dtype, tiny, monkeypatch
):
    features = isa._host_features() | {feature}
    monkeypatch.setattr(isa, "_host_features", lambda: features)
    model = inject_model(tiny("llama").to(dtype))
    assert "float_linear" not in operators(lambda: generate(model, tokens=2))
    assert "float_linear" in operators(lambda: serve(small_batcher(model), mixed_requests()[4:]))
    model.float().forward = torch.compile(model.forward, backend="eager")
    assert not isinstance(float_models.invariant_mode_in_batch(model)(), BatchInvariantMode)
