"""The gated delta rule, which is the linear attention of Gated DeltaNet.

Like the selective scan, it runs token by token and not in chunks, so that one operator serves
prefill and decoding with one order of sums. The price is that a GPU's prefill uses no tensor cores.
"""

from .functions import gated_delta_rule
from .operators import DeltaRuleBuilder

__all__ = ["DeltaRuleBuilder", "gated_delta_rule"]
