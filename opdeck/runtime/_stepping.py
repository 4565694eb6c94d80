"""Gives each next token's logits: from a graph where one is safe, or else from the model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opdeck.accelerator import describe

from ._graphs import Graphs
from ._guard import may_replay

# A capture costs as much as this many steps of the model's own, or more.
_FEWEST_STEPS = 8
# Off the CPU, attention over a padded cache sums in another order, which quantizing magnifies.
_TOLERANCE = 0.05


class Family(NamedTuple):
    """What the decoding loop must know about a family of models."""

    attention: str = "sdpa"  # transformers' implementation, for which our kernel stands in
    masks_memory: bool = False  # its cross-attention takes a mask for the encoder's output
    restarts_past: str | None = None  # the setting of the length past which it drops its cache


class Stepper:
    """`kwargs` are transformers' for the next step. They fall behind while a graph runs."""

    def __init__(
        self, model: Any, family: Family, graphs: Graphs, kwargs: Any, max_length: int, watch: bool
    ) -> None:
        self._model, self._family, self._graphs, self.kwargs = model, family, graphs, kwargs
        self._max_length, self._watch = max_length, watch
        self.cache_name = "cache" if "cache" in kwargs else "past_key_values"
        self.team: Any = getattr(vars(model).get("generate"), "team", None)  # of a split model
        self._decoder: Any = None
        self._may_enter, self._behind = True, 0

    def __call__(self, ids: Tensor) -> Tensor:
        if (decoder := self._decoder) is not None:
            is_stale = self._watch and not self._shelf.fingerprint.holds(self._model)
            if is_stale or decoder.length == decoder.capacity:
                self.leave(keep_cache=True)
                self._may_enter = not is_stale
                self._graphs.path = "the model's own steps, since it changed while decoding"
            else:
                self._behind += 1
                return decoder.step(ids[:, -1:])
        inputs = self._model.prepare_inputs_for_generation(
            ids, next_sequence_length=1, **self.kwargs
        )
        if self._may_enter:
            self._may_enter = False
            if isinstance(entered := self._enter(inputs, ids.shape[1]), Tensor):
                self._graphs.path = "a graph for each step"
                return entered
            self._graphs.path = f"the model's own steps, since {entered}"
        outputs = self._model(**inputs, return_dict=True)
        self.advance(outputs, 1)
        return outputs.logits[:, -1]

    def advance(self, outputs: Any, tokens: int) -> None:
        self.kwargs = self._model._update_model_kwargs_for_generation(
            outputs, self.kwargs, self._model.config.is_encoder_decoder, tokens
        )

    def leave(self, *, keep_cache: bool, is_sound: bool = True) -> None:
        if (decoder := self._decoder) is not None:
            self._decoder = None
            if keep_cache:
                decoder.give_back(self.kwargs[self.cache_name])
            if keep_cache and self._behind:
                self.advance({}, self._behind)
            if is_sound:
                self._shelf.put(decoder)
            self._behind = 0

    def _enter(self, inputs: dict[str, Any], length: int) -> Tensor | str:
        """The step's logits, or why no graph takes it."""
        from ._cache import unchanging
        from ._decoder import Decoder

        model, cache = self._model, inputs.get(self.cache_name)
        found = self._find(inputs, length)
        if self.team is not None:
            found = self._as_on_every_rank(found)
        if isinstance(found, str):
            return found
        (request, decoder, usual), shelf = found, self._shelf
        expected = None
        if decoder is None:
            unchanged = {**inputs, self.cache_name: unchanging(cache)}
            expected = model(**unchanged, return_dict=True).logits[:, -1]
            decoder = Decoder(request, usual)
        self._decoder = decoder
        decoder.load(request)
        try:
            if expected is not None:
                decoder.capture(model, request)
            logits = decoder.step(request.tokens)
            if expected is not None and not _agree(logits, expected):
                raise RuntimeError("its logits differ from the model's")
        except Exception as error:
            decoder.length = request.length
            self.leave(keep_cache=True, is_sound=False)
            if expected is None:
                raise
            shelf.obstacle = f"its capture failed: {describe(error)}"
            return shelf.obstacle
        self._behind = 1
        return logits

    def _find(self, inputs: dict[str, Any], length: int) -> tuple[Any, Any, int] | str:
        """The request, an idle graph or None, and a new one's capacity; or why there is none."""
        from ._cache import is_ordinary
        from ._decoder import Request

        if reason := self._obstacle(length, is_ordinary, inputs.get(self.cache_name)):
            return reason
        request = Request(inputs, self.cache_name, self._family.masks_memory)
        shelf = self._shelf = self._graphs.shelf(self._model)
        if reason := shelf.obstacle or request.obstacle:
            return reason
        steps = self._max_length - length
        least, usual = _capacities(request.length, steps, len(request.tokens))
        decoder = shelf.take(request.key, lambda idle: least <= idle.capacity <= 8 * usual)
        if decoder is None and max(steps, shelf.sightings[request.key]) < _FEWEST_STEPS:
            shelf.sightings[request.key] += steps
            return "too few tokens are left to repay a capture"
        return request, decoder, usual

    def _as_on_every_rank(self, found: Any) -> Any:
        """A capture runs the collectives too, so the ranks make theirs together or not at all."""
        own = -1 if isinstance(found, str) else 0 if found[1] is None else found[1].capacity
        everyones = {capacity for (capacity,) in self.team.exchange([own])}
        if own < 0 or len(everyones) == 1:
            return found
        return (
            "another rank's model gets no graph" if -1 in everyones else (found[0], None, found[2])
        )

    def _obstacle(self, length: int, is_ordinary: Callable[[Any], bool], cache: Any) -> str | None:
        config, family = self._model.config.get_text_config(decoder=True), self._family
        restart = getattr(config, family.restarts_past or "", None)
        if restart and length <= restart + 1 < self._max_length:
            return f"the model starts its cache anew after {restart} tokens"
        if config._attn_implementation != family.attention:
            return f"its attention is {config._attn_implementation!r}"
        if not is_ordinary(cache):
            return f"its cache is a {type(cache).__name__} that a graph cannot hold"
        return None if may_replay() else "autocast, a mode or a global hook is at work"


def _capacities(length: int, steps: int, batch: int) -> tuple[int, int]:
    """The least room worth entering, and what a new cache gets: more for more, as a list does."""
    granule = max(32, 256 // batch)
    usual = length + min(steps, max(2 * granule, min(length, 1024), length // 4))
    return length + min(steps, granule), usual + -usual % granule


def _agree(logits: Tensor, expected: Tensor) -> bool:
    if logits.is_cpu:
        return torch.equal(logits, expected)
    return bool((logits - expected).float().norm() <= _TOLERANCE * expected.float().norm())
