"""A parameter's shards: where they lie, and how other code sees them."""
