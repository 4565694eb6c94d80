"""A float stand-in for a packed weight.

Model code reads `layer.weight.dtype` on every call (T5), or hands `layer.weight` to `F.linear`
itself (torch's transformer layers). The first must be free and the second right.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from opdeck.ops.linear._functions import dequantize_weight
from opdeck.ops.linear._layout import Layout


class WeightView(Tensor):
    _packed: Tensor
    _layout: Layout

    @staticmethod
    def __new__(cls, packed: Tensor, layout: Layout, dtype: torch.dtype) -> "WeightView":
        view = Tensor._make_wrapper_subclass(cls, layout[:2], dtype=dtype, device=packed.device)
        view._packed, view._layout = packed, layout
        return view

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"WeightView({self._layout}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is torch.ops.aten.detach.default:  # so that a write to `.data` is refused too
            return cls(args[0]._packed, args[0]._layout, args[0].dtype)
        for index, formal in enumerate(func._schema.arguments):
            if formal.alias_info and formal.alias_info.is_write:
                given = args[index] if index < len(args) else kwargs.get(formal.name)
                if any(isinstance(leaf, cls) for leaf in tree_leaves(given)):
                    raise RuntimeError("a quantized weight cannot be changed in place")
        args, kwargs = tree_map_only(
            cls, lambda v: dequantize_weight(v._packed, v._layout, v.dtype), (args, kwargs)
        )
        return func(*args, **kwargs)
