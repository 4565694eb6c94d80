"""Matrix products with quantized weights.

Each packing of a weight has its own operators, so that a vendor's kernel for one stays valid when
another is added:

- Tiles (packings/layout.py) hold int8 and int4, in blocks of 16 rows. A dot-product instruction
  then needs no horizontal sum.
- Compact tiles (packings/compact.py) hold codes of 4, 5, 6 or 8 bits with small scales, as GGUF's
  types have. The same C++ kernel and Triton programs read both kinds of tiles.
- Planes (packings/planes.py) are for a GPU's tensor cores.
- Rows (rows.py, and widened.py for compact weights) are for a device with no kernel of ours.

Throughout, a "grid" is the scales and any offsets of a matrix's groups, and a "level" is the number
that a code represents before it is scaled.
"""

from .functions import pack_weight, quantized_linear
from .operators import LinearBuilder

__all__ = ["LinearBuilder", "pack_weight", "quantized_linear"]
