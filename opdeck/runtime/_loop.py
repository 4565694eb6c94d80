"""The loop of greedy decoding and sampling, for `generate(custom_generate=...)`."""

from typing import Any

import torch
from torch import Tensor

from opdeck.accelerator import mark_step

from ._choosing import Stopping, choose, is_transformers, lean_processor
from ._graphs import Graphs
from ._stepping import Family, Stepper


def decode(
    family: Family,
    graphs: Graphs,
    streamer: Any,
    has_callers_cache: bool,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **kwargs: Any,
) -> Any:
    config, ids = generation_config, input_ids
    if setting := _stock_setting(config):
        graphs.path = f"transformers' loop, for {setting}"
        arguments = (ids, logits_processor, stopping_criteria, config)
        return type(model)._sample(model, *arguments, streamer=streamer, **kwargs)

    # A caller's code may change the model between two tokens.
    callbacks = [*logits_processor, *stopping_criteria, *([] if streamer is None else [streamer])]
    watch = not all(map(is_transformers, callbacks)) or any(
        type(callback).__name__.startswith("PrefixConstrained") for callback in callbacks
    )
    graphs.path = "one pass, for one token"
    outputs = model._prefill(ids, config, kwargs)
    stepper = Stepper(model, family, graphs, kwargs, config.max_length, watch)
    stepper.advance(outputs, 1)
    logits, outputs = outputs.logits[:, -1].to(ids.device), None

    is_dict = config.return_dict_in_generate
    all_scores: Any = () if is_dict and config.output_scores else None
    all_logits: Any = () if is_dict and config.output_logits else None
    processors = [lean_processor(processor, logits) for processor in logits_processor]
    stopping = Stopping(stopping_criteria, len(ids), config._pad_token_tensor)
    is_callers = getattr(kwargs.get(stepper.cache_name), "_is_user_defined", has_callers_cache)
    is_sound = False
    try:
        while True:
            scores = logits.to(ids.device, torch.float32, copy=True)
            if all_logits is not None:
                all_logits += (scores.clone(),)
            for processor in processors:
                scores = processor(ids, scores)
            if all_scores is not None:
                all_scores += (scores,)
            tokens = stopping.padded(choose(scores, config.do_sample))
            if stepper.team is not None:  # another thread may draw from one rank's generator
                tokens = stepper.team.exchange_tensor(tokens.cpu())[0].to(tokens.device)
            ids = torch.cat([ids, tokens[:, None]], -1)
            mark_step(ids.device)
            is_over = stopping.is_over(ids, tokens, all_scores)
            if streamer is not None:
                streamer.put(tokens.cpu())
            if is_over:
                break
            logits = stepper(ids)
        is_sound = True
    finally:
        stepper.leave(keep_cache=is_dict or is_callers, is_sound=is_sound)
    if streamer is not None:
        streamer.end()
    if not is_dict:
        return ids

    from transformers.generation import utils

    is_pair = model.config.is_encoder_decoder
    output: Any = utils.GenerateEncoderDecoderOutput if is_pair else utils.GenerateDecoderOnlyOutput
    cache = {stepper.cache_name: stepper.kwargs.get(stepper.cache_name)}
    return output(sequences=ids, scores=all_scores, logits=all_logits, **cache)


def _stock_setting(config: Any) -> str | None:
    names = ("output_attentions", "output_hidden_states", "cache_implementation", "is_assistant")
    given = (name for name in names if getattr(config, name, None) not in (None, False, "dynamic"))
    return next(given, None if config.use_cache else "use_cache=False")
