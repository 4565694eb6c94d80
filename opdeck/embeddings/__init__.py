"""Embedding tables. `opdeck.nn` has their public names."""
