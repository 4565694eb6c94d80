"""The loop of greedy decoding and sampling, for `generate(custom_generate=...)`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.generation import (
    BaseStreamer,
    GenerateDecoderOnlyOutput,
    GenerateEncoderDecoderOutput,
)
from transformers.utils import ModelOutput

from opdeck.accelerator.selection import mark_step
from opdeck.graphs.cache import Graphs
from opdeck.graphs.guards.trace import foreign_callee
from opdeck.inject.decode.decoder import Decoder
from opdeck.inject.decode.readback import Readback
from opdeck.inject.decode.sampling import choose
from opdeck.inject.decode.stepping import Stepper
from opdeck.parallel.ranks.group import TensorParallelGroup

from .callbacks import (
    Stopping,
    has_end_token,
    is_self_contained,
    is_stock_streamer,
    lean_processors,
)
from .steps import Steps

_STOCK_SETTINGS = (
    "output_attentions",
    "output_hidden_states",
    "cache_implementation",
    "is_assistant",
)


class Call(NamedTuple):
    """What the loop needs beyond that which `generate` hands to a custom one."""

    graphs: Graphs[Decoder]
    group: TensorParallelGroup | None
    streamer: BaseStreamer | None
    has_callers_cache: bool


def decode(
    call: Call,
    model: PreTrainedModel,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **kwargs: Any,
) -> Tensor | ModelOutput:
    graphs, group, streamer, has_callers_cache = call
    config, ids = generation_config, input_ids
    if setting := _stock_setting(model, config, stopping_criteria):
        graphs.path = f"transformers' loop, for {setting}"
        arguments = (ids, logits_processor, stopping_criteria, config)
        return type(model)._sample(model, *arguments, streamer=streamer, **kwargs)

    # A caller's code may change the model, or the other callbacks, between two tokens.
    callbacks = [logits_processor, stopping_criteria, *logits_processor, *stopping_criteria]
    has_callers_streamer = streamer is not None and not is_stock_streamer(streamer)
    watch = has_callers_streamer or not all(map(is_self_contained, callbacks))
    graphs.path = "one pass, for one token"
    outputs = model._prefill(ids, config, kwargs, is_first_iteration=True)
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    is_callers = getattr(cache, "_is_user_defined", has_callers_cache)
    steps = Steps(model, kwargs, is_callers)
    steps.advance(outputs)
    logits, outputs = outputs.logits[:, -1].to(ids.device), None

    is_dict = config.return_dict_in_generate
    all_scores: tuple[Tensor, ...] | None = () if is_dict and config.output_scores else None
    all_logits: tuple[Tensor, ...] | None = () if is_dict and config.output_logits else None
    process = lean_processors(logits_processor, logits, watch)
    stopping = Stopping(stopping_criteria, len(ids), config._pad_token_tensor, watch)
    # While the host reads a token, the device takes the next step. A caller's code, another rank,
    # or a streamer's thread that holds the cache could notice a step that proves one too many.
    is_seen = watch or group is not None or (is_callers and streamer is not None)
    runs_ahead = not (ids.is_cpu or is_seen)
    is_read = streamer is not None or stopping.depends_on_tokens
    readback = Readback.on(ids.device) if runs_ahead and is_read else None
    stepper = Stepper(
        steps,
        graphs,
        max_length=stopping_criteria.max_length,
        watch=watch,
        group=group,
        runs_ahead=runs_ahead,
    )
    is_sound = False
    try:
        while True:
            scores = logits.to(ids.device, torch.float32, copy=True)
            if all_logits is not None:
                all_logits += (scores,)
            scores = process(ids, scores)
            if all_scores is not None:
                all_scores += (scores,)
            tokens = stopping.padded(choose(scores, config.do_sample))
            if group is not None:  # another thread may draw from one rank's generator
                tokens = group.exchange_tensor(tokens.cpu())[0].to(tokens.device)
            ids = torch.cat([ids, tokens[:, None]], -1)
            mark_step(ids.device)
            results, take_back = [tokens, *stopping.ask(ids, all_scores)], None
            if readback and ids.shape[1] < stopping.limit and stepper.can_run_ahead(ids.shape[1]):
                arrived = readback.start(results)
                logits, take_back = stepper.run_ahead(ids)
                results = arrived()
            is_over = stopping.is_over(*results)
            if streamer is not None:
                streamer.put(results[0].cpu())
            if is_over:
                break
            if take_back is None:
                logits = stepper(ids)
        if take_back is not None:
            take_back()
        is_sound = True
    finally:
        stepper.leave(keep_cache=is_dict or is_callers, is_sound=is_sound)
    if streamer is not None:
        streamer.end()
    if not is_dict:
        return ids

    is_pair = model.config.is_encoder_decoder
    output = GenerateEncoderDecoderOutput if is_pair else GenerateDecoderOnlyOutput
    field = "cache" if "cache" in output.__dataclass_fields__ else "past_key_values"  # in 5.17
    return output(sequences=ids, scores=all_scores, logits=all_logits, **{field: steps.cache})


def _stock_setting(
    model: PreTrainedModel, config: GenerationConfig, criteria: StoppingCriteriaList
) -> str | None:
    """What only transformers' own loop honours, or reports as an error."""
    for name in _STOCK_SETTINGS:
        if getattr(config, name, None) not in (None, False, "dynamic"):
            return name
    if not config.use_cache:
        return "use_cache=False"
    if config._pad_token_tensor is None and has_end_token(criteria):
        return "an end token without a pad token"
    replaced = foreign_callee(type(model)._sample, model)
    return None if replaced is None else f"a replaced {replaced}"
