"""Answers `/v1/chat/completions` and `/v1/completions`, whole or as server-sent events.

An error in the middle of a stream is that stream's last event. Log-probabilities include a stop
string's tokens, but not the EOS token. `min_tokens` holds back the EOS token, but not a stop
string. `usage.prompt_tokens_details.cached_tokens` counts the prompt's tokens that the prefix cache
supplied.
"""

import json
import secrets
import time

from pydantic_core import to_json

from opdeck.inject.batching.requests import Request, Update
from opdeck.serve.loading import Generator
from opdeck.serve.model_thread import Job

from .bodies import ChatBody, CompletionBody
from .choices import Choice
from .exchange import Writer
from .planning import check_combination, plan
from .state import State


async def complete(
    state: State, model: Generator, body: ChatBody | CompletionBody, writer: Writer
) -> None:
    check_combination(body)
    prompts = len(body.prompt) if isinstance(body, CompletionBody) else 1
    with state.reserve(prompts * body.n):
        choices = await state.run_in_worker(lambda: plan(model, body))
        job = state.thread.open([choice.request for choice in choices])
        try:
            completion = _Completion(state, job, body, choices)
            await (completion.stream(writer) if body.stream else completion.send_whole(writer))
        finally:
            state.thread.close(job)


class _Completion:
    def __init__(
        self,
        state: State,
        job: Job[Request, Update],
        body: ChatBody | CompletionBody,
        choices: list[Choice],
    ) -> None:
        self._thread, self._job, self._body, self._choices = state.thread, job, body, choices
        self._unfinished = len(choices)
        if isinstance(body, ChatBody):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        self._head = {
            "id": f"{prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model,
        }

    async def send_whole(self, writer: Writer) -> None:
        while self._unfinished:
            for index, update in await self._job.results():
                self._take(index, update)
        choices = [choice.whole() for choice in self._choices]
        await writer.send_json(to_json({**self._head, "choices": choices, "usage": self._usage()}))

    async def stream(self, writer: Writer) -> None:
        """Events are concatenated from strings, since serializing each token's would be slow."""
        has_usage = self._body.stream_options.include_usage
        head = {**self._head, "usage": None} if has_usage else self._head
        opening = f'data: {json.dumps(head, separators=(",", ":"))[:-1]},"choices":['
        await writer.begin_events()
        while self._unfinished:
            events = ""
            for index, update in await self._job.results():
                if self._take(index, update):
                    for chunk in self._choices[index].chunks():
                        events += f"{opening}{chunk}]}}\n\n"
            if not self._unfinished:
                if has_usage:
                    last = {**self._head, "choices": [], "usage": self._usage()}
                    events += f"data: {json.dumps(last, separators=(',', ':'))}\n\n"
                events += "data: [DONE]\n\n"
            await writer.write(events.encode(), is_last=not self._unfinished)

    def _take(self, index: int, update: Update) -> bool:
        choice = self._choices[index]
        if choice.finish is not None:  # generated after a stop string, before the cancellation
            return False
        choice.take(update)
        if choice.finish is not None:
            self._unfinished -= 1
            if update.finish is None:
                self._thread.cancel(self._job, index)
        return True

    def _usage(self) -> dict[str, object]:
        """A prompt counts once, however many choices it has."""
        n = self._body.n
        groups = [self._choices[start : start + n] for start in range(0, len(self._choices), n)]
        prompt = sum(len(group[0].request.prompt) for group in groups)
        cached = sum(min(choice.cached_tokens for choice in group) for group in groups)
        completion = sum(choice.tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
