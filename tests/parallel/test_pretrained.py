"""The injection-policy tests: published models give their stock answers on one rank and two."""

import argparse

import torch
import torch.distributed as dist
from parallel import rank_checks

from opdeck import inject_model
from opdeck.bench.results import Case
from opdeck.bench.suites import parallel

checks = rank_checks.RankChecks(__name__)
T5, ROBERTA, SMOL = (
    "google-t5/t5-small",
    "FacebookAI/roberta-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)


def run_checks(labels):
    return rank_checks.run(checks, labels)


def load(class_name, name):
    import transformers

    model = getattr(transformers, class_name).from_pretrained(name, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def compare(model, answer, policy=None):
    """`answer(model)` gives logits and text. Returns the text."""
    ranks, size = dist.get_world_size(), model.num_parameters()
    with torch.no_grad():
        expected, text = answer(model)
        assert inject_model(model, injection_policy=policy, tp_size=ranks) is model
        logits, found = answer(model)
    assert found == text
    assert (logits - expected).abs().max() < 1e-3
    assert model.num_parameters() == size
    assert ranks == 1 or sum(p.to_local().numel() for p in model.parameters()) < 0.6 * size
    return text


@checks.on(1, 2)
def t5_small():
    from transformers.models.t5.modeling_t5 import T5Block

    model, tokenizer = load("T5ForConditionalGeneration", T5)
    prompts = ["translate English to German: The house is wonderful.", "summarize: It rains."]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")

    def answer(model):
        ids = model.generate(**inputs, max_new_tokens=10)
        text = tokenizer.batch_decode(ids, skip_special_tokens=True)
        return model(**inputs, decoder_input_ids=ids).logits, text

    policy = {T5Block: ("SelfAttention.o", "EncDecAttention.o", "DenseReluDense.wo")}
    assert compare(model, answer, policy)[0] == "Das Haus ist wunderbar."


@checks.on(1, 2)
def roberta_base():
    from transformers.models.roberta.modeling_roberta import RobertaLayer

    model, tokenizer = load("RobertaForMaskedLM", ROBERTA)
    prompts = ["The capital of France is <mask>.", "Hello, I am a <mask> model, and you are not."]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")

    def answer(model):
        logits = model(**inputs).logits
        best = logits[inputs.input_ids == tokenizer.mask_token_id].topk(3).indices
        return logits, [[tokenizer.decode(token) for token in row] for row in best]

    assert compare(model, answer, {RobertaLayer: ("output.dense")})[0][0] == " Paris"


@checks.on(2)
def smollm2_with_no_policy():
    model, tokenizer = load("AutoModelForCausalLM", SMOL)
    inputs = tokenizer("The capital of France is", return_tensors="pt")

    def answer(model):
        ids = model.generate(**inputs, max_new_tokens=6)
        return model(ids).logits, tokenizer.decode(ids[0])

    assert "Paris" in compare(model, answer)


test_on_ranks = checks.as_test()


def test_the_benchmark_runs():
    results = parallel.run(argparse.Namespace(seconds=0.01, quick=True, only=None))
    reduction, model, training = (result for result in results if isinstance(result, Case))
    assert set(reduction.seconds) == {"opdeck", "gloo"} and model.speedup > 0
    assert model.figures["share of parameters"] < 0.8
    assert set(training.seconds) == {"opdeck", "stock"}
