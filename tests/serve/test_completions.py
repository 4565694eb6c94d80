"""What the `openai` client gets is what `generate` gives."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
import torch
import transformers
from serving import CHAT, END, byte_tokenizer, save_tiny, serving

import opdeck
from opdeck.inject.batching.requests import Limits

TOKENIZER = byte_tokenizer()
ONE_AT_A_TIME = Limits(max_batch=1, cache_tokens=1024)
COLOUR = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "is_dark": {"type": "boolean"}},
    "required": ["colour", "is_dark"],
    "additionalProperties": False,
}
RED = {"properties": {"in": {"const": "red"}}, "required": ["in"], "additionalProperties": False}
PAINT = {"type": "function", "function": {"name": "paint", "parameters": RED}}


@pytest.fixture(scope="module")
def model(llama):
    return opdeck.load_model(llama)


def ids_of(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def chat_ids(tokenizer=TOKENIZER, **options):
    text = tokenizer.apply_chat_template(
        CHAT, tokenize=False, add_generation_prompt=True, **options
    )
    return ids_of(text)


def generated(model, prompt, tokens=12, seed=0, **settings):
    ids = torch.tensor([prompt])
    torch.manual_seed(seed)
    output = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **settings
    )
    return output[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


def text_of(*arguments, **settings):
    return TOKENIZER.decode(generated(*arguments, **settings), skip_special_tokens=True)


def favouring(*texts):
    return {str(id): 100 for text in texts for id in ids_of(text)}


def test_a_chat_whole_and_streamed(server, model):
    expected, prompt = text_of(model, chat_ids()), len(chat_ids())
    whole = server.chat()
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict(), strict=True)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (prompt, 12)

    *chunks, last = server.chat(stream=True, stream_options={"include_usage": True})
    for chunk in (*chunks, last):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], prompt + 12)
    assert len({chunk.id for chunk in (*chunks, last)}) == 1


def test_a_stream_is_ascii_events_and_then_done(server):
    connection = server.begin(stream=True, temperature=0, logit_bias=favouring("é"))
    response = connection.getresponse()
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.read().decode("ascii").split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert not any("usage" in json.loads(event.removeprefix("data: ")) for event in events)
    connection.close()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", [str, ids_of])
def test_each_choice_of_each_prompt_has_its_own_seed(server, model, form, stream):
    prompts, sampling = ["A river", "Snow"], {"do_sample": True, "top_k": 0}
    expected = [text_of(model, ids_of(p), seed=7 + i, **sampling) for p in prompts for i in (0, 1)]
    assert len(set(expected)) == 4
    given = [form(prompt) for prompt in prompts]
    answer = server.complete(given, n=2, seed=7, temperature=openai.omit, stream=stream)
    texts = [""] * 4
    for chunk in answer if stream else [answer]:
        for choice in chunk.choices:
            texts[choice.index] += choice.text
    assert texts == expected
    assert stream or answer.usage.prompt_tokens == len("A riverSnow")


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.3}, {"top_p": 0.3}, {"top_k": 3}, {"min_p": 0.5}, {"repetition_penalty": 3}],
    ids=str,
)
def test_sampling_settings(server, model, settings):
    plain = {"do_sample": True, "top_k": 0, "seed": 1, "tokens": 40}
    floats = {name: value if name == "top_k" else float(value) for name, value in settings.items()}
    expected = text_of(model, ids_of("A river"), **{**plain, **floats})
    assert expected != text_of(model, ids_of("A river"), **plain)
    answer = server.complete(
        ids_of("A river"), max_tokens=40, temperature=None, seed=1, extra_body=settings
    )
    assert answer.choices[0].text == expected


def test_unset_settings_come_from_the_model(tmp_path):
    save_tiny(tmp_path)
    settings = transformers.GenerationConfig(do_sample=True, top_k=2, temperature=0.7, num_beams=3)
    settings.save_pretrained(tmp_path)
    model, ids = opdeck.load_model(tmp_path), ids_of("A river")
    with serving(tmp_path, limits=ONE_AT_A_TIME) as server:
        for asked in ({}, {"top_k": 0}):
            answer = server.complete(temperature=None, seed=3, extra_body=asked)
            assert answer.choices[0].text == text_of(model, ids, seed=3, num_beams=1, **asked)
        greedy = text_of(model, ids, do_sample=False, num_beams=1)
        assert server.complete(temperature=1e-30).choices[0].text == greedy
        server.model.defaults.do_sample = False
        assert server.complete(temperature=None).choices[0].text == greedy
        # Only the tokenizer names the end token.
        assert server.complete(logit_bias={str(END): 100}).choices[0].finish_reason == "stop"
        server.model.defaults.forced_eos_token_id = END  # as BART's has
        (cut_off,) = server.complete().choices
        assert (cut_off.text, cut_off.finish_reason) == (greedy, "length")


def test_clients_at_once_get_what_each_gets_alone(server, model):
    prompts = [f"{number} rivers " * (number + 1) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        with server.held():
            answers = [pool.submit(server.complete, prompt) for prompt in prompts]
            server.wait_for(waiting=8)
        texts = [answer.result().choices[0].text for answer in answers]
    assert texts == [text_of(model, ids_of(prompt)) for prompt in prompts]


def test_a_prefix_that_was_seen_is_counted(server):
    first, second = (server.complete("#" * 200 + ending).usage for ending in ("a" * 9, "b" * 9))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert 192 <= second.prompt_tokens_details.cached_tokens <= 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_and_the_work(server, stream):
    letters = {"logit_bias": favouring("abcdefgh"), "temperature": 1, "seed": 0}
    full = server.complete(**letters).choices[0].text
    stop = full[6:9]
    answer = server.complete(**letters, stop=["zz", stop], max_tokens=400, stream=stream)
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    assert "".join(choice.text for choice in choices) == full.partition(stop)[0]
    assert choices[-1].finish_reason == "stop"
    assert stream or answer.usage.completion_tokens == full.index(stop) + 3


@pytest.mark.parametrize("stop_strings", ['"', ['"', "<|start|>"]], ids=["string", "list"])
def test_the_stop_strings_of_the_generation_config(tmp_path, stop_strings):
    save_tiny(tmp_path)
    transformers.GenerationConfig(stop_strings=stop_strings).save_pretrained(tmp_path)
    sampled = {"logit_bias": favouring('abc"'), "temperature": 1, "seed": 0, "max_tokens": 60}
    with serving(tmp_path, limits=ONE_AT_A_TIME) as server:
        full = server.complete(**sampled, extra_body={"ignore_eos": True}).choices[0].text
        assert '"' in full
        for stop in (None, ["zz"]):
            (choice,) = server.complete(**sampled, stop=stop).choices
            assert (choice.text, choice.finish_reason) == (full.partition('"')[0], "stop")
        for stop in [stop_strings] if isinstance(stop_strings, str) else stop_strings:
            answer = server.chat(logit_bias=favouring(stop))
            assert (answer.choices[0].message.content, answer.usage.completion_tokens) == ("", 1)
        red = {"name": "red", "schema": {"type": "object", **RED}}
        schema = {"type": "json_schema", "json_schema": red}
        answer = server.chat(response_format=schema, max_tokens=300)
        assert json.loads(answer.choices[0].message.content) == {"in": "red"}


def test_the_end_token_and_what_holds_it_back(server):
    def ending(**extra):
        answer = server.chat(logit_bias={str(END): 100}, extra_body=extra)
        assert "<|end|>" not in answer.choices[0].message.content
        return answer.choices[0].finish_reason, answer.usage.completion_tokens

    assert ending() == ("stop", 1)
    assert ending(min_tokens=5) == ("stop", 6)
    assert ending(ignore_eos=True) == ("length", 12)


def test_the_number_of_tokens_by_default(server):
    endless = {"max_tokens": openai.omit, "extra_body": {"ignore_eos": True}}
    assert server.complete(**endless).usage.completion_tokens == 16
    assert server.chat(max_completion_tokens=3, **endless).usage.completion_tokens == 3
    assert (
        server.chat([{"role": "user", "content": "a" * 480}], **endless).usage.total_tokens == 512
    )


def test_penalties_count_the_answer_and_not_the_prompt(server, model):
    prompt = ids_of("ab" * 8)

    def penalize(ids, scores):
        counts = torch.bincount(ids[0, len(prompt) :], minlength=259)
        biased = scores.index_add(1, torch.tensor(ids_of("ab")), torch.full((1, 2), 4.0))
        return biased - 0.5 * (counts > 0) - 1.5 * counts

    bias = {str(id): 4 for id in ids_of("ab")}
    answer = server.complete(prompt, presence_penalty=0.5, frequency_penalty=1.5, logit_bias=bias)
    assert answer.choices[0].text == text_of(model, prompt, logits_processor=[penalize])


def test_log_probabilities(server, model):
    prompt = chat_ids()
    new = generated(model, prompt)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + new[:-1]])).logits[0, len(prompt) - 1 :]
    best = logits.log_softmax(-1).topk(3).values

    choice = server.chat(logprobs=True, top_logprobs=3).choices[0]
    entries = choice.logprobs.content
    tops = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in entries])
    torch.testing.assert_close(tops, best)
    assert [entry.logprob for entry in entries] == tops[:, 0].tolist()
    data = b"".join(bytes(entry.bytes) for entry in entries)
    assert data.decode(errors="replace") == choice.message.content

    parts = [c.choices[0].logprobs for c in server.chat(logprobs=True, top_logprobs=3, stream=True)]
    assert [entry for part in parts if part for entry in part.content] == entries

    plain = server.complete(prompt, logprobs=0).choices[0].logprobs
    assert plain.token_logprobs == tops[:, 0].tolist()
    assert plain.top_logprobs == [{entry.token: entry.logprob} for entry in entries]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", [str, ids_of])
def test_offsets_count_characters_from_the_start_of_the_prompt(server, form, stream):
    """The stop string holds each token's text back for a step."""
    asked = {"logprobs": 1, "logit_bias": favouring("a"), "max_tokens": 3, "stop": "ab"}
    answer = server.complete(form("Café"), stream=stream, **asked)
    parts = [chunk.choices[0].logprobs for chunk in (answer if stream else [answer])]
    pairs = [pair for part in parts for pair in zip(part.tokens, part.text_offset, strict=True)]
    assert pairs == [("a", 4), ("a", 5), ("a", 6)]


def test_template_options(server, model):
    answer = server.chat(extra_body={"chat_template_kwargs": {"brief": True}})
    assert answer.usage.prompt_tokens == len(chat_ids()) + len("Briefly:")
    assert answer.choices[0].message.content == text_of(model, chat_ids(brief=True))


def test_a_special_token_in_a_message_stays_text(server):
    typed, plain = ([{"role": "user", "content": text}] for text in ("<|end|>", "1234567"))
    assert server.chat(typed).usage.prompt_tokens == server.chat(plain).usage.prompt_tokens


def test_every_choice_follows_the_schema(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "colour", "schema": COLOUR}}
    answer = server.chat(response_format=wanted, n=3, temperature=1, seed=0, max_tokens=400)
    for choice in answer.choices:
        value = json.loads(choice.message.content)
        assert value["colour"] in ("red", "green") and isinstance(value["is_dark"], bool)
        assert choice.finish_reason == "stop"
    brief = server.chat(response_format={"type": "json_object"}, logit_bias=favouring("}"))
    assert json.loads(brief.choices[0].message.content) == {}


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client's, about its own message
def test_a_parsed_answer_can_be_sent_back(server):
    class Shade(pydantic.BaseModel):
        is_dark: bool

    answer = server.client.chat.completions.parse(
        model="tiny", messages=CHAT, temperature=0, response_format=Shade
    )
    message = answer.choices[0].message
    assert isinstance(message.parsed, Shade)
    plain = {"role": "assistant", "content": message.content}
    assert (
        server.chat([*CHAT, message, *CHAT]).choices == server.chat([*CHAT, plain, *CHAT]).choices
    )


def test_a_tool_call_whole_streamed_and_answered(server):
    no_spaces = {str(id): -100 for id in ids_of(" \n\t")}
    asked = {"tools": [PAINT], "max_tokens": None, "logit_bias": no_spaces}
    chat = [{"role": "user", "content": "Paint."}]
    demand = {"tool_choice": "required", "parallel_tool_calls": False}
    (choice,) = server.chat(chat, **asked, **demand).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "paint"
    assert json.loads(call.function.arguments) == {"in": "red"}

    with server.client.chat.completions.stream(
        model="tiny", messages=chat, temperature=0, **asked, **demand
    ) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert streamed.finish_reason == "tool_calls"
    assert streamed.message.tool_calls[0].function.arguments == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    for message in (choice.message, choice.message.model_dump()):
        answer = server.chat([*chat, message, result], tools=[PAINT], tool_choice="none")
        assert answer.choices[0].message.tool_calls is None


@pytest.mark.parametrize("stream", [False, True])
def test_beside_tools_a_reply_is_a_call_or_follows_the_format(server, stream):
    def reply(first):
        # The answer spells a call's opening, which must stay a part of it.
        schema = {"const": {"text": "a <tool_call> b"}}
        asked = {
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
            "logit_bias": {str(id): -100 for id in ids_of(" \n\t")} | favouring(first),
            "messages": [{"role": "user", "content": "Paint."}],
            "model": "tiny",
            "tools": [PAINT],
            "parallel_tool_calls": False,
            "temperature": 0,
        }
        if not stream:
            return server.client.chat.completions.create(**asked).choices[0]
        with server.client.chat.completions.stream(**asked) as events:
            return events.get_final_completion().choices[0]

    calling, answering = reply("<"), reply("{")
    assert (calling.finish_reason, answering.finish_reason) == ("tool_calls", "stop")
    assert json.loads(calling.message.tool_calls[0].function.arguments) == {"in": "red"}
    assert json.loads(answering.message.content) == {"text": "a <tool_call> b"}


def test_an_encoder_decoder(tmp_path):
    sizes = {"d_kv": 16, "d_ff": 96, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    save_tiny(tmp_path, "T5ForConditionalGeneration", **sizes)
    model = opdeck.load_model(tmp_path)
    expected = text_of(model, ids_of("A river"), seed=2, do_sample=True, top_k=0)
    with serving(tmp_path, limits=ONE_AT_A_TIME) as server:
        assert server.complete(temperature=1, seed=2).choices[0].text == expected != ""
        bias = {"logit_bias": favouring("abcdefgh"), "max_tokens": 40}
        plain, varied = (server.complete("a" * 60, **bias, frequency_penalty=p) for p in (0, 2))
        assert len(set(plain.choices[0].text)) < len(set(varied.choices[0].text))


def save_adapter(base, folder, **settings):
    import peft

    stock = transformers.AutoModelForCausalLM.from_pretrained(base)
    settings = {"target_modules": ["q_proj", "up_proj"], "init_lora_weights": False, **settings}
    adapted = peft.get_peft_model(stock, peft.LoraConfig(**settings)).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) / 10
    adapted.save_pretrained(folder)
    return adapted


def test_adapters_are_models_of_their_own(llama, model, tmp_path):
    folders = {"poet-1.5": tmp_path / "poet", "org/critic": tmp_path / "critic"}
    poet, critic = (save_adapter(llama, folder) for folder in folders.values())
    own = byte_tokenizer("{% for m in messages %}{{ m.content }}{% endfor %} Well,")
    own.save_pretrained(folders["org/critic"])
    expected = {
        "tiny": text_of(model, chat_ids()),
        "poet-1.5": text_of(poet, chat_ids()),
        "org/critic": text_of(critic, chat_ids(own)),
    }
    assert len(set(expected.values())) == 3
    adapters = {name: str(folder) for name, folder in folders.items()}
    with serving(llama, adapters=adapters, limits=ONE_AT_A_TIME) as server:
        assert [card.id for card in server.client.models.list()] == list(expected)
        for name in [*expected, "tiny"]:
            assert server.client.models.retrieve(name).id == name
            answer = server.chat(model=name)
            assert (answer.model, answer.choices[0].message.content) == (name, expected[name])


@pytest.mark.parametrize("settings", [{"init_lora_weights": "pissa"}, {"bias": "all"}], ids=str)
def test_an_adapter_that_changes_the_base_model_is_refused(settings, tmp_path):
    save_tiny(tmp_path / "base", attention_bias=True)
    save_adapter(tmp_path / "base", tmp_path / "adapter", **settings)
    with (
        pytest.raises(ValueError, match="changes the base model itself"),
        serving(tmp_path / "base", adapters={"a": str(tmp_path / "adapter")}),
    ):
        pass


def test_quantized_weights_and_a_narrow_cache(llama):
    model, prompt = opdeck.load_model(llama, quantize="int8"), ids_of("A river")
    with serving(llama, quantize="int8", kv_cache_dtype="int8", limits=ONE_AT_A_TIME) as server:
        answer = server.complete(logprobs=0).choices[0]

    def logprobs(dtype):
        options = {"output_logits": True, "return_dict_in_generate": True, "kv_cache_dtype": dtype}
        output = model.generate(torch.tensor([prompt]), max_new_tokens=12, **options)
        return [float(logits.log_softmax(-1).max()) for logits in output.logits]

    assert answer.logprobs.token_logprobs == logprobs("int8") != logprobs(None)
