"""Lets a `SentenceTransformer` skip its padding, and reads the files of one for the server."""
