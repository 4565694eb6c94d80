"""Which releases of transformers opdeck works with, and how it refuses any other."""

import contextlib
from collections.abc import Iterator
from types import ModuleType

from opdeck._utils.errors import is_interruption
from opdeck._utils.imports import release_of, require
from opdeck._utils.patching import MovedTargetError

# Earlier releases lack the quantizer's hooks, and would silently initialize weights at random.
_OLDEST = "5.17"
TESTED_WITH = "5.17 and 5.27"

_registration_error: Exception | None = None


def is_too_old() -> bool:
    return release_of(require("transformers", "transformers").__version__) < release_of(_OLDEST)


def recent_transformers() -> ModuleType:
    transformers = require("transformers", "transformers")
    if is_too_old():
        raise ImportError(
            f"opdeck loads and saves models with transformers {_OLDEST} or later, "
            f"not {transformers.__version__}"
        )
    return transformers


@contextlib.contextmanager
def using_internals(feature: str) -> Iterator[None]:
    """Around code that uses transformers' private names: explains the error if one has moved."""
    recent_transformers()
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise refusal(feature, error) from error


@contextlib.contextmanager
def registering() -> Iterator[None]:
    """Keeps an error for `require_registration`, since it must not fail the user's import."""
    global _registration_error
    try:
        yield
    except Exception as error:
        if is_interruption(error):
            raise
        _registration_error = error


def require_registration(feature: str) -> None:
    """Raises unless `from_pretrained` knows opdeck's quantizer."""
    with using_internals(feature):
        import transformers.quantizers.auto  # noqa: F401 (importing it runs the registration)
    if _registration_error is not None:
        raise refusal(feature, _registration_error) from _registration_error


def refusal(feature: str, cause: Exception | str) -> MovedTargetError:
    return MovedTargetError(
        f"opdeck's {feature} does not work with transformers {recent_transformers().__version__}: "
        f"{cause}. It was tested with transformers {TESTED_WITH}"
    )
