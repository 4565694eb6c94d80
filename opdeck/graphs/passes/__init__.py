"""Rewrites a captured graph so that it replays faster, with the same bits."""
