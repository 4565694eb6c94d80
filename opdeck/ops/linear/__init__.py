"""Linear layers with int8 or int4 weights."""

from ._fitting import choose_layout as choose_layout
from ._fitting import quantize_matrix as quantize_matrix
from ._functions import PackedWeight, pack_weight, quantized_linear
from ._layout import BLOCK as BLOCK
from ._layout import Codes as Codes
from ._layout import Layout as Layout
from ._operators import LinearBuilder
from ._packings import PACKINGS as PACKINGS
from ._packings import REORDERED as REORDERED
from ._packings import pack as pack
from ._packings import packing_for as packing_for
from ._routing import by_experts as by_experts

__all__ = ["LinearBuilder", "PackedWeight", "pack_weight", "quantized_linear"]
