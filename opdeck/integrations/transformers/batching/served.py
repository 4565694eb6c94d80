"""A model of transformers' as a batcher serves it. `generate` itself prepares each request."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    LogitsProcessorList,
    MaxLengthCriteria,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.modeling_outputs import BaseModelOutput

from opdeck.graphs.cache import GraphCache
from opdeck.inject.batching.ranks import ranks_of
from opdeck.inject.batching.requests import Request
from opdeck.inject.batching.sampling import Rules
from opdeck.inject.decode.sampling import Processor
from opdeck.inject.decode.stepping import Stepper
from opdeck.inject.methods import graphs_of
from opdeck.integrations.transformers.folders.generation_settings import CACHE_DTYPE
from opdeck.integrations.transformers.generation.cache_dtype import apply_cache_dtype
from opdeck.integrations.transformers.generation.call import Call
from opdeck.integrations.transformers.generation.callbacks import fast_processors
from opdeck.integrations.transformers.generation.loop import (
    mode_for_generate,
    prefill,
    reaches_the_loop,
)
from opdeck.parallel.shards.state import group_of

# A batch has one sequence for a request, whatever the model's generation_config says.
ONE_SEQUENCE = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "use_cache": True,
    **dict.fromkeys(("cache_implementation", "prompt_lookup_num_tokens", "max_length")),
    **dict.fromkeys(("output_attentions", "output_hidden_states"), False),
    **dict.fromkeys(("stop_strings", "token_healing")),  # which need a tokenizer
}
# For a call that only gives logits. It may be shorter than these, and `generate` would warn.
NO_MINIMUM = dict.fromkeys(("min_length", "min_new_tokens"))


def batching_obstacle(model: object) -> str | None:
    """Why opdeck cannot batch this model at all, or None."""
    name = type(model).__name__
    if not (isinstance(model, PreTrainedModel) and model.can_generate()):
        return f"a {name} does not generate text"
    if model.main_input_name != "input_ids" or not reaches_the_loop(type(model)):
        return f"a {name} does not generate from token ids by transformers' usual loop"
    if not graphs_of(model):
        return f"this {name} has no generate of opdeck's: call inject_model first"
    return None


class ServedModel:
    """Implements `inject.batching.served.Served`. `activate` switches to one of the `adapters`."""

    def __init__(
        self,
        model: PreTrainedModel,
        cache_dtype: torch.dtype | None = None,
        adapters: tuple[str, ...] = (),
        activate: Callable[[str | None], None] = lambda _: None,
    ) -> None:
        if reason := batching_obstacle(model):
            raise ValueError(reason)
        self.model, self.adapters, self.activate = model, adapters, activate
        self.device, self.group, self.graphs = model.device, group_of(model), graphs_of(model)[-1]
        self.vocabulary: int = model.config.get_text_config().vocab_size
        self.cache_dtype = cache_dtype
        self.ranks = ranks_of(model, self.device)

    @contextlib.contextmanager
    def running(self, adapter: str | None) -> Iterator[None]:
        with self.ranks.together():
            self.activate(adapter)  # peft must find the parameters themselves, not their shards
            with self.ranks.on_shards():
                yield

    def graph_cache(self) -> GraphCache[Any]:
        with self.ranks.on_shards():
            return self.graphs.cache(self.model)

    def prepare(
        self,
        tokens: Sequence[int],
        new_tokens: int,
        settings: Mapping[str, object],
        processors: Sequence[Processor] = (),
    ) -> Call:
        """The call as it would reach a decoding loop."""
        ids = torch.tensor([list(tokens)], device=self.device)
        call: Call = type(self.model).generate(
            self.model,
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            logits_processor=LogitsProcessorList(processors),
            custom_generate=partial(_as_call, self),
            **{**settings, **ONE_SEQUENCE, "max_new_tokens": new_tokens},
        )
        apply_cache_dtype(call, self.cache_dtype)
        return call

    def rules(self, request: Request, new_tokens: int) -> Rules:
        with self.ranks.together(has_collectives=False):
            return self._rules(request, new_tokens)

    def _rules(self, request: Request, new_tokens: int) -> Rules:
        for name, value in request.settings.items():
            is_fixed = name in ONE_SEQUENCE and value not in (None, ONE_SEQUENCE[name])
            if is_fixed or name == CACHE_DTYPE:
                raise ValueError(f"a request in a batch cannot set {name} to {value!r}")
        # transformers takes two processors of one class for the same, and refuses them.
        own = [_ChainedProcessors(request.processors)] if request.processors else []
        settings = dict(request.settings)
        if self.model.config.is_encoder_decoder:  # the encoder runs once, for the own cache
            unread = torch.empty(1, len(request.prompt), 0, device=self.device)
            settings["encoder_outputs"] = BaseModelOutput(unread)
        call = self.prepare(request.prompt, new_tokens, settings, own)
        process = fast_processors(call.processors, may_change=False) if call.processors else None
        if process is not None and call.config.guidance_scale not in (None, 1):
            process = partial(self._process_on_model, request.adapter, process)
        ends = [each.eos_token_id for each in call.criteria if type(each) is EosTokenCriteria]
        known = (EosTokenCriteria, MaxLengthCriteria)
        others = StoppingCriteriaList(each for each in call.criteria if type(each) not in known)
        return Rules(
            call.ids,
            process,
            bool(call.config.do_sample),
            frozenset(token for tokens in ends for token in tokens.flatten().tolist()),
            (lambda ids: bool(others(ids, None))) if others else None,
        )

    def _process_on_model(
        self, adapter: str | None, process: Processor, ids: Tensor, scores: Tensor
    ) -> Tensor:
        """For processors that call the model. A graph's replay leaves any adapter active."""
        with self.running(adapter), mode_for_generate(self.model)():
            return process(ids, scores)

    def own_cache(self, request: Request, tokens: list[int], new_tokens: int) -> "_OwnCache":
        return _OwnCache(self.prepare(tokens, new_tokens, {**request.settings, **NO_MINIMUM}))


def _as_call(
    served: ServedModel,
    model: PreTrainedModel,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **kwargs: Any,
) -> Call:
    graphs: Any = served.graphs
    callbacks = logits_processor, stopping_criteria
    return Call(graphs, served.group, {}, model, input_ids, *callbacks, generation_config, kwargs)


class _ChainedProcessors:
    def __init__(self, processors: Sequence[Processor]) -> None:
        self._processors = processors

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        for processor in self._processors:
            scores = processor(ids, scores)
        return scores


class _OwnCache:
    """Decodes one request as `generate` does, on a KV cache of its own."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._stepper: Stepper | None = None
        self._is_intact = True
        self._mode = mode_for_generate(call.model)  # it shares graphs with `generate`

    def next_logits(self, ids: Tensor) -> Tensor:
        with self._mode():
            return self._next_logits(ids)

    def _next_logits(self, ids: Tensor) -> Tensor:
        call, self._is_intact = self._call, False
        if self._stepper is None:
            steps, logits = prefill(call, is_cache_shared=False)
            length = call.criteria.max_length
            self._stepper = Stepper(
                steps, call.graphs, max_length=length, has_callbacks=False, group=call.group
            )
        else:
            logits = self._stepper(ids)
        self._is_intact = True
        return logits

    def close(self) -> None:
        if self._stepper is not None:
            self._stepper.leave(keep_cache=False, is_intact=self._is_intact)
