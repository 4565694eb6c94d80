"""Wraps the entry to autograd's engine: no hook sees a pass's inputs, or precedes compilation."""

import threading
from types import ModuleType
from typing import Any

import torch

from opdeck._utils.torch_internals import (
    disable_dynamo,
    is_compiled_autograd_on,
    without_compiled_autograd,
    without_modes,
)

from .compiled_autograd import reaches_tables
from .passes_with_inputs import Engine, EngineCall, Gradients, includes_a_table, run_through_lookups

_INPUTS = EngineCall._fields.index("inputs")


def wrap_engine_entry(owner: ModuleType, name: str) -> None:
    """Every backward pass goes through here, so an entry with another signature is left alone."""
    if not _is_called_as_expected(name):
        raise AttributeError("a backward pass does not call it with the known arguments")
    stock: Engine = getattr(owner, name)

    def run_backward(*args: Any, **kwargs: Any) -> Gradients:
        if is_compiled_autograd_on() and reaches_tables(args[0]):
            return _run_eagerly(stock, EngineCall.of(args, kwargs))
        if len(args) > _INPUTS and args[_INPUTS] and includes_a_table(args[_INPUTS]):
            return run_through_lookups(stock, EngineCall.of(args, kwargs))
        return stock(*args, **kwargs)

    setattr(owner, name, run_backward)


@disable_dynamo
def _run_eagerly(stock: Engine, call: EngineCall) -> Gradients:
    with without_compiled_autograd():
        return (
            run_through_lookups(stock, call) if includes_a_table(call.inputs) else call.run(stock)
        )


def _is_called_as_expected(name: str) -> bool:
    """Calls `backward` and `grad` with a recorder in the engine's place, and checks what it got."""
    stock: Engine = getattr(torch.autograd, name)
    thread = threading.get_ident()
    seen: list[tuple[bool, bool, bool]] = []

    def record(*args: Any, **kwargs: Any) -> Gradients:
        if threading.get_ident() != thread:
            return stock(*args, **kwargs)
        call = EngineCall.of(args, kwargs)
        if len(args) > _INPUTS and call.inputs[0] is probe:
            seen.append((call.allow_unreachable, call.accumulate_grad, call.create_graph))
        return (probe,)

    with without_modes(), torch.inference_mode(False):
        probe = torch.ones((), device="cpu", requires_grad=True)
        setattr(torch.autograd, name, record)
        try:
            torch.autograd.backward(probe, retain_graph=True, inputs=probe)
            torch.autograd.grad(probe, probe, create_graph=True)
        except (LookupError, TypeError):
            return False
        finally:
            setattr(torch.autograd, name, stock)
    return seen == [(True, True, False), (False, False, True)]
