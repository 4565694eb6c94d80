"""The operators return nothing, so tracing need not walk through the reference.

The checks stay: one meta tensor among real ones brings a call here, and must not pass for done.
"""

from typing import Any

from . import reference


def adam_(*args: Any) -> None:
    reference.check_arguments(args[:7], args[7:10], args[-1])


def packed_adam_(params: Any, grads: Any, moments: Any, steps: Any, *options: Any) -> None:
    adam_(params, grads, *reference.unpack(params, moments, steps), *options)
