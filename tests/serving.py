"""Small models with a tokenizer, and a real server for them in the test's own process."""

import contextlib
import http.client
import json
import queue
import threading
import time

import openai
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from opdeck.serve.options import Options
from opdeck.serve.server import Server

END = 2
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{{ 'Briefly:' if brief }}{% endif %}"
)
CHAT = [{"role": "user", "content": "What does a river carry?"}]
_SIZES = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}


def byte_tokenizer(template=TEMPLATE):
    specials = ["<|pad|>", "<|start|>", "<|end|>"]
    pieces = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<|pad|>", eos_token="<|end|>", chat_template=template
    )


def save_tiny(folder, architecture="LlamaForCausalLM", **settings):
    kind = getattr(transformers, architecture)
    usual = {"num_attention_heads": 4, "max_position_embeddings": 512, "initializer_range": 0.1}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": END}
    torch.manual_seed(0)
    model = kind(kind.config_class(**{**_SIZES, **usual, **tokens, **settings})).eval()
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Running:
    """`ended` gets None, or the error with which the server has ended."""

    def __init__(self, options):
        self.server = Server(options)
        self.port = int(self.server.url.rpartition(":")[2])
        self.client = self.client_with(options.api_key or "none")
        self.model, self.ended = None, queue.Queue()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def _run(self):
        try:
            self.ended.put(self.server.run(lambda model: setattr(self, "model", model)))
        except Exception as error:
            self.ended.put(error)

    def client_with(self, key):
        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"{self.server.url}/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct)

    def chat(self, messages=CHAT, **parameters):
        given = {"model": "tiny", "max_tokens": 12, "temperature": 0, **parameters}
        return self.client.chat.completions.create(messages=messages, **given)

    def complete(self, prompt="A river", **parameters):
        given = {"model": "tiny", "max_tokens": 12, "temperature": 0, **parameters}
        return self.client.completions.create(prompt=prompt, **given)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def begin(self, **body):
        """Sends a plain completion, and gives its connection without reading from it."""
        given = json.dumps({"model": "tiny", "prompt": "A river", "ignore_eos": True, **body})
        connection = self.connect()
        connection.request("POST", "/v1/completions", given, {"Content-Type": "application/json"})
        return connection

    def ask(self, method, path, body=None, **headers):
        """The status, the JSON and the headers."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, path, body, {"content-type": "application/json", **headers})
            response = connection.getresponse()
            return response.status, json.load(response), response.headers

    def health(self):
        return self.ask("GET", "/health")[1]

    def wait_for(self, **counts):
        wait_until(lambda: counts.items() <= self.health().items())

    @contextlib.contextmanager
    def held(self):
        """Meanwhile the model takes and cancels requests, but computes nothing."""
        self.model.engine.step = lambda: time.sleep(0.002) or []
        try:
            yield
        finally:
            del self.model.engine.step


@contextlib.contextmanager
def serving(folder, **options):
    running = Running(Options(str(folder), "tiny", port=0, **options))
    try:
        wait_until(lambda: running.model or not running.thread.is_alive())
        if running.model is None:
            raise running.ended.get()
        yield running
    finally:
        running.client.close()
        running.server.stop()
        running.thread.join(60)
        assert not running.thread.is_alive()
