"""`Trainer` refuses a quantized model in which only norms and the like could train."""

import peft
import pytest
import torch
import transformers
from parallel.moved_targets import moved
from torch import nn
from training import ROWS, trainer_for

from opdeck import QuantizationConfig, inject_model, load_model
from opdeck._utils.patching import MovedTargetError

pytestmark = pytest.mark.filterwarnings("ignore:.*stay in float")


def assert_refused(model, folder):
    with pytest.raises(ValueError, match="purely quantized model"):
        trainer_for(model, folder, max_steps=1)


def assert_trains(model, folder):
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    before = [weight.detach().clone() for weight in trainable]
    trainer_for(model, folder, max_steps=1, save_strategy="no").train()
    assert not all(map(torch.equal, trainable, before))


def test_it_is_refused_however_it_was_made(tiny, tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    tiny("llama").save_pretrained(tmp_path / "float")
    (injected := inject_model(tiny("llama"), quantize="int8")).save_pretrained(tmp_path / "int8")
    for model in (
        injected,
        torch.compile(injected),
        load(tmp_path / "float", quantization_config=QuantizationConfig("int4")),
        load(tmp_path / "int8"),
        load_model(tmp_path / "float", quantize="int8"),
        load_model(tmp_path / "int8"),
    ):
        assert_refused(model, tmp_path)


def test_it_is_refused_if_it_was_quantized_after_the_trainer_was_made(tiny, tmp_path):
    trainer = trainer_for(model := tiny("llama"), tmp_path, max_steps=1)
    inject_model(model, quantize="int8")
    with pytest.raises(ValueError, match="purely quantized model"):
        trainer.train()


def test_a_trainer_that_cannot_be_checked_takes_only_float_models(tiny, tmp_path):
    model = inject_model(tiny("llama"), quantize="int8", exclude="lm_head")
    with moved(transformers.Trainer, "train"):
        trainer_for(tiny("llama"), tmp_path, max_steps=1)
        with pytest.raises(MovedTargetError, match="Trainer with a quantized model"):
            trainer_for(model, tmp_path, max_steps=1)


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "mixtral", "gpt_oss", "bert"])
def test_biases_positions_and_routers_are_not_enough(tiny, tmp_path, family):
    assert_refused(inject_model(tiny(family), quantize="int8"), tmp_path)


@pytest.mark.parametrize(
    ("family", "exclude"),
    [("qwen2", "lm_head"), ("qwen2", "embed_tokens"), ("gpt2", "h.0.mlp"), ("mixtral", "experts")],
)
def test_a_layer_in_float_is_enough(tiny, tmp_path, family, exclude):
    assert_trains(inject_model(tiny(family), quantize="int8", exclude=exclude), tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(),
        peft.VeraConfig(r=4),
        peft.IA3Config(),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.LNTuningConfig(),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_an_adapter_is_enough(tiny, tmp_path, config):
    assert_trains(
        peft.get_peft_model(inject_model(tiny("llama"), quantize="int8"), config), tmp_path
    )


def test_a_new_head_is_enough(tiny, tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        tmp_path, num_labels=20, quantization_config=QuantizationConfig("int8")
    )
    assert_trains(model, tmp_path)


def test_a_matrix_of_the_users_is_enough(tiny, tmp_path):
    class Shifted(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model, self.shift = model, nn.Parameter(torch.zeros(ROWS.shape[1], 64))

        def forward(self, input_ids, labels):
            inputs = self.model.get_input_embeddings()(input_ids) + self.shift
            return self.model(inputs_embeds=inputs, labels=labels)

    assert_trains(Shifted(inject_model(tiny("llama"), quantize="int8")), tmp_path)


def test_a_head_in_the_loss_is_enough(tiny, tmp_path):
    class WithHead(transformers.Trainer):
        """As sentence-transformers' trainers, which learn of the loss after `Trainer.__init__`."""

        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.SGD([*self.model.parameters(), *head.parameters()], lr=1)
            return self.optimizer

        def compute_loss(self, model, inputs, **options):
            return head(model(**inputs).logits[..., :4]).square().mean()

    before = (head := nn.Linear(4, 2)).weight.clone()
    stock = trainer_for(tiny("llama"), tmp_path, max_steps=1, save_strategy="no")
    model = inject_model(tiny("llama"), quantize="int8")
    WithHead(model, stock.args, train_dataset=stock.train_dataset).train()
    assert not torch.equal(head.weight, before)


def test_a_model_of_convolutions_is_not_purely_quantized(tmp_path):
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[64], depths=[1])
    model = inject_model(transformers.ResNetForImageClassification(config), quantize="int8")
    assert model.classifier[1].bits == 8
    before = (weight := next(model.parameters())).clone()
    trainer = trainer_for(model, tmp_path, max_steps=1, save_strategy="no")
    trainer.train_dataset = [{"pixel_values": torch.randn(3, 16, 16), "labels": 0}] * 4
    trainer.train()
    assert not torch.equal(weight, before)


@pytest.mark.parametrize("given", [(), ("train_dataset", "eval_dataset")])
def test_it_can_be_evaluated_but_not_trained_later(tiny, tmp_path, given):
    stock = trainer_for(tiny("llama"), tmp_path, max_steps=1)
    model, data = inject_model(tiny("llama"), quantize="int8"), stock.train_dataset
    trainer = transformers.Trainer(model, stock.args, **dict.fromkeys(given, data))
    assert trainer.evaluate(data)["eval_loss"] == pytest.approx(4.6, abs=0.3)
    trainer.train_dataset = data
    with pytest.raises(ValueError, match="purely quantized model"):
        trainer.train()
