"""Assisted decoding: transformers' own loop, on a proxy that verifies candidates on graphs.

Up to 31 candidates are verified at a time, and each number of them has its own graph on the same
cache. Convolution and recurrent state cannot be cropped, so such a model takes eager steps.

transformers' loop runs on the model itself for `assistant_early_exit`, for candidates that come
from the model's hidden states (`use_mtp`), and for a model with its own
`_update_model_kwargs_for_generation`.
"""

from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers import DynamicCache, LogitsProcessorList
from transformers.generation import CandidateGenerator, PromptLookupCandidateGenerator
from transformers.utils import ModelOutput

from opdeck.accelerator.selection import mark_step
from opdeck.graphs.guards.trace import is_library_function
from opdeck.inject.decode.stepping import Stepper

from .call import Call, ModelProxy, Result
from .callbacks import fast_processors
from .drafts import MOST_DRAFTED
from .kv_cache import split_cache
from .steps import Steps, is_overridden

HELPERS = ("assistant_model", "tokenizer", "assistant_tokenizer")
_LOOP = "_assisted_decoding"


def decode_assisted(call: Call, inputs_tensor: Tensor) -> Result:
    options = {name: call.given.get(name) for name in (*HELPERS, "streamer")}
    options["inputs_tensor"] = inputs_tensor
    if reason := call.stock_reason(_LOOP) or _stock_reason(call):
        return call.run_stock(_LOOP, reason, **options)
    proxy, is_intact = _Verifier(call), False
    try:
        result = call.run_on(proxy, _LOOP, logits_processor=_fast_processor_list(call), **options)
        is_intact = True
    finally:
        proxy.leave(is_intact)
    return result


def _stock_reason(call: Call) -> str | None:
    if call.config.assistant_early_exit is not None:  # it changes the model at each round
        return "assistant_early_exit"
    if not isinstance(split_cache(call.cache)[0], DynamicCache):
        return "assisted decoding without a DynamicCache"
    if is_overridden(call.model, "_update_model_kwargs_for_generation"):
        return "assisted decoding with arguments of the model's own"
    return None


def _is_plain_lookup(candidates: CandidateGenerator) -> bool:
    """Any other source of candidates runs code between two steps that might change the model."""
    is_lookup = type(candidates) is PromptLookupCandidateGenerator
    return is_lookup and is_library_function(candidates.get_candidates)


def _fast_processor_list(call: Call) -> LogitsProcessorList:
    """The processors run for each candidate, and prompt lookup runs them once more."""
    if call.runs_callers_code or not call.processors:
        return call.processors
    return LogitsProcessorList([fast_processors(call.processors, may_change=False)])


class _Verifier(ModelProxy):
    """The model's proxy. Its first round is the model's own pass over the prompt and candidates."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._stepper: Stepper | None = None

    def leave(self, is_intact: bool) -> None:
        if self._stepper is not None:
            self._stepper.leave(keep_cache=self._call.keeps_cache, is_intact=is_intact)

    def _get_candidate_generator(self, **arguments: Any) -> CandidateGenerator:
        call = self._call
        # An assistant picks among the processors by their classes.
        is_lookup = call.config.prompt_lookup_num_tokens is not None
        arguments["logits_processor"] = _fast_processor_list(call) if is_lookup else call.processors
        self._candidates = self._model._get_candidate_generator(**arguments)
        call.graphs.path = "one pass, for the first candidates"
        return self._candidates

    def prepare_inputs_for_generation(self, ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        if self._stepper is None:
            return self._model.prepare_inputs_for_generation(ids, **kwargs)
        count = kwargs.pop("next_sequence_length")
        del kwargs["is_first_iteration"]
        if "logits_to_keep" in kwargs:
            kwargs["logits_to_keep"] = count
        self._steps.adopt(kwargs, count)
        return {"ids": ids, "count": count}

    def __call__(self, **inputs: Any) -> ModelOutput | SimpleNamespace:
        if self._stepper is None:
            return self._model(**inputs)
        mark_step(inputs["ids"].device)
        logits = self._stepper.several(**inputs).clone()  # the loop writes to them, and keeps them
        return SimpleNamespace(logits=logits, **{self._call.cache_name: self})

    def crop(self, count: int | Tensor) -> None:
        """The proxy also acts as the cache that the loop crops."""
        assert self._stepper is not None
        self._stepper.drop_last(-int(count))

    def _update_model_kwargs_for_generation(
        self, outputs: ModelOutput, kwargs: dict[str, Any], **options: Any
    ) -> dict[str, Any]:
        call, update = self._call, self._model._update_model_kwargs_for_generation
        if self._stepper is not None:
            return update({}, kwargs, **options)
        if self._candidates.requires_model_outputs:
            call.note_stock("candidates that are made from the model's hidden states")
            return update(outputs, kwargs, **options)
        self._steps = Steps(self._model, dict(kwargs), call.has_callers_cache)
        self._steps.advance(outputs)
        self._stepper = Stepper(
            self._steps,
            call.graphs,
            max_length=call.config.max_length,
            has_callbacks=call.runs_callers_code or not _is_plain_lookup(self._candidates),
            group=call.group,
            # This differs from an assistant's, whose graphs return only the last logits and must
            # not be shared.
            most_tokens=MOST_DRAFTED + 1,
        )
        return update(outputs, kwargs, **options)
