"""The selective scan of Mamba's and Mamba-2's state-space layers."""

from .functions import selective_scan
from .operators import SelectiveScanBuilder

__all__ = ["SelectiveScanBuilder", "selective_scan"]
