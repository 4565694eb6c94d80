"""Whole models: each way in, and what users then do with them."""

import copy
import gc
import pickle
import pickletools
import weakref

import kernels
import pytest
import torch
import transformers
from accelerate import cpu_offload
from models import error
from peft import LoraConfig, get_peft_model
from support import native_only, operators
from torch.testing import assert_close

import opdeck
from opdeck.inject import execution_path
from opdeck.integrations.transformers import (
    KernelConfig,
    KernelRepository,
    kernel_mapping,
    kernel_report,
)
from opdeck.integrations.transformers.kernel_hooks import planning

uses_native_kernels = native_only("activation", "norm", "rotary")
IDS = torch.randint(3, 99, (8, 8), generator=torch.Generator().manual_seed(0))
INFERENCE, TRAINING = {"norm", "rotate"}, {"norm_forward", "norm_backward", "rotate"}


def infer(model):
    with torch.no_grad():
        return operators(lambda: model(IDS)) & INFERENCE


def step(model):
    """The operators of ours that a training step runs, and its loss and gradients."""
    model.zero_grad()
    torch.manual_seed(0)
    losses = []

    def run():
        losses.append(model(IDS, labels=IDS, use_cache=False).loss)
        losses[0].backward()

    ran = operators(run) & {*TRAINING, "bias_activation"}
    return ran, [*losses, *(p.grad for p in model.parameters() if p.grad is not None)]


def assert_trains_alike(ours, stock, expected=TRAINING):
    (ran, actual), (stock_ran, wanted) = step(ours), step(stock)
    assert (ran, stock_ran) == (expected, set())
    assert len(actual) == len(wanted) > 1 and max(map(error, actual, wanted)) < 1e-5


@pytest.fixture
def pair(tiny):
    stock = tiny("llama")
    return opdeck.kernelize(copy.deepcopy(stock)), stock


@pytest.fixture
def folder(tiny, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize(
    ("family", "ran"),
    [
        ("qwen3", TRAINING),
        ("mixtral", TRAINING),
        ("gemma2", {"rotate"}),
        ("gpt2", {"bias_activation"}),
    ],
)
def test_a_model_trains_as_before_and_others_are_unchanged(tiny, family, ran):
    stock = tiny(family).train()
    assert_trains_alike(opdeck.kernelize(copy.deepcopy(stock)), stock, ran)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_from_the_first_call(tiny, reentrant):
    stock = tiny("llama", rms_norm_eps=2e-6 + 1e-6 * reentrant).train()  # with no verdict yet
    ours = opdeck.kernelize(copy.deepcopy(stock))
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_trains_alike(ours, stock)


def test_a_compiled_model_is_one_graph_that_follows_a_later_patch(tiny, monkeypatch):
    stock = tiny("llama", num_hidden_layers=1)
    torch.compiler.reset()
    ours = torch.compile(opdeck.kernelize(copy.deepcopy(stock)), fullgraph=True, backend="eager")
    assert_trains_alike(ours, stock, set())
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", torch.neg)
    assert_trains_alike(ours, stock, set())


def test_each_way_in_outlasts_changes_of_mode(folder):
    config = KernelConfig()
    models = [load(folder, use_kernels=True, kernel_config=config) for _ in range(2)]
    models.append(opdeck.kernelize(opdeck.kernelize(load(folder))))
    stock = load(folder)
    for model in models:
        assert infer(model) == INFERENCE
        assert_trains_alike(model.train(), stock.train())
        assert infer(model.eval()) == INFERENCE
    models[0].use_kernels = False
    assert not infer(models[0])


def test_the_kernels_package_takes_our_mapping(tiny):
    stock = tiny("llama")
    with kernels.use_kernel_mapping(kernel_mapping()):
        mode = kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE
        ours = kernels.kernelize(copy.deepcopy(stock), mode=mode)
    assert_trains_alike(ours, stock)
    assert kernels.get_kernelized_layers(ours).layers["model.norm"].repo.layer_name == "RMSNorm"


class Negating:
    """Somebody else's repository."""

    def load(self):
        return type("Layer", (torch.nn.Module,), {"forward": lambda self, input: -input})


def test_another_hooks_kernel_stays(folder):
    model = load(folder)
    model.kernel_config = transformers.KernelConfig({"SiLU": {"cpu": Negating()}})
    activation = opdeck.kernelize(model.train()).model.layers[0].mlp.act_fn
    assert activation(torch.ones(1)) == -1
    assert infer(model.eval()) == INFERENCE and activation(torch.ones(1)) == -1


def test_copies_casts_and_saves(pair, tmp_path):
    ours, stock = pair
    twin = copy.deepcopy(ours)
    ours.save_pretrained(tmp_path)
    assert_close(load(tmp_path).state_dict(), stock.state_dict(), rtol=0, atol=0)
    torch.nn.init.zeros_(ours.model.norm.weight)
    assert_trains_alike(twin, stock)
    assert infer(twin.bfloat16()) == INFERENCE and not infer(twin.double())
    reference = weakref.ref(twin.model.norm.weight)
    del twin
    gc.collect()
    assert reference() is None


def test_a_pickle_names_only_the_public_package(pair):
    ours, stock = pair
    data = pickle.dumps(ours)
    names = {value for _, value, _ in pickletools.genops(data) if str(value).startswith("opdeck")}
    assert names == {"opdeck.integrations.transformers"}
    loaded = pickle.loads(data)
    assert_trains_alike(loaded, stock, {"rotate"})  # the package keeps no module's forward
    assert "it is not kernelized" in kernel_report(loaded)
    assert_trains_alike(opdeck.kernelize(loaded), stock)


def test_an_offloaded_model(tiny):
    stock = tiny("llama", tie_word_embeddings=False)
    ours = opdeck.kernelize(opdeck.kernelize(cpu_offload(copy.deepcopy(stock), "cpu")))
    assert infer(ours) == INFERENCE
    assert_close(ours(IDS).logits, stock(IDS).logits)


def test_lora_under_the_trainer(folder, tmp_path):
    def train(change):
        torch.manual_seed(0)
        model = change(get_peft_model(load(folder), LoraConfig(modules_to_save=["norm"])))
        settings = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **settings)
        data = [{"input_ids": ids, "labels": ids} for ids in IDS]
        ran = operators(transformers.Trainer(model, arguments, train_dataset=data).train)
        return ran, [p for p in model.parameters() if p.requires_grad]

    (ran, actual), (_, expected) = train(opdeck.kernelize), train(lambda model: model)
    assert ran >= TRAINING and max(map(error, actual, expected)) < 1e-5


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
def test_an_injected_model_keeps_its_fused_blocks_and_graphs(folder, first):
    stock, ours = opdeck.inject_model(load(folder), quantize="int8"), load(folder)
    opdeck.inject_model(opdeck.kernelize(ours) if first else ours, quantize="int8")
    if not first:
        opdeck.kernelize(ours)
    with torch.no_grad():
        assert {"add_norm", "rotate", "gated_activation"} <= operators(lambda: ours.eval()(IDS))
    assert "inject_model's activation" in kernel_report(ours)
    tokens = [model.generate(IDS[:1, :4], max_new_tokens=8) for model in (ours, stock)]
    assert torch.equal(*tokens) and execution_path(ours) == execution_path(stock)
    assert step(ours.train())[0] >= TRAINING


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_graphs_hold_our_kernels(tiny, family, monkeypatch):
    monkeypatch.setattr(planning, "FEWEST_ON_HOST", 0)
    stock = tiny(family)
    ours = opdeck.inject_model(opdeck.kernelize(copy.deepcopy(stock)))
    opdeck.inject_model(stock)
    options, tokens = {"max_new_tokens": 12, "min_new_tokens": 12, "pad_token_id": 0}, []
    ran = operators(lambda: tokens.append(ours.generate(IDS[:1, :4], **options)))
    assert "bias_activation" in ran
    assert torch.equal(tokens[0], stock.generate(IDS[:1, :4], **options))
    assert "own steps" not in execution_path(ours) + execution_path(stock)


def test_the_report_says_what_ran(pair):
    ours, stock = pair
    assert kernel_report(ours).count("nothing yet") == 2
    ours.double()(IDS)
    assert kernel_report(ours).count("its own code: an argument has an unusual dtype") == 2
    ours.float()(IDS)
    assert [" ".join(line.split()) for line in kernel_report(ours).splitlines()[2:]] == [
        "RMSNorm LlamaRMSNorm 5 opdeck's norm (cpp)",
        "SiLU SiLUActivation 2 its own code: torch's kernel is as fast",
        "rotary_pos_emb LlamaAttention 2 opdeck's rotate (cpp)",
    ]
    stock(IDS)
    assert "opdeck's" not in kernel_report(stock)
    assert kernel_report(opdeck.kernelize(torch.nn.ReLU())) == "ReLU has no kernel hooks"


def test_bad_input_names_the_cause(pair, monkeypatch):
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, not str"):
        opdeck.kernelize("gpt2")
    with pytest.raises(ValueError, match=r"serves the hooks RMSNorm, .* not 'Conv'"):
        KernelRepository("Conv")
    monkeypatch.setattr(transformers.utils, "is_kernels_available", lambda: False)
    with pytest.raises(ImportError, match=r"transformers\[kernels\]"):
        opdeck.kernelize(pair[1])
