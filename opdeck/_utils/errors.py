"""Errors that more than one package raises."""


class VerificationError(RuntimeError):
    """The injected model's output is too far from the original's."""
