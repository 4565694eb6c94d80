"""What the accelerator layer raises."""


class BackendUnavailableError(RuntimeError):
    """A backend is unknown, or cannot run on this machine."""


class UnusableDeviceError(BackendUnavailableError):
    """The device is present but cannot be used. Detection warns, and tries the next backend."""


class UnsupportedError(NotImplementedError):
    """The device lacks the capability that a call needs. Ask `Accelerator.supports()` first."""


def describe(error: BaseException) -> str:
    """One line for a report: our own reasons as they are, anything else with its type."""
    if isinstance(error, BackendUnavailableError):
        return str(error)
    return " ".join(f"{type(error).__name__}: {error}".split())
