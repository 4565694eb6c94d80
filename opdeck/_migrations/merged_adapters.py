"""What release 47f9230 kept on a merged layer of peft's, whose pickle names no class of ours."""

from torch import Tensor


def pop_unmerged_codes(tuner: object) -> Tensor | None:
    """The base weight as it was before the merge."""
    return vars(tuner).pop("_opdeck_unmerged", None)
