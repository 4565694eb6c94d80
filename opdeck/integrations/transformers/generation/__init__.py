"""transformers' `generate` on graphs: its loop, callbacks, caches and attention."""
