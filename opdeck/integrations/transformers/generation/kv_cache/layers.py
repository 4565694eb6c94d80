"""Which of a cache's layers keep their tokens in a way that opdeck knows."""

from transformers import cache_utils as stock


def has_stock_update(layer: stock.CacheLayerMixin) -> bool:
    """Another `update` may keep its tokens in any way."""
    kind = type(layer)
    return any(
        kind.update is known.update and kind.get_mask_sizes is known.get_mask_sizes
        for known in (stock.DynamicLayer, stock.DynamicSlidingWindowLayer)
    )
