import torch
from torch import Tensor

from opdeck.ops._gradients import is_differentiated

from . import reference

_decode_attention = torch.ops.opdeck.decode_attention.default


def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """Scaled dot-product attention of one token, as `[batch, 1, heads * size]`.

    `query` is `[batch, heads, 1, size]`; `key` and `value` are `[batch, kv_heads, tokens, size]`.
    `mask` is bool `[batch or 1, 1, 1, tokens]`, true where a token counts; with none that does,
    the result is zero. A gradient takes the plain torch path.
    """
    scale = max(1, query.shape[-1]) ** -0.5 if scale is None else scale
    if is_differentiated(query, key, value):
        return reference.decode_attention(query, key, value, mask, scale)
    return _decode_attention(query, key, value, mask, scale)
