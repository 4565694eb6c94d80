"""Whisper."""

from .family import Family, FeedForward

WHISPER = Family(
    package="whisper",
    prefix="Whisper",
    wraps_generate=True,
    feed_forward=FeedForward(up=("fc1",), down="fc2"),
)
