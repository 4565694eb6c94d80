"""Lets the encoder of a `SentenceTransformer` skip padding that its pooling ignores."""
