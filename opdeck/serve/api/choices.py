"""Turns one sequence's tokens into an entry of `choices`, whole or as stream chunks."""

import abc
import json
from collections.abc import Collection, Iterable
from json.encoder import encode_basestring_ascii as quoted

from opdeck.inject.batching.requests import Request, Token, Update
from opdeck.serve.text import Detokenizer, Json, ToolCall, ToolParser

_MIN_LOGPROB = -9999.0  # JSON has no infinity, and this is what OpenAI gives


class Choice(abc.ABC):
    """Accumulates the tokens of one sequence.

    A stream calls `chunks` after each `take`, which returns and clears what has accumulated.
    Otherwise `whole` is called once, at the end.
    """

    def __init__(
        self, index: int, request: Request, text: Detokenizer, end_tokens: Collection[int]
    ) -> None:
        self.index, self.request = index, request
        self.tokens = self.cached_tokens = 0
        self.finish: str | None = None
        self._text, self._end_tokens = text, end_tokens
        self._pieces: list[str] = []
        self._scored: list[Token] = []

    def take(self, update: Update) -> None:
        token = update.token
        assert token is not None
        self.tokens += 1
        self.cached_tokens = update.cached_tokens
        text = ""
        if update.finish != "stop" or token.id not in self._end_tokens:
            text = self._text.push(token.id)
            if token.logprob is not None:
                self._score(token)
        if update.finish is not None:
            text += self._text.finish()
        self.finish = "stop" if self._text.is_stopped else update.finish
        self._add(text)

    def _score(self, token: Token) -> None:
        self._scored.append(token)

    def _add(self, text: str) -> None:
        if text:
            self._pieces.append(text)

    @abc.abstractmethod
    def chunks(self) -> Iterable[str]:
        """The stream chunks for what has accumulated, each as JSON text."""

    @abc.abstractmethod
    def whole(self) -> Json: ...


class TextChoice(Choice):
    """A plain completion. `start` is the prompt's length, from which `text_offset` counts."""

    def __init__(
        self,
        index: int,
        request: Request,
        text: Detokenizer,
        end_tokens: Collection[int],
        uncut_text: Detokenizer,
        start: int,
    ) -> None:
        super().__init__(index, request, text, end_tokens)
        self._uncut_text = uncut_text  # it holds nothing back for a stop string
        self._offsets: list[int] = []
        self._end = start

    def _score(self, token: Token) -> None:
        super()._score(token)
        self._offsets.append(self._end)
        self._end += len(self._uncut_text.push(token.id))

    def chunks(self) -> Iterable[str]:
        if self._scored or self.finish is not None:
            chunk = _json(self.whole())
        elif self._pieces:
            text = quoted("".join(self._pieces))
            chunk = f'{{"index":{self.index},"text":{text},"logprobs":null,"finish_reason":null}}'
        else:
            return ()
        self._pieces.clear()
        self._scored.clear()
        self._offsets.clear()
        return (chunk,)

    def whole(self) -> Json:
        logprobs = None if self.request.top_logprobs is None else self._logprobs()
        content = {"index": self.index, "text": "".join(self._pieces), "logprobs": logprobs}
        return {**content, "finish_reason": self.finish}

    def _logprobs(self) -> Json:
        name, tokens = self._text.token_text, self._scored
        return {
            "tokens": [name(token.id) for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            # These hold the chosen token too, even if it is not among the likeliest.
            "top_logprobs": [
                {name(id): _finite(value) for id, value in (*token.top, token[:2])}
                for token in tokens
            ],
            "text_offset": self._offsets,
        }


class ChatChoice(Choice):
    def __init__(
        self,
        index: int,
        request: Request,
        text: Detokenizer,
        end_tokens: Collection[int],
        parser: ToolParser | None,
    ) -> None:
        super().__init__(index, request, text, end_tokens)
        self._parser = parser
        self._calls: list[ToolCall] = []
        self._has_called = self._has_begun = False

    def _add(self, text: str) -> None:
        if self._parser is None:
            return super()._add(text)
        parts = self._parser.push(text)
        if self.finish is not None:
            parts += self._parser.finish()
        for part in parts:
            if isinstance(part, str):
                self._pieces.append(part)
            else:
                self._calls.append(part)
                self._has_called = True
        if self._has_called and self.finish == "stop":
            self.finish = "tool_calls"

    def chunks(self) -> Iterable[str]:
        chunks = []
        if not self._has_begun:
            self._has_begun = True
            chunks.append(self._chunk('{"role":"assistant","content":""}'))
        if self._pieces or self._scored:
            delta = f'{{"content":{quoted("".join(self._pieces))}}}'
            chunks.append(self._chunk(delta, _json(self._logprobs()) if self._scored else "null"))
            self._pieces.clear()
            self._scored.clear()
        if self._calls:
            calls = [{"index": call.index, **_call(call)} for call in self._calls]
            chunks.append(self._chunk(_json({"tool_calls": calls})))
            self._calls.clear()
        if self.finish is not None:
            chunks.append(self._chunk("{}", finish=quoted(self.finish)))
        return chunks

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": "".join(self._pieces), "refusal": None}
        if self._calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_call(call) for call in self._calls]
        logprobs = None if self.request.top_logprobs is None else self._logprobs()
        content = {"index": self.index, "message": message, "logprobs": logprobs}
        return {**content, "finish_reason": self.finish}

    def _chunk(self, delta: str, logprobs: str = "null", finish: str = "null") -> str:
        return (
            f'{{"index":{self.index},"delta":{delta},"logprobs":{logprobs},'
            f'"finish_reason":{finish}}}'
        )

    def _logprobs(self) -> Json:
        content = [
            {
                **self._entry(token.id, token.logprob),
                "top_logprobs": [self._entry(*each) for each in token.top],
            }
            for token in self._scored
        ]
        return {"content": content, "refusal": None}

    def _entry(self, id: int, logprob: float | None) -> Json:
        name, data = self._text.token_text(id), self._text.token_bytes(id)
        return {"token": name, "logprob": _finite(logprob), "bytes": list(data)}


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _MIN_LOGPROB else _MIN_LOGPROB


def _json(value: Json) -> str:
    """In ASCII, since some clients split a stream's lines at Unicode's separators too."""
    return json.dumps(value, separators=(",", ":"))
