"""What the simulated device raises beside torch's own errors."""


class StreamRaceError(RuntimeError):
    """Two streams use the same memory, at least one writes, and no wait orders them."""
