from opdeck.testing.fixtures import (
    accelerator,
    device,
    pytest_configure,
    pytest_pyfunc_call,
    pytest_runtest_setup,
)

__all__ = [
    "accelerator",
    "device",
    "pytest_configure",
    "pytest_pyfunc_call",
    "pytest_runtest_setup",
]
