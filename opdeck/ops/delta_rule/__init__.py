"""The gated delta rule, which is the linear attention of Gated DeltaNet."""

from .functions import gated_delta_rule
from .operators import DeltaRuleBuilder

__all__ = ["DeltaRuleBuilder", "gated_delta_rule"]
