"""Everything between a client's text and the model's tokens.

Bad input raises ValueError. `Prompts`, `Grammars` and `Tools` are thread-safe. A detokenizer, a
tool parser or a logits processor belongs to one sequence.
"""

from .calls import ToolCall
from .detokenizer import Detokenizer
from .grammars import Constraint, Grammars
from .messages import Json
from .penalties import logit_bias, penalties
from .prompts import Prompts
from .tools import ToolParser, Tools, ToolUse

__all__ = [
    "Constraint",
    "Detokenizer",
    "Grammars",
    "Json",
    "Prompts",
    "ToolCall",
    "ToolParser",
    "ToolUse",
    "Tools",
    "logit_bias",
    "penalties",
]
