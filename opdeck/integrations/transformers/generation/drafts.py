"""Keeps an assistant's KV cache in its graph from one round of drafting to the next.

Each round is a call of the assistant's `generate`, whose caller then crops the cache that it got,
and passes it to the next.
"""

import copy
import weakref

from torch import Tensor
from transformers import DynamicCache, GenerationMixin

from opdeck.inject.decode.stepping import Stepper

from .call import Call
from .kv_cache import length_of, split_cache
from .steps import Steps, is_overridden

# The most tokens that can be dropped from a graph's cache again.
MOST_DRAFTED = 31


def can_stay_in_graph(call: Call) -> bool:
    """Whether this is a round of drafting. Whisper's `generate` copies the cache after each."""
    model, config = call.model, call.config
    return bool(
        config.is_assistant
        and config.return_dict_in_generate
        and config.max_length - call.ids.shape[1] <= MOST_DRAFTED
        and isinstance(split_cache(call.cache)[0], DynamicCache)
        and type(model).generate is GenerationMixin.generate
        and not is_overridden(model, "_update_model_kwargs_for_generation")
    )


class Draft:
    """An assistant's state between two rounds.

    The caller gets a handle: a shallow copy of the cache, whose `crop` reaches the graph. Any use
    of its layers brings the tokens back to them, and so does deleting the handle.
    """

    def __init__(self, steps: Steps, stepper: Stepper) -> None:
        self.steps, self.stepper = steps, stepper
        self._cache = steps.cache
        self.path = ""  # how the last round ended

    def new_handle(self) -> DynamicCache:
        handle = copy.copy(self._cache)
        handle.crop = self._crop
        weakref.finalize(handle, self.stepper.leave, keep_cache=True).atexit = False
        return handle

    def _crop(self, count: int) -> None:
        if count <= 0:
            self.stepper.drop_last(-count)
        else:
            self._cache.crop(count)

    @staticmethod
    def behind(cache: object) -> "Draft | None":
        """The draft that this cache is a handle of, if any."""
        draft = getattr(getattr(cache, "crop", None), "__self__", None)
        return draft if isinstance(draft, Draft) else None

    def resume(self, call: Call) -> Tensor | None:
        """The next logits. None if the call needs an ordinary first pass, on the cache itself."""
        call.kwargs[call.cache_name] = self._cache
        ids, length = call.ids, self.stepper.length or length_of(self._cache) or 0
        mask = call.kwargs.get(
            "decoder_attention_mask" if call.model.config.is_encoder_decoder else "attention_mask"
        )
        # Only by a mask's length does transformers know that the ids include those in the cache.
        masked = getattr(call.config, "_mask_length", None) if mask is None else mask.shape[1]
        is_sequel = 0 < length < ids.shape[1] == masked
        is_same_model = call.model is self.steps.model
        if (
            not (is_sequel and is_same_model and can_stay_in_graph(call))
            or call.config.prefill_chunk_size
        ):
            self.stepper.leave(keep_cache=True)
            return None
        count = ids.shape[1] - length
        self.steps.adopt(call.kwargs, count)
        call.graphs.path = self.path
        self.stepper.check_guard()
        return self.stepper.several(ids, count)[:, -1]
