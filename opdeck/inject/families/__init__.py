"""The facts about model families that cannot be found by checking a model.

Every `Family` in a module of this package is discovered, so a new family is one short file.
This one names Granite's feed-forward layers, for int4:

    GRANITE = Family(
        package="granite",
        prefix="Granite",
        feed_forward=FeedForward(up=("gate_proj", "up_proj"), down="down_proj"),
    )

The tests run each family with `is_encoder` against the stock model, and need a tiny configuration
of it in tests/models.py.
"""
