"""Whisper."""

from .family import Decoding, Family, FeedForward

WHISPER = Family(
    package="whisper",
    prefix="Whisper",
    decoding=Decoding(),
    feed_forward=FeedForward(up=("fc1",), down="fc2"),
)
