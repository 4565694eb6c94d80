import json
import re

import pytest

from opdeck.serve.text import Detokenizer, Grammars, ToolCall, Tools

CITY = {"$ref": "#/$defs/city"}
PARAMETERS = {"type": "object", "properties": {"city": CITY}, "required": ["city"]}
PARAMETERS |= {"additionalProperties": False, "$defs": {"city": {"enum": ["Rome", "</tool_call>"]}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "time"}},
]
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
NAMED = {"type": "function", "function": {"name": "weather"}}
FITTING = [("weather", {"city": "Rome"}), ("weather", {"city": "</tool_call>"}), ("time", {})]
ROME = '{"name": "weather", "arguments": {"city": "Rome"}}'
TIME = '{"name": "time", "arguments": {}}'

NAME, ARGUMENTS = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
EACH = "{% for key, value in call.function.arguments.items() %}"
# How a template writes a call, and a reply with two calls.
FORMATS = {
    "tags": (
        "<tool_call>\n{{ call.function | tojson }}\n</tool_call>",
        f"<tool_call>\n{ROME}\n</tool_call>\n<tool_call>{TIME}</tool_call>",
    ),
    "bare": (
        f'{{{{ "{{" }}}}"name": "{NAME}", "parameters": {ARGUMENTS}}}',
        f" {ROME}; {TIME}".replace("arguments", "parameters"),
    ),
    "list": ("[CALLS] [{{ call.function | tojson }}]", f"[CALLS] [{ROME}, {TIME}]"),
    "divided": (
        f"[CALLS]{NAME}[ARGS]{ARGUMENTS}",
        '[CALLS]weather[ARGS]{"city": "Rome"}[CALLS]time[ARGS]{}',
    ),
    "numbered": (
        f"[CALLS]{NAME}<think>{{{{ call.id }}}}[ARGS]{ARGUMENTS}",
        '[CALLS]weather<think>abcdefghi[ARGS]{"city": "Rome"}[CALLS]time[ARGS]{}',
    ),
    "ignored": ("", f"<tool_call>{ROME}</tool_call><tool_call>{TIME}</tool_call>"),
    "xml": (
        f"<tool_call><function={NAME}>{EACH}<parameter={{{{ key }}}}>\n{{{{ value }}}}\n"
        "</parameter>{% endfor %}</function></tool_call>",
        "<tool_call>\n<function=weather>\n<parameter=city>\nRome\n</parameter>\n</function>\n"
        "</tool_call>\n<tool_call><function=time></function></tool_call>",
    ),
    "keyed": (
        f"<tool_call>{NAME}{EACH}<key>{{{{ key }}}}</key>\n<value>{{{{ value }}}}</value>"
        "{% endfor %}</tool_call>",
        "<tool_call>weather\n<key>city</key><value>Rome</value>\n</tool_call>"
        "<tool_call>time</tool_call>",
    ),
    "sectioned": (
        f'{{{{ "<calls>" if loop.first }}}}<call name="{NAME}">{EACH}<arg name="{{{{ key }}}}">'
        '{{ value }}</arg>{% endfor %}</call>{{ "</calls>" if loop.last }}',
        '<calls><call name="weather"><arg name="city">Rome</arg></call>\n'
        '<call name="time"></call></calls>',
    ),
    "python": (
        f"[CALLS][{NAME}({EACH}{{{{ key }}}}={{{{ value | tojson }}}}{{{{ ',' if not loop.last }}}}"
        "{% endfor %})][ARGS]",
        '[CALLS][weather(city="Rome"), time()][ARGS]',
    ),
}
JSON_FORMATS = ["tags", "bare", "list", "divided", "numbered", "ignored"]


def tools_for(tokenizer):
    return Tools(tokenizer, Grammars(tokenizer, len(tokenizer) + 40, [tokenizer.eos_token_id]))


def parse(tokenizer, use, reply):
    """The content, and each call's name and arguments."""
    ids = tokenizer.encode(reply) if isinstance(reply, str) else reply
    detokenizer, parser = Detokenizer(tokenizer, shown=use.shown), use.parser()
    parts = [part for id in ids for part in parser.push(detokenizer.push(id))] + parser.finish()
    calls = [part for part in parts if isinstance(part, ToolCall)]
    assert [call.index for call in calls] == list(range(len({call.id for call in calls})))
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", call.id) for call in calls)
    content = "".join(part for part in parts if isinstance(part, str))
    return content, [(call.name, json.loads(call.arguments.encode())) for call in calls]


@pytest.mark.parametrize("name", [*JSON_FORMATS, "xml", "keyed", "sectioned"])
def test_a_models_own_format_is_recognized(make_tokenizer, name):
    call, reply = FORMATS[name]
    tokenizer = make_tokenizer(call=call)
    tools, both = tools_for(tokenizer), [FITTING[0], FITTING[2]]
    use = tools.prepare(TOOLS)
    assert use.constraint is None and use.tools == TOOLS
    assert parse(tokenizer, use, reply) == ("", both)
    assert parse(tokenizer, tools.prepare(TOOLS, "auto", False), reply) == ("", both[:1])
    if name != "bare":
        assert parse(tokenizer, use, f"Let me see.\n\n{reply}") == ("Let me see.", both)
    for text in ("  hello {a} <tool \n", '{"name": "Ann"}', "[1]", "\n"):
        assert parse(tokenizer, use, text) == (text, [])
    cut = "Well: " * (name != "bare") + reply[: reply.index("Rome") + 2]
    assert parse(tokenizer, use, cut) == (cut, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "    if a < b:\n\n", "    if a < b:\n\n"),
        ({"type": "string"}, "12", "12"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": "integer"}, "12", 12),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, {"a": null}]', [1, {"a": None}]),
        ({"type": "array"}, "['a']", ["a"]),
        ({}, "1, 2", "1, 2"),
    ],
)
def test_a_value_between_tags_has_its_schemas_type(make_tokenizer, schema, text, value):
    tokenizer = make_tokenizer(call=FORMATS["xml"][0])
    parameters = {"properties": {"a": schema}, "$defs": {"code": {"enum": ["12"]}}}
    use = tools_for(tokenizer).prepare(taking(parameters))
    reply = f"<tool_call><function=f><parameter=a>\n{text}\n</parameter></function></tool_call>"
    assert parse(tokenizer, use, reply) == ("", [("f", {"a": value})])


def test_an_unknown_format_needs_a_response_template(make_tokenizer, generate):
    call, reply = FORMATS["python"]
    tokenizer = make_tokenizer(call=call)
    with pytest.raises(ValueError, match="cannot read this model's"):
        tools_for(tokenizer).prepare(TOOLS, "auto")
    use = tools_for(tokenizer).prepare(TOOLS, NAMED)
    assert parse(tokenizer, use, generate(tokenizer, use.constraint))[1][0] in FITTING[:2]

    field = {"open": "[CALLS]", "close": "[ARGS]", "content": "python-call-list"}
    function = {"name": "{name}", "arguments": "{arguments}"}
    field |= {"transform_each": True, "transform": {"type": "function", "function": function}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": field}}
    use = tools_for(tokenizer).prepare(TOOLS, "auto")
    assert parse(tokenizer, use, reply + "Done.") == ("Done.", [FITTING[0], FITTING[2]])
    with pytest.raises(ValueError, match="cannot enforce strict"):
        tools_for(tokenizer).prepare(STRICT, "auto")


def test_a_response_template_reads_a_name_with_a_hyphen(make_tokenizer):
    call = f"<|tool_call>call:{NAME}{{{{ '{{' }}}}{EACH}{{{{ key }}}}:{{{{ value | tojson }}}}"
    tokenizer = make_tokenizer(call=call + "{{ ',' if not loop.last }}{% endfor %}}<tool_call|>")
    use = tools_for(tokenizer).prepare([{"function": {"name": "get-time"}}])
    reply = "<|tool_call>call:get-time{zone:1}<tool_call|>"
    assert parse(tokenizer, use, reply) == ("", [("get-time", {"zone": 1})])


def test_a_format_must_serve_for_several_calls(make_tokenizer):
    tokenizer = make_tokenizer(call=f"[CALLS]{NAME}:{{{{ loop.index }}}}[ARGS]{ARGUMENTS}")
    with pytest.raises(ValueError, match="cannot read this model's"):
        tools_for(tokenizer).prepare(TOOLS)


@pytest.mark.parametrize(
    "body",
    [
        "{'name': 'time'}",
        '{"name": "unknown", "arguments": {}}',
        '{"name": ["time"], "arguments": {}}',
        '{"name": "time", "arguments": [1]}',
        '{"name": "time", "arguments": {"a": NaN}}',
        '{"name": "weather", "city": "Rome"}',
        "[]",
        "7",
        pytest.param("[" * 3000, id="deep"),
    ],
)
def test_a_malformed_call_is_content(make_tokenizer, body):
    tokenizer, bad = make_tokenizer(), f"<tool_call>{body}</tool_call>"
    use = tools_for(tokenizer).prepare(TOOLS)
    assert parse(tokenizer, use, f"a {bad} b") == (f"a {bad} b", [])
    assert parse(tokenizer, use, f"{bad}<tool_call>{TIME}</tool_call>") == (bad, [FITTING[2]])


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"arguments": {"a": "</tool_call>"}, "name": "time"}</tool_call>', {"a": "</tool_call>"}),
        (r'{"name": "time", "arguments": "{\"a\": 1}"}</tool', {"a": 1}),
        (r'{"name": "time", "arguments": {"a": "\ud800é"}}', {"a": "\ud800é"}),
        ('{"name": "time"}', {}),
    ],
)
def test_a_call_may_stray_from_the_example(make_tokenizer, body, arguments):
    tokenizer = make_tokenizer()
    use = tools_for(tokenizer).prepare(TOOLS)
    assert parse(tokenizer, use, f"<tool_call>{body}") == ("", [("time", arguments)])


def test_content_is_not_held_back(make_tokenizer):
    parser = tools_for(make_tokenizer()).prepare(TOOLS).parser()
    pushed = [parser.push(text) for text in ("hello", " <to", "p>", "<tool_call>")]
    assert pushed == [["hello"], [], [" <top>"], []]


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize("name", JSON_FORMATS)
def test_a_required_call_fits_its_schema(make_tokenizer, generate, kind, name):
    tokenizer = make_tokenizer(kind, call=FORMATS[name][0])
    tools = tools_for(tokenizer)
    for choice, fitting in (("required", FITTING), (NAMED, FITTING[:2])):
        use = tools.prepare(TOOLS, choice, True)
        for seed in range(3):
            ids = generate(tokenizer, use.constraint, "hello", seed)
            content, calls = parse(tokenizer, use, ids)
            assert not content and calls and all(call in fitting for call in calls)


@pytest.mark.parametrize(
    ("name", "wish"),
    [
        ("tags", f"<tool_call>\n{ROME}\n</tool_call>\n<tool_call>\n{TIME}\n</tool_call>"),
        ("list", FORMATS["list"][1]),
        ("divided", FORMATS["divided"][1]),
    ],
)
def test_a_second_call_needs_parallel_calls(make_tokenizer, generate, name, wish):
    tokenizer = make_tokenizer(call=FORMATS[name][0])
    for is_parallel in (True, False):
        use = tools_for(tokenizer).prepare(TOOLS, "required", is_parallel)
        text = tokenizer.decode(generate(tokenizer, use.constraint, wish))
        assert (text == wish) == ("time" in text) == is_parallel


@pytest.mark.parametrize("name", JSON_FORMATS)
def test_a_strict_tool_is_free_to_skip_but_not_to_misuse(make_tokenizer, generate, name):
    call, reply = FORMATS[name]
    tokenizer = make_tokenizer(call=call)
    use = tools_for(tokenizer).prepare(STRICT, "auto")
    text = "<think>hello</think> {world}"
    assert parse(tokenizer, use, generate(tokenizer, use.constraint, text)) == (text, [])
    wish = reply.replace("Rome", "Oslo")
    content, calls = parse(tokenizer, use, generate(tokenizer, use.constraint, wish))
    assert not content and calls[0] in FITTING[:2]


def test_a_strict_call_may_begin_inside_a_token(make_tokenizer, generate):
    tokenizer = make_tokenizer(call="<call>{{ call.function | tojson }}</call>")
    use = tools_for(tokenizer).prepare(STRICT, "auto")
    wish = f"Use <call>. <call>{ROME}</call>".replace("Rome", "Oslo")
    assert {">.", ">{"} <= set(tokenizer.tokenize(wish))
    content, calls = parse(tokenizer, use, generate(tokenizer, use.constraint, wish))
    assert content == "Use <call>. " and calls[0] in FITTING[:2]


@pytest.mark.parametrize("arguments", [(TOOLS, "none"), (None, None), ([], "auto")])
def test_without_tools_all_is_content(make_tokenizer, arguments):
    tokenizer, reply = make_tokenizer(), FORMATS["tags"][1]
    use = tools_for(tokenizer).prepare(*arguments)
    assert (use.tools, use.constraint, parse(tokenizer, use, reply)) == (None, None, (reply, []))


def taking(parameters):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


@pytest.mark.parametrize(
    ("tools", "choice", "error"),
    [
        (None, "required", "no tools"),
        (TOOLS[1:], NAMED, "not among the tools"),
        (TOOLS, "any", "tool_choice must be"),
        (taking({"type": "string"}), "required", "type 'object'"),
        (taking({"propertyNames": {"maxLength": 2}}), "required", "propertyNames"),
        ([{"function": {"name": 'a"b'}}], "auto", "letters, digits"),
    ],
)
def test_bad_choices_are_refused(make_tokenizer, tools, choice, error):
    with pytest.raises(ValueError, match=error):
        tools_for(make_tokenizer()).prepare(tools, choice)
