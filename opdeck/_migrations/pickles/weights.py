"""Quantized weights and layers as releases bcdf629 and 47f9230 pickled them.

Each class takes an old state, and then turns into today's object.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from opdeck._utils.imports import require
from opdeck._utils.slots import Slot
from opdeck._utils.torch_internals import make_wrapper
from opdeck.integrations.transformers.experts import QuantizedExperts
from opdeck.nn import QuantizedLinear, QuantizedWeight
from opdeck.nn.layer_state import QuantizedLayerState, attach_state
from opdeck.nn.state_dict import state_keys
from opdeck.ops.linear.layout import Layout
from opdeck.quantization.weight import become, from_tiles

State = dict[str, Any]  # whatever an old object's `__dict__` had

# bcdf629's tied modules come with the same `packed`, which so hands their one weight on.
_WEIGHT: Slot[nn.Parameter] = Slot("_opdeck_weight")


class _Weight(QuantizedWeight):
    dtype = Tensor.dtype  # torch may make it without `__new__`

    @staticmethod
    def __new__(cls) -> "_Weight":
        return make_wrapper(cls, (0,))

    def _take(self, tiles: Tensor, layout: Layout) -> None:
        become(self, from_tiles(tiles.detach(), layout, self.dtype))
        self.__class__ = QuantizedWeight  # type: ignore[assignment]


class WeightView(_Weight):
    """What bcdf629's layers gave as their `weight`."""

    def __setstate__(self, state: State) -> None:
        self._take(state["_packed"], state["_layout"])


class PackedWeight(_Weight):
    """What `pack_weight` returned. It gave fp32 values."""

    @staticmethod
    def __new__(cls) -> "PackedWeight":
        return make_wrapper(cls, (0,), dtype=torch.float32)

    def __setstate__(self, state: State) -> None:
        self._take(state["data"], Layout(*(state[field] for field in Layout._fields)))


class _Layer(nn.Module):
    def _take(
        self, state: State, kind: type[nn.Module], float_class: type[nn.Module] | None
    ) -> None:
        parameters = state["_parameters"]
        if (packed := parameters.pop("packed", None)) is not None:  # bcdf629's
            layout, dtype = state.pop("_layout"), state.pop("_dtype")
            if (weight := _WEIGHT.get(packed)) is None:
                weight = nn.Parameter(from_tiles(packed.detach(), layout, dtype))
                _WEIGHT.set(packed, weight)
            state["_parameters"] = {"weight": weight, **parameters}
        converted = QuantizedLayerState(
            matrices=state.pop("_matrices", ("weight",)),
            float_class=float_class,
            was_transposed=state.pop("_was_transposed", "nf" in state),
            takes_floats=state.pop("_takes_floats", kind is QuantizedExperts),
            takes_other_scheme=state.pop("_takes_stored_scheme", False),
        )
        for name in converted.matrices:
            for key in state_keys(name):
                state.pop(key, None)
        self.__class__ = kind  # type: ignore[assignment]
        vars(self).update(state)
        # 47f9230 may have pickled a shallow copy of the layer too, which shares these tables.
        self._state_dict_hooks = copy.copy(self._state_dict_hooks)
        self._load_state_dict_pre_hooks = copy.copy(self._load_state_dict_pre_hooks)
        attach_state(self, converted)
        nn.Module.__setstate__(self, {})  # last, since it converts a tensor-parallel layer


class Linear(_Layer):
    def __setstate__(self, state: State) -> None:
        state.pop("_float_class", None)  # bcdf629 has none
        if "nf" in state:
            conv1d = require("transformers.pytorch_utils", "transformers").Conv1D
            self._take(state, QuantizedLinear, conv1d)
        else:
            self._take(state, QuantizedLinear, nn.Linear)


class Head(Linear):
    def __setstate__(self, state: State) -> None:
        super().__setstate__({**state, "keeps_input_precision": True})


class Embedding(_Layer):
    """It gets its float class back, and with that a scaled one its own `forward`."""

    def __setstate__(self, state: State) -> None:
        # bcdf629's was no `nn.Embedding`, and may lack that one's options.
        options = {"padding_idx": None, "max_norm": None, "norm_type": 2.0}
        state = {**options, "scale_grad_by_freq": False, "sparse": False, **state}
        self._take(state, state.pop("_float_class", nn.Embedding), None)
        self.weight.to_local().keeps_input_precision = True  # type: ignore[operator, union-attr]


class Experts(_Layer):
    def __setstate__(self, state: State) -> None:
        state["is_transposed"] = state["_was_transposed"]
        self._take(state, QuantizedExperts, state.pop("_float_class"))
