"""Quantized weights and layers as releases bcdf629 and 47f9230 pickled them.

Each class takes an old state, and then turns into today's object.
"""

import torch
from torch import Tensor, nn

from opdeck._migrations.layer_pickles import fill_layer
from opdeck._utils.imports import require
from opdeck._utils.pickles import State
from opdeck._utils.torch_internals import make_wrapper
from opdeck.integrations.transformers.experts.quantized import QuantizedExperts
from opdeck.nn import QuantizedLinear, QuantizedWeight
from opdeck.ops.linear.packings.layout import Layout
from opdeck.quantization.weight import become, from_tiles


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
        self.__class__ = kind  # type: ignore[assignment]
        fill_layer(self, state, float_class)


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
        state = {"_takes_floats": True, **state, "is_transposed": state["_was_transposed"]}
        self._take(state, QuantizedExperts, state.pop("_float_class"))
