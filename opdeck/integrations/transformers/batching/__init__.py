"""Continuous batching of transformers' models: it runs their own code on opdeck's pages.

`inject/batching` has the scheduler. `opening.open_batcher` makes one for the server, and `methods`
with `offline` for `generate_batch`.

- `generate` itself prepares each request, and hands its logits processors to a `custom_generate`
  that returns at once. So no setting is implemented twice (`served`).
- The model gets a cache of its usual class, whose layers write to pages and return keys that only
  opdeck's attention can read (`layout`).
- A trial of a few tokens compares that with the model on its own cache, and reads each layer's
  window or chunk from the masks that the model makes for its last positions (`trial`).
"""

from .opening import open_batcher

__all__ = ["open_batcher"]
