"""What the accelerator layer raises."""


class BackendUnavailableError(RuntimeError):
    """A backend is unknown, or cannot run on this machine."""


class UnusableDeviceError(BackendUnavailableError):
    """The device is there, and cannot be used. Detection warns before it goes on."""


class UnsupportedError(NotImplementedError):
    """The device cannot do this. `Accelerator.supports()` says so beforehand."""


def describe(error: BaseException) -> str:
    """One line for a report: our own reasons as they are, anything else with its type."""
    if isinstance(error, BackendUnavailableError):
        return str(error)
    return " ".join(f"{type(error).__name__}: {error}".split())
