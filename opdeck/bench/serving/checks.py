"""Checks that the servers did the requested work, without which their times mean nothing."""

from collections.abc import Sequence

from .replies import Reply

_COMPARED_CHARACTERS = 16


def check_counts(name: str, reply: Reply, prompt_tokens: int, new_tokens: int) -> None:
    if (reply.prompt_tokens, reply.new_tokens) != (prompt_tokens, new_tokens):
        raise RuntimeError(
            f"{name} read {reply.prompt_tokens} tokens and wrote {reply.new_tokens}, and not "
            f"{prompt_tokens} and {new_tokens}"
        )
    if not reply.arrivals:
        raise RuntimeError(f"{name} streamed no text")


def check_cache(name: str, reply: Reply, shared_tokens: int) -> None:
    """The prefix cache must have supplied about `shared_tokens` of the prompt.

    It may supply fewer, since it keeps only whole pages, or more, since any two chats share the
    start of their template.
    """
    if not 0.9 * shared_tokens <= reply.cached_tokens <= shared_tokens + 24:
        raise RuntimeError(
            f"{name} took {reply.cached_tokens} tokens from its cache, where the prompts share "
            f"{shared_tokens}"
        )


def check_equal(together: Sequence[Reply], alone: Sequence[Reply]) -> None:
    """A request must get the same text in a batch as by itself."""
    for one, other in zip(together, alone, strict=True):
        if one.text != other.text:
            raise RuntimeError(f"opdeck wrote {one.text!r} in a batch, and {other.text!r} alone")


def check_similar(ours: Sequence[Reply], theirs: Sequence[Reply]) -> None:
    """At least half of the greedy texts must begin alike on both servers.

    The engines round differently, so two texts diverge wherever the best two tokens are close.
    """
    pairs = [(one.text, other.text) for one, other in zip(ours, theirs, strict=True)]
    unlike = [(a, b) for a, b in pairs if a[:_COMPARED_CHARACTERS] != b[:_COMPARED_CHARACTERS]]
    if 2 * len(unlike) > len(pairs):
        raise RuntimeError(
            f"the servers begin {len(unlike)} of {len(pairs)} greedy texts differently, such as "
            f"{unlike[0][0]!r} and {unlike[0][1]!r}"
        )
