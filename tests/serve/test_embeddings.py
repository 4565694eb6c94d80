"""`/v1/embeddings` gives the vectors of sentence-transformers."""

import json

import openai
import pytest
import torch
from serving import byte_tokenizer, save_tiny, serving

from opdeck.inject.batching.requests import Limits
from opdeck.integrations.sentence_transformers.recipe import read_recipe

TEXTS = ["A River carries more than water towards the sea.", "Snow", "Ice floats.", "é"]
POOLINGS = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
SWITCHES = {f"pooling_mode_{name}": True for name in ("mean_tokens", "cls_token", "lasttoken")}


def write_recipe(folder, modules=("Pooling",), pooling=None, encoder=None, general=None):
    paths = ["", *(f"{number}_{kind}" for number, kind in enumerate(modules, 1))]
    files = {
        "modules.json": [
            {
                "idx": i,
                "name": str(i),
                "path": paths[i],
                "type": f"sentence_transformers.models.{k}",
            }
            for i, k in enumerate(["Transformer", *modules])
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 64, **(pooling or {})},
        "sentence_bert_config.json": encoder or {},
        "config_sentence_transformers.json": general or {},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


def vectors(server, given=TEXTS, **parameters):
    answer = server.client.embeddings.create(model="tiny", input=given, **parameters)
    assert [item.index for item in answer.data] == list(range(len(answer.data)))
    return torch.tensor([item.embedding for item in answer.data])


@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [
        ("BertForMaskedLM", None),
        ("BertModel", {"pooling": {"pooling_mode": POOLINGS}}),
        (
            "RobertaModel",
            {
                "modules": ("Pooling", "Normalize"),
                "pooling": SWITCHES,
                "encoder": {"max_seq_length": 99, "do_lower_case": True},
                "general": {
                    "prompts": {"q": "Q: "},
                    "default_prompt_name": "q",
                    "truncate_dim": 150,
                },
            },
        ),
        ("LlamaForCausalLM", {"pooling": {"pooling_mode": "lasttoken"}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_files_are_followed(architecture, recipe, tmp_path):
    from sentence_transformers import SentenceTransformer

    save_tiny(tmp_path, architecture)
    if recipe:
        write_recipe(tmp_path, **recipe)
    (tmp_path / "chat_template.jinja").unlink()  # an encoder has none
    stock = SentenceTransformer(str(tmp_path), device="cpu")
    with serving(tmp_path) as server:
        assert server.model.context == stock.max_seq_length
        torch.testing.assert_close(vectors(server), stock.encode(TEXTS, convert_to_tensor=True))
    # The installed release writes its files in another form.
    stock.save(str(tmp_path / "again"), create_model_card=False)
    assert read_recipe(str(tmp_path / "again")).poolings == server.model.recipe.poolings


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"modules": ("Pooling", "Dense")}, "the modules Transformer, Pooling, Dense"),
        ({"pooling": {"pooling_mode": "median"}}, "the pooling median"),
        ({"encoder": {"transformer_task": "fill-mask"}}, "transformer_task='fill-mask'"),
        (
            {
                "pooling": {"include_prompt": False},
                "general": {"prompts": {"q": "Q: "}, "default_prompt_name": "q"},
            },
            "a default prompt",
        ),
    ],
)
def test_what_would_give_other_vectors_is_refused(recipe, message, tmp_path):
    write_recipe(tmp_path, **recipe)
    with pytest.raises(ValueError, match=message):
        read_recipe(str(tmp_path))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("bert"), "BertModel")
    with serving(folder, limits=Limits(max_batch=3, context=60), max_queue=5) as running:
        yield running


def test_every_form_of_input_and_output(encoder):
    expected, ids = vectors(encoder), byte_tokenizer()(TEXTS).input_ids
    assert torch.equal(vectors(encoder, encoding_format="float"), expected)
    assert torch.equal(vectors(encoder, ids, dimensions=64), expected)
    for alone in (TEXTS[1], ids[1]):
        torch.testing.assert_close(vectors(encoder, alone), expected[1:2])
    usage = encoder.client.embeddings.create(model="tiny", input=TEXTS).usage
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))


@pytest.mark.parametrize(
    ("given", "param", "code"),
    [
        ({"input": "a" * 61}, "input", "context_length_exceeded"),
        ({"input": "a" * 10**6}, "input", "context_length_exceeded"),
        ({"input": ["a", ""]}, "input", None),
        ({"input": [259]}, "input", None),
        ({"dimensions": 8}, "dimensions", "unsupported_parameter"),
        ({"encoding_format": "int8"}, "encoding_format", None),
    ],
    ids=range(6),
)
def test_refusals(encoder, given, param, code):
    with pytest.raises(openai.BadRequestError) as refusal:
        vectors(encoder, extra_body=given)
    assert (refusal.value.param, refusal.value.code) == (param, code)


def test_an_encoder_has_a_queue_and_does_not_generate(encoder):
    assert len(vectors(encoder, ["a"] * 8)) == 8
    with pytest.raises(openai.RateLimitError):
        vectors(encoder, ["a"] * 9)
    with pytest.raises(openai.BadRequestError, match="does not generate"):
        encoder.chat()


def test_a_text_that_fails_spares_the_rest_of_its_batch(encoder, monkeypatch):
    with encoder.held():
        connections = [encoder.connect() for _ in range(2)]
        monkeypatch.setattr("opdeck.serve.api.embeddings.check_tokens", lambda *_: None)
        for connection, id in zip(connections, (5, 259), strict=True):
            body = json.dumps({"model": "tiny", "input": [id]})
            connection.request("POST", "/v1/embeddings", body, {"content-type": "application/json"})
        encoder.wait_for(waiting=2)
    assert [connection.getresponse().status for connection in connections] == [200, 500]
    for connection in connections:
        connection.close()
