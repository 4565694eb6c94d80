"""Detects torch's global modes, under which a fast path must fall back to the plain code."""

import torch

from opdeck._utils import torch_internals as internals

from .guards.trace import is_user_object


def is_plain_inference() -> bool:
    """Whether no autograd, autocast, compiler, transform, global hook or user's mode is active."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or internals.is_transformed()
        or internals.is_any_autocast_enabled()
        or internals.has_global_forward_hooks()
        or torch.jit.is_tracing()
        or any(map(is_user_object, internals.function_modes()))  # one may replace any function
    )


def may_replay() -> bool:
    """A graph also hides its operators from a dispatch mode, such as a profiler or a capture."""
    return is_plain_inference() and not internals.dispatch_modes()
