"""The selective scan of Mamba's and Mamba-2's state-space layers.

It runs token by token and not in chunks, so that one operator serves prefill and decoding with one
order of sums. The price is that a GPU's prefill uses no tensor cores.
"""

from .functions import selective_scan
from .operators import SelectiveScanBuilder

__all__ = ["SelectiveScanBuilder", "selective_scan"]
