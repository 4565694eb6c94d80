"""The loop of greedy decoding and sampling.

On a device, it launches the next step's forward pass before the host reads the last token, so
reading leaves no gap. Sampling and callbacks never run ahead. If the token ends the text, undoing
the step therefore only shortens the cache and restores any recurrent state. With no end token,
streamer or stop string, nothing is read until the end.

The host waits at each token, as in transformers, wherever a step too many could be noticed or would
not help:

- in an assistant's drafting, as in `beams` and `assisted`, whose loops are transformers' own;
- with a hook, unsupported user code, a user's callback, or a streamer beside the caller's own
  cache;
- in a tensor-parallel model, or on a device that has no events;
- without a graph, if fewer than 8 tokens are asked for or an encoder's input is padded.
"""

from contextlib import nullcontext

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from opdeck.accelerator.selection import mark_step
from opdeck.inject.batch_invariant.float_models import ModeFactory, invariant_mode_in_generate
from opdeck.inject.decode.readback import Readback
from opdeck.inject.decode.sampling import choose
from opdeck.inject.decode.stepping import Stepper
from opdeck.inject.families.registry import family_of

from .call import Call, Result
from .callbacks import Stopping, fast_processors, has_end_token
from .drafts import MOST_DRAFTED, Draft, can_stay_in_graph
from .steps import Steps

_LOOP = "_sample"


def reaches_the_loop(kind: type[PreTrainedModel]) -> bool:
    """Whether a custom loop that `generate` is given takes the place of transformers' usual one."""
    owner = next(base for base in kind.__mro__ if "generate" in vars(base))
    if owner is not GenerationMixin:
        family = family_of(owner)
        if family is None or not family.wraps_generate:
            return False
    return kind._sample is GenerationMixin._sample


def mode_for_generate(model: PreTrainedModel) -> ModeFactory:
    """The batch-invariant mode, so that `generate` gives the same bits as a continuous batch."""
    return nullcontext if model.config.is_encoder_decoder else invariant_mode_in_generate(model)


def decode(call: Call) -> Result:
    config, ids, group, streamer = call.config, call.ids, call.group, call.streamer
    if reason := call.stock_reason(_LOOP) or _stock_reason(call):
        return call.run_stock(_LOOP, reason, streamer=streamer)

    has_callbacks, cache, is_drafting = call.runs_callers_code, call.cache, can_stay_in_graph(call)
    # While the host reads a token, the device takes the next step. A caller's code, another rank,
    # or a streamer's thread that holds the cache could notice a step that proves one too many.
    is_observed = (
        has_callbacks or group is not None or (call.has_callers_cache and streamer is not None)
    )
    runs_ahead = not (ids.is_cpu or is_observed or config.is_assistant)
    draft = Draft.behind(cache)
    if draft is not None and (logits := draft.resume(call)) is not None:
        steps, stepper = draft.steps, draft.stepper
    else:
        draft = None
        steps, logits = prefill(call, is_cache_shared=is_drafting or call.has_callers_cache)
        stepper = Stepper(
            steps,
            call.graphs,
            max_length=None if config.is_assistant else call.criteria.max_length,
            has_callbacks=has_callbacks,
            group=group,
            runs_ahead=runs_ahead,
            most_tokens=MOST_DRAFTED if is_drafting else 1,
        )

    is_dict = config.return_dict_in_generate
    all_scores: tuple[Tensor, ...] | None = () if is_dict and config.output_scores else None
    all_logits: tuple[Tensor, ...] | None = () if is_dict and config.output_logits else None
    process = fast_processors(call.processors, has_callbacks)
    stopping = Stopping(call.criteria, len(ids), config._pad_token_tensor, has_callbacks)
    is_read = streamer is not None or stopping.depends_on_tokens
    readback = Readback.on(ids.device) if runs_ahead and is_read else None
    is_intact = False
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
        is_intact = True
    finally:
        if not (is_drafting and is_intact):
            stepper.leave(keep_cache=call.keeps_cache, is_intact=is_intact)
    if not is_drafting:
        cache = steps.cache
    else:
        if draft is None:
            draft = Draft(steps, stepper)
            cache = draft.new_handle()
        draft.path = call.graphs.path
    if streamer is not None:
        streamer.end()
    if not is_dict:
        return ids

    is_encoder_decoder = call.model.config.is_encoder_decoder
    output = GenerateEncoderDecoderOutput if is_encoder_decoder else GenerateDecoderOnlyOutput
    field = "cache" if "cache" in output.__dataclass_fields__ else "past_key_values"  # in 5.17
    return output(sequences=ids, scores=all_scores, logits=all_logits, **{field: cache})


def prefill(call: Call, *, is_cache_shared: bool) -> tuple[Steps, Tensor]:
    """Runs the prompt. Returns the steps that follow it, and the logits after its last token."""
    call.graphs.path = "one pass, for one token"
    is_first = not call.config.is_assistant
    outputs = call.model._prefill(call.ids, call.config, call.kwargs, is_first_iteration=is_first)
    steps = Steps(call.model, call.kwargs, is_cache_shared)
    steps.advance(outputs)
    return steps, outputs.logits[:, -1].to(call.ids.device, copy=True)


def _stock_reason(call: Call) -> str | None:
    if call.config._pad_token_tensor is None and has_end_token(call.criteria):
        return "an end token without a pad token"
    return None
