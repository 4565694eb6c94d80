"""The native executor of CPU graphs, and the small operators that it runs in place of torch's."""

from .operators import ReplayBuilder

__all__ = ["ReplayBuilder"]
