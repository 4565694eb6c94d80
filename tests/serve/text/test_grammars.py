import json
import re

import pytest
import torch

from opdeck.serve.text import Detokenizer, Grammars

TEXTS = ["<|end|>", "<b> <s>", " 日本🙂▁", "<tool_call>"]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "minItems": 1, "maxItems": 3},
        "text": {"enum": TEXTS},
    },
    "required": ["name", "sizes", "text"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": 3, "maximum": 12}},
}


def grammars_for(tokenizer, size=None):
    return Grammars(tokenizer, size or len(tokenizer) + 40, [tokenizer.eos_token_id])


def text_of(tokenizer, ids):
    return "".join(map(Detokenizer(tokenizer).push, ids))


def test_random_scores_give_what_the_schema_asks(make_tokenizer, generate, kind):
    tokenizer = make_tokenizer(kind)
    if kind in ("unigram", "wordpiece"):
        with pytest.raises(ValueError, match="cannot write every byte"):
            grammars_for(tokenizer).json_schema(SCHEMA)
        return
    constraint = grammars_for(tokenizer).json_schema(SCHEMA)
    for seed in range(8):
        ids = generate(tokenizer, constraint, seed=seed)
        value = json.loads(text_of(tokenizer, ids))
        assert max(ids) < len(tokenizer) and list(value) == SCHEMA["required"]
        assert len(value["name"]) <= 5 and value["text"] in TEXTS
        assert 1 <= len(value["sizes"]) <= 3 and set(value["sizes"]) <= set(range(3, 13))


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece", "llama-Q8_0.gguf"])
@pytest.mark.parametrize("text", TEXTS)
def test_a_constant_may_spell_a_token(make_tokenizer, generate, kind, text):
    tokenizer = make_tokenizer(kind)
    ids = generate(tokenizer, grammars_for(tokenizer).json_schema({"const": text}))
    assert json.loads(text_of(tokenizer, ids)) == text


def test_any_object_may_be_written_and_nothing_else(make_tokenizer, generate):
    tokenizer = make_tokenizer()
    constraint = grammars_for(tokenizer).json_object()
    wish = json.dumps({"a": [1.5, None, {"b": "日本\n"}]}, indent=2, ensure_ascii=False)
    assert text_of(tokenizer, generate(tokenizer, constraint, wish)) == wish
    closing = tokenizer.convert_tokens_to_ids(["{", "}"])
    assert text_of(tokenizer, generate(tokenizer, constraint, "[1]", favoured=closing)) == "{}"


def test_white_space_cannot_run_on(make_tokenizer, generate):
    tokenizer = make_tokenizer()
    spaces = tokenizer.convert_tokens_to_ids(["Ġ", "Ċ", "ĉ", "č"])
    ids = generate(tokenizer, grammars_for(tokenizer).json_schema(SCHEMA), favoured=spaces)
    assert max(map(len, re.findall(r"\s+", text_of(tokenizer, ids)))) == 40


def test_every_end_token_ends_it_and_scores_may_be_fewer_than_tokens(make_tokenizer):
    tokenizer = make_tokenizer()
    ends, size = tokenizer.convert_tokens_to_ids(["</s>", "<|end|>"]), len(tokenizer) - 2
    processor = Grammars(tokenizer, size, ends).json_schema({"const": 7})()
    ids, scores = tokenizer.encode("7"), torch.ones(1, size, dtype=torch.bfloat16)
    for length, allowed in ((1, ids[1:]), (2, ends)):
        masked = processor(torch.tensor([ids[:length]]), scores)
        assert masked[0].isfinite().nonzero()[:, 0].tolist() == allowed
        assert masked.dtype == scores.dtype and scores.eq(1).all()


def test_a_token_that_breaks_the_schema_is_an_error(make_tokenizer):
    tokenizer = make_tokenizer()
    processor, ids = grammars_for(tokenizer).json_object()(), torch.tensor([tokenizer.encode("7")])
    processor(ids[:, :1], torch.ones(1, len(tokenizer)))
    with pytest.raises(ValueError, match="cannot be enforced"):
        processor(ids, torch.ones(1, len(tokenizer)))


CHAIN = {str(index): {"items": {"$ref": f"#/$defs/{index + 1}"}} for index in range(3000)}
RELATIVE_CHAIN = {str(index): {"$id": f"{index}/", "$ref": "next"} for index in range(3000)}
PATTERN_CHAIN = {str(at): {"pattern": f"a{at}", "$ref": f"#/$defs/{at + 1}"} for at in range(30)}


def choices(count):
    return {"anyOf": [{"required": [f"key{count}_{index}"]} for index in range(6)]}


@pytest.mark.parametrize(
    ("schema", "error"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"properties": {"a": {"not": {"const": 1}}}}, '"not"'),
        ({"type": "string", "format": "colour"}, "colour"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"not": {}, "x-guidance": {"lenient": True}}, "x-guidance"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"$ref": "#"}, "cannot be enforced"),
        ({"const": "\ud800"}, "lone surrogate"),
        ({"enum": list(range(50_000))}, "longer than"),
        ({"allOf": [choices(count) for count in range(12)]}, "too large"),
        ({"$defs": CHAIN, "$ref": "#/$defs/0"}, "too many definitions"),
        ({"$defs": RELATIVE_CHAIN}, "too many definitions"),
        ({"required": list(map(str, range(20_000)))}, "1000 different entries in required"),
        ({"properties": dict.fromkeys(map(str, range(9000)), True)}, "entries in properties"),
        ({"patternProperties": {f"^{key}$": {} for key in range(99)}}, "patternProperties"),
        ({"allOf": [{"pattern": f"a{index}"} for index in range(30)]}, "too many patterns"),
        ({"$defs": PATTERN_CHAIN, "$ref": "#/$defs/0"}, "too many patterns"),
        ({"pattern": "(?i)" + r"\p{Any}" * 2000}, "patterns are too long"),
        ([], "must be an object"),
    ],
)
def test_what_cannot_be_enforced_is_refused(make_tokenizer, schema, error):
    with pytest.raises(ValueError, match=error):
        grammars_for(make_tokenizer()).json_schema(schema)


def test_patterns_may_be_many_if_few_meet(make_tokenizer, generate):
    tokenizer = make_tokenizer()
    items = [{"type": "string", "pattern": f"^(a|b){index}$"} for index in range(30)]
    items.append({"type": "string", "allOf": [{"pattern": "^[a-c]$"}, {"pattern": "^[c-e]$"}]})
    schema = {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    ids = generate(tokenizer, grammars_for(tokenizer).json_schema(schema))
    *numbered, last = json.loads(text_of(tokenizer, ids))
    assert ([int(text[1:]) for text in numbered], last) == (list(range(30)), "c")


def test_a_reference_reads_no_file(make_tokenizer, tmp_path):
    path = tmp_path / "schema.json"
    path.write_text('{"type": "integer"}')
    with pytest.raises(ValueError, match="does not fetch"):
        grammars_for(make_tokenizer()).json_schema({"$ref": path.as_uri()})
