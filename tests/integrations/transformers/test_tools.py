"""Pipelines, sentence-transformers, `Trainer` and the methods that change a model's weights."""

import copy

import pytest
import torch
import transformers
from models import IDS, error, first_output
from sentence_transformers import CrossEncoder, SentenceTransformer
from training import trainer_for

from opdeck import QuantizationConfig, inject_model, load_model
from opdeck.cli import main
from opdeck.integrations.transformers.running.size import weight_bytes

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["A river carries more than water.", "The kernel was built once."]
pytestmark = pytest.mark.filterwarnings("ignore:.*stay in float")


def embed(model):
    return model.encode(TEXTS, convert_to_tensor=True)


def test_a_sentence_transformer(tmp_path):
    model = SentenceTransformer(MINILM)
    stock, size = embed(model), weight_bytes(model)
    inject_model(model, quantize="int8").save(str(tmp_path / "saved"))
    assert weight_bytes(model) <= 0.3 * size and 0 < error(embed(model), stock) < 0.06
    assert (tmp_path / "saved/model.safetensors").stat().st_size <= 0.3 * size
    assert main(["quantize", MINILM, str(tmp_path / "converted")]) == 0
    options = {"model_kwargs": {"quantization_config": QuantizationConfig("int8")}}
    others = [SentenceTransformer(str(tmp_path / name)) for name in ("saved", "converted")]
    for other in (*others, SentenceTransformer(MINILM, **options)):
        assert torch.equal(embed(other), embed(model))


def test_a_cross_encoder(tmp_path):
    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    inject_model(model, quantize="int4").save(str(tmp_path))
    assert CrossEncoder(str(tmp_path)).predict([TEXTS]) == model.predict([TEXTS])


def test_a_pipeline(tiny, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = inject_model(tiny("llama", vocab_size=len(tokenizer)), quantize="int8")
    first = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    first.save_pretrained(tmp_path)
    second = transformers.pipeline("text-generation", str(tmp_path))
    answers = [each(TEXTS[0], max_new_tokens=5, do_sample=False) for each in (first, second)]
    assert answers[0] == answers[1] and torch.equal(first_output(second.model), first_output(model))


@pytest.mark.parametrize(
    ("family", "exclude"),
    [("llama", "lm_head"), ("llama", "down_proj"), ("mixtral", "lm_head"), ("gpt2", "h.0.mlp")],
)
def test_trainer_resumes(tiny, tmp_path, family, exclude):
    def build():
        return inject_model(tiny(family), quantize="int8", exclude=exclude)

    model, before = (model := build()), first_output(model)
    trainer_for(model, tmp_path, save_steps=1, max_steps=2).train()
    other = build()  # with other weights, so that the quantized ones must be loaded too
    trainer_for(other, tmp_path / "again", max_steps=2).train(str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
    assert torch.equal(first_output(opened), first_output(model.eval()))
    assert not torch.equal(first_output(opened), before)
    trainer_for(opened, tmp_path / "more", max_steps=1).train()


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma", "gpt2", "roberta", "t5"])
def test_resizing_the_vocabulary(tiny, tmp_path, family):
    model = inject_model(tiny(family), quantize="int8")
    before = first_output(model)
    assert model.resize_token_embeddings(99).weight.bits == 8
    assert model.resize_token_embeddings(104).weight.requires_grad
    assert (
        first_output(model).shape[-1] == 104 and error(first_output(model)[..., :99], before) < 0.01
    )
    model.save_pretrained(tmp_path)
    assert torch.equal(first_output(load_model(tmp_path)), first_output(model))


@pytest.mark.parametrize(
    ("change", "works"),
    [
        (lambda m: m.tie_weights(), True),
        (lambda m: m.init_weights(), True),
        (lambda m: m.to(torch.float32).cpu().requires_grad_(), True),
        (lambda m: m.gradient_checkpointing_enable(), True),
        (lambda m: m.set_attn_implementation("sdpa"), True),
        (lambda m: m.apply(m._init_weights), False),
        (lambda m: m.lm_head.reset_parameters(), False),
        (lambda m: m.resize_token_embeddings(-5), False),
        (lambda m: m.save_pretrained("saved", push_to_hub=True), False),
    ],
)
def test_other_methods_work_or_leave_the_model_unchanged(
    tiny, tmp_path, monkeypatch, change, works
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(transformers.modeling_utils, "hf_api", None)  # nothing may reach the hub
    model = inject_model(tiny("llama"), quantize="int8")
    before = copy.deepcopy(model)
    if works:
        change(model)
    else:
        with pytest.raises((RuntimeError, ValueError)):
            change(model)
    assert repr(model) == repr(before) and model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model(IDS).logits, before(IDS).logits) and not any(tmp_path.iterdir())
