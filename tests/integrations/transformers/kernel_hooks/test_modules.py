"""One hooked module at a time: ours gives what its own code gives, or steps aside."""

import copy
import gc
import importlib
import weakref
from unittest import mock

import pytest
import torch
from kernels import use_kernel_forward_from_hub
from models import error
from support import native_only, operators
from torch import nn
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import activations
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import opdeck
from opdeck.integrations.transformers import kernel_report
from opdeck.integrations.transformers.kernel_hooks import planning

uses_native_kernels = native_only("activation", "norm", "rotary")
WIDTH, TOKENS = 64, 16
OURS = {"norm", "norm_forward", "norm_backward", "rotate", "bias_activation"}
NORM = {"norm", "norm_forward", "norm_backward"}  # the first is the autograd function
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
# The input's dtype, that of the weights and tables, and whether autocast is on.
PRECISIONS = {
    "fp32": (FP32, FP32, False),
    "bf16": (BF16, BF16, False),
    "narrow weights": (FP32, FP16, False),
    "autocast": (BF16, FP32, True),
}


def hooked(family, name):
    return getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)


def rotary_of(family):
    return type(hooked(family, "apply_rotary_pos_emb"))()


def norm_of(kind, **attributes):
    module = kind(WIDTH)
    module.weight.data += torch.randn(WIDTH) / 4
    vars(module).update(attributes)
    return module


def rows(dtype=FP32):
    return torch.randn(2, TOKENS, WIDTH).to(dtype).requires_grad_()


def heads(dtype=FP32, count=2):
    return torch.randn(2, TOKENS, count, WIDTH).to(dtype).transpose(1, 2).requires_grad_()


def rotary_arguments(dtype=FP32, tables=FP32, width=WIDTH):
    return heads(dtype, 4), heads(dtype), *torch.randn(2, 1, TOKENS, width).to(tables)


def outcome(module, args, autocast=False):
    with torch.autocast("cpu", enabled=autocast):
        results = module(*args)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randn(r.shape, generator=generator).to(r.dtype) for r in results]
    leaves = [t for t in (*args, *module.parameters()) if getattr(t, "requires_grad", False)]
    return results, torch.autograd.grad(results, leaves, upstream)


def compare(stock, *args, ours=None, autocast=False):
    """The operators of ours that ran, once the results and gradients have proved the same."""
    ours, seen = ours or opdeck.kernelize(copy.deepcopy(stock)), []
    ran = operators(lambda: seen.extend(outcome(ours, args, autocast))) & OURS
    results, gradients = outcome(stock, args, autocast)
    assert [result.stride() for result in seen[0]] == [result.stride() for result in results]
    tolerance = max(1e-6, *(2 * torch.finfo(t.dtype).eps for t in (*results, *gradients)))
    for actual, expected in zip((*seen[0], *seen[1]), (*results, *gradients), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert error(actual, expected) <= (tolerance if ran else 0)
    return ran


each_precision = pytest.mark.parametrize(
    ("dtype", "weights", "autocast"), PRECISIONS.values(), ids=PRECISIONS
)


@each_precision
@pytest.mark.parametrize(
    ("family", "name", "inputs"),
    [
        ("llama", "LlamaRMSNorm", 1),
        ("qwen3_5", "Qwen3_5RMSNorm", 1),  # 1 + weight, and its epsilon has another name
        ("qwen3_next", "Qwen3NextRMSNormGated", 2),
        ("kimi_linear", "KimiLinearRMSNormGated", 2),  # a sigmoid
    ],
)
def test_each_kind_of_norm(family, name, inputs, dtype, weights, autocast):
    stock = norm_of(hooked(family, name)).to(weights)
    assert compare(stock, *(rows(dtype) for _ in range(inputs)), autocast=autocast) == NORM


@each_precision
@pytest.mark.parametrize(
    ("family", "width", "ran"),
    [
        ("llama", WIDTH, {"rotate"}),
        ("modernbert", WIDTH, {"rotate"}),  # it casts back to the input's dtype
        ("gpt_oss", WIDTH // 2, {"rotate"}),  # half-width tables, and contiguous results
        ("openai_privacy_filter", WIDTH // 2, set()),  # interleaved
    ],
)
def test_each_kind_of_rotary(family, width, ran, dtype, weights, autocast):
    args = rotary_arguments(dtype, weights, width)
    assert compare(rotary_of(family), *args, autocast=autocast) == ran


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("name", ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"])
def test_each_tanh_gelu(name, dtype):
    assert compare(activations.ACT2FN[name], rows(dtype).repeat(16, 1, 1)) == {"bias_activation"}


@pytest.mark.parametrize("name", ["silu", "gelu", "quick_gelu"])
def test_other_activations_are_not_touched(name):
    assert "forward" not in vars(opdeck.kernelize(activations.ACT2FN[name]))


def test_layouts_and_arguments():
    assert compare(norm_of(LlamaRMSNorm), heads()) == NORM
    assert compare(norm_of(LlamaRMSNorm), rows().transpose(0, 1)) == set()
    assert compare(norm_of(LlamaRMSNorm).double(), rows(torch.float64)) == set()
    rotary, (q, k, cos, sin) = rotary_of("llama"), rotary_arguments()
    assert compare(rotary, q.transpose(1, 2), k.transpose(1, 2), cos, sin, 2) == {"rotate"}
    assert compare(rotary, q, k[:, :, :1], cos, sin) == set()  # the key broadcasts
    assert compare(rotary, q, k, cos.clone().requires_grad_(), sin) == set()
    ours = opdeck.kernelize(rotary_of("llama"))
    assert "rotate" in operators(lambda: ours(q=q, k=k, sin=sin, cos=cos))


def test_a_small_input_takes_our_op_except_in_decoding():
    token = rows()[:1, :1]
    assert compare(norm_of(LlamaRMSNorm), token) == NORM
    assert compare(activations.NewGELUActivation(), token) == {"bias_activation"}
    assert compare(activations.GELUTanh(), token) == set()
    ours = opdeck.kernelize(norm_of(LlamaRMSNorm))
    with torch.no_grad():
        assert not operators(lambda: ours(token)) & OURS
        assert "its own code: it is faster for one token" in kernel_report(ours)
        assert operators(lambda: ours(rows()[:1, :2])) & OURS == {"norm"}


def test_a_weight_need_not_be_a_parameter():
    frozen = norm_of(LlamaRMSNorm)
    frozen.register_buffer("weight", frozen._parameters.pop("weight").data)
    assert compare(frozen, rows()) == NORM
    stock = norm_of(LlamaRMSNorm)
    ours = opdeck.kernelize(copy.deepcopy(stock))
    for module in (stock, ours):
        prune.l1_unstructured(module, "weight", 0.5)
    assert compare(stock, rows(), ours=ours) == NORM


@pytest.mark.parametrize(("dtype", "needs_grad"), [(BF16, True), (FP32, False)])
def test_an_input_may_be_written_to_where_the_modules_own_code_allows_it(dtype, needs_grad):
    class Residual(nn.Sequential):
        def forward(self, x):
            x = x.clone()
            return x.add_(self[0](x))

    stock = Residual(norm_of(LlamaRMSNorm)).to(dtype)
    assert compare(stock, rows(dtype).requires_grad_(needs_grad)) == NORM


def test_a_data_parallel_replica_uses_its_own_weight():
    stock, x = norm_of(LlamaRMSNorm), rows()
    replica = copy.deepcopy(opdeck.kernelize(copy.deepcopy(stock)))._replicate_for_data_parallel()
    replica.weight = 2 * stock.weight
    assert_close(replica(x), 2 * stock(x))


@pytest.mark.parametrize(
    ("stock", "args"),
    [
        (lambda: norm_of(LlamaRMSNorm), lambda: (rows(),)),
        (lambda: rotary_of("llama"), rotary_arguments),
        (activations.NewGELUActivation, lambda: (rows(),)),
    ],
    ids=["norm", "rotary", "gelu"],
)
def test_second_derivatives_and_transforms(stock, args):
    stock, (x, *rest) = stock(), args()
    found = []
    for module in (opdeck.kernelize(copy.deepcopy(stock)), stock):

        def loss(x, module=module):
            return module(x, *rest)[0].sin().sum()

        (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
        found.append((*torch.autograd.grad(first.square().sum(), x), torch.func.grad(loss)(x)))
    assert max(map(error, *found)) < 1e-5


def own_norm(replacement):
    @use_kernel_forward_from_hub("RMSNorm")
    class Norm(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.weight, self.eps, self.offset = nn.Parameter(torch.ones(width)), 1e-6, 0.0

        def forward(self, x):
            return replacement(self, x, torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps))

    return norm_of(Norm)


OWN_NORMS = {
    "the usual": (lambda m, x, r: x * r * m.weight, NORM),
    "one plus the weight": (lambda m, x, r: x * r * (1 + m.weight), NORM),
    "another dtype": (lambda m, x, r: (x * r * m.weight).bfloat16(), NORM),
    "a detached statistic": (lambda m, x, r: x * r.detach() * m.weight, set()),
    "a clamp": (lambda m, x, r: (x * r * m.weight).clamp(-100, 100), set()),
    "epsilon outside the root": (
        lambda m, x, r: x / (x.square().mean(-1, keepdim=True).sqrt() + m.eps) * m.weight,
        set(),
    ),
}


@pytest.mark.parametrize(("replacement", "ran"), OWN_NORMS.values(), ids=OWN_NORMS)
def test_a_users_own_hooked_class_is_checked(replacement, ran):
    assert compare(own_norm(replacement), rows()) == ran


def test_a_changed_attribute_is_obeyed():
    stock = own_norm(lambda m, x, r: x * r * (m.offset + m.weight))
    ours = opdeck.kernelize(copy.deepcopy(stock))
    changes = [({}, NORM), ({"eps": 0.5}, NORM), ({"offset": 1.0}, NORM), ({"offset": 2.0}, set())]
    for change, ran in [*changes, ({"offset": torch.zeros(WIDTH)}, set())]:
        vars(stock).update(change), vars(ours).update(change)
        assert compare(stock, rows(), ours=ours) == ran


def test_an_attribute_that_a_trial_cannot_have_is_not_guessed():
    stock = own_norm(lambda m, x, r: x * r * m.weight * (2 if getattr(m, "tags", ()) == [1] else 1))
    assert compare(stock, rows()) == NORM
    stock.tags = [1]
    assert compare(stock, rows()) == set()


def test_what_others_keep_on_a_module_brings_no_trial_and_is_not_held():
    ours, model = opdeck.kernelize(norm_of(LlamaRMSNorm)), nn.Linear(1, 1)
    ours.calls, ours.callback, reference = 0, model.forward, weakref.ref(model)
    ours(rows())
    ours.calls += 1
    with mock.patch.object(planning, "find_replacement", side_effect=AssertionError):
        ours(rows())
    assert "opdeck's norm" in kernel_report(ours)
    del ours, model
    gc.collect()
    assert reference() is None


def test_a_subclass_runs_its_own_forward_and_sees_no_trial():
    calls = []

    class Counted(LlamaRMSNorm):
        def forward(self, x, residual=None):
            calls.append(x.shape)
            return super().forward(x)

    class Renamed(LlamaRMSNorm):
        pass

    ours = opdeck.kernelize(norm_of(Counted))
    assert not operators(lambda: (ours(rows()), ours(rows(), residual=rows()))) & OURS
    ours(rows())
    assert "forward, which is not transformers' code" in kernel_report(ours)
    assert calls == [rows().shape] * 3
    assert compare(norm_of(Renamed), rows()) == NORM


@pytest.mark.parametrize(
    ("owner", "name", "patch"),
    [
        (LlamaRMSNorm, "forward", lambda self, x: x * self.weight),
        (torch, "rsqrt", lambda x: 1 / x),
        (modeling_llama, "rotate_half", lambda x: x.flip(-1)),
    ],
    ids=["forward", "torch", "helper"],
)
def test_a_later_patch_is_obeyed_while_it_lasts(owner, name, patch):
    is_rotary = owner is modeling_llama
    stock = rotary_of("llama") if is_rotary else norm_of(LlamaRMSNorm)
    args, ours = (
        rotary_arguments() if is_rotary else [rows()],
        opdeck.kernelize(copy.deepcopy(stock)),
    )
    assert compare(stock, *args, ours=ours)
    with mock.patch.object(owner, name, patch):
        assert not compare(stock, *args, ours=ours)
    assert compare(stock, *args, ours=ours)


def test_a_forward_that_was_set_on_the_module_stays():
    module = norm_of(LlamaRMSNorm, forward=torch.neg)
    assert opdeck.kernelize(module).forward is torch.neg
    assert "a forward that was set on the module" in kernel_report(module)


def test_a_function_mode_and_an_export_see_the_modules_own_code():
    class NoRoot(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return args[0] if function is torch.rsqrt else function(*args, **(kwargs or {}))

    stock, x = norm_of(LlamaRMSNorm), rows().detach()
    ours = opdeck.kernelize(copy.deepcopy(stock))
    with NoRoot():
        assert_close(ours(x), stock(x), rtol=0, atol=0)
    for strict in (False, True):
        code = torch.export.export(ours, (x,), strict=strict).graph_module.code
        assert "rsqrt" in code and "opdeck" not in code


def test_a_checkpoint_made_under_a_function_mode_is_repeated_alike():
    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    stock, x = norm_of(LlamaRMSNorm), rows()
    ours = opdeck.kernelize(copy.deepcopy(stock))
    with Watching():
        y = checkpoint(ours, x, use_reentrant=False)
    assert_close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(stock(x).sum(), x))
    assert compare(stock, x, ours=ours) == NORM


def test_the_first_call_may_come_in_inference_mode_and_draws_no_random_number():
    ours, x = opdeck.kernelize(norm_of(LlamaRMSNorm, variance_epsilon=3e-6)), rows()
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert operators(lambda: ours(x)) & OURS == {"norm"}
    assert torch.equal(state, torch.get_rng_state())
