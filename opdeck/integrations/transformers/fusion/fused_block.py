"""Runs a quantized layer, or its attention or feed-forward block, as a fused program.

At its first call, the block's own code is traced and goes through the graph passes. The result is a
program for any batch size and length, which blocks of the same structure share. On the CPU it gives
the same bits as the block's own code. Attention and the KV cache's `update` stay ordinary calls,
and the modules keep their classes, children and state dicts.

Each call checks that the traced code is unchanged, and that no hook would miss a call. Programs run
only in evaluation mode with gradients off, and not under autocast, `torch.compile`, `torch.func` or
a user's `TorchFunctionMode`. These blocks always run their own code:

- subclasses and remote code, experts, hybrids' mixers, cross-attention and latent attention;
- code that branches on a length or a value, computes with a mask or positions, or keeps state;
- a block with a hook, an adapter or a float linear layer anywhere but in its last linear layer;
- a block with a part that is patched, before injection or after;
- a block whose weights are on a device without opdeck's kernels.

If a whole layer runs its own code, its attention and feed-forward blocks may still have programs.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from opdeck._utils.torch_internals import Args, Kwargs, without_function_overrides
from opdeck.graphs.blocks.arguments import Signature, first_of, signature_of
from opdeck.graphs.blocks.placeholders import Placeholder, TensorPlaceholder
from opdeck.graphs.blocks.program import BlockProgram
from opdeck.graphs.guards.guard import Guard
from opdeck.graphs.guards.trace import Trace, unrecorded
from opdeck.graphs.modes import is_plain_inference
from opdeck.inject.batch_invariant.forward import INVARIANT_BLOCK, invariant_forward
from opdeck.inject.methods import FastPath, pickled_as
from opdeck.inject.padding import Unpadded
from opdeck.nn.layers import is_quantized
from opdeck.op_builder.contract.target import target_for

from .attention import attend_as
from .block_copy import BlockCopy
from .block_parts import Parts

_MOST_PROGRAMS = 16  # of one block
# A block may change at each call, as when a hook stores its output on it, and tracing costs as much
# as many calls. So after a few changes in a row, it is retraced only now and then.
_MOST_CHANGES_IN_A_ROW, _CALLS_BETWEEN_TRIES = 2, 100
_CLASSES_OF_ARGUMENTS = {type(None), bool, tuple, Placeholder, TensorPlaceholder}

# Layers that differ only in their weights share a program, which lives while one of them holds it.
_programs: WeakValueDictionary[Hashable, BlockProgram] = WeakValueDictionary()


class _Programs:
    """The programs of one block, which are valid while the block is unchanged."""

    def __init__(self, block: nn.Module) -> None:
        self.parts = Parts(block)
        self._by_call: dict[Hashable, BlockProgram] = {}
        self._guard: Guard | None = None

    @property
    def has_guard(self) -> bool:
        """False until the first program has been traced."""
        return self._guard is not None

    def holds(self, block: nn.Module) -> bool:
        guard = self._guard
        return guard is not None and guard.holds(block) and not self.parts.has_new_settings()

    def find(
        self, block: nn.Module, signature: Signature, tensors: list[Tensor], forms: Hashable
    ) -> BlockProgram | None:
        if (program := self._by_call.get((signature, forms))) is None:
            # Tracing synchronizes, which a graph capture forbids. The graph's own passes fuse the
            # block.
            is_capturing = target_for(signature.device.type).is_capturing()
            if is_capturing or len(self._by_call) >= _MOST_PROGRAMS:
                return None
            with unrecorded():
                if not self.parts.is_same(Parts(block)):  # it changed where no guard looks yet
                    self._guard = None
                    return None
                program = _shared_program(block, self.parts, signature, tensors, forms)
                self._extend_guard(block, program.check.guard.trace)
            program.check.guard.trace.count_as_run()
            self._by_call[signature, forms] = program
        return program if program.check.passed else None

    def _extend_guard(self, block: nn.Module, trace: Trace) -> None:
        whole = Trace()
        whole.types |= _CLASSES_OF_ARGUMENTS  # so that other arguments alone need no new guard
        whole.include(trace)
        if (guard := self._guard) is not None:
            whole.include(guard.trace)
        if guard is None or whole.size > guard.trace.size:
            self._guard = Guard(whole, block, tensors=False)


def _shared_program(
    block: nn.Module, parts: Parts, signature: Signature, tensors: list[Tensor], forms: Hashable
) -> BlockProgram:
    program = _programs.get(key := (parts.structure(block), signature, forms))
    if program is None or not program.check.guard.holds():
        program = BlockProgram(partial(BlockCopy, block, parts), signature, tensors)
        _programs[key] = program
    return program


class FusedBlock(FastPath):
    name = "forward"
    _programs: _Programs | None = None
    _changes_in_a_row = 0

    def applies(self) -> bool:
        """Whether it has only linear layers, norms and activations, and is not a list of layers."""
        layers = 0
        for part in self.module.modules():
            if isinstance(part, nn.Linear):
                layers += is_quantized(part)
                continue
            has_matrix = any(p.dim() > 1 for p in part.parameters(recurse=False))
            if has_matrix or isinstance(part, nn.ModuleList):
                return False
        return layers > 1

    def __call__(self, *args: Any, opdeck_unpadded: Unpadded | None = None, **kwargs: Any) -> Any:
        block = self.module
        result = self._fused(block, args, kwargs, opdeck_unpadded) if is_plain_inference() else None
        if result is not None:
            return result
        forward = invariant_forward if self.is_batch_invariant else type(block).forward
        return forward(block, *args, **kwargs)

    def _current_programs(self, block: nn.Module) -> _Programs | None:
        programs = self._programs
        if programs is not None and programs.has_guard:
            if programs.holds(block):
                self._changes_in_a_row = 0
                return programs
            changes = self._changes_in_a_row = self._changes_in_a_row + 1
            if changes > _MOST_CHANGES_IN_A_ROW and changes % _CALLS_BETWEEN_TRIES:
                return None
        programs = self._programs = _Programs(block)
        return programs

    def _fused(
        self, block: nn.Module, args: Args, kwargs: Kwargs, unpadded: Unpadded | None
    ) -> object:
        if (programs := self._current_programs(block)) is None:
            return None
        parts = programs.parts
        if not parts.is_fusable or parts.is_observed():
            return None
        with without_function_overrides():  # each would be asked for every shape and dtype
            signature, found = signature_of(args, kwargs), parts.tensors()
        if signature is None or found is None:
            return None
        if (program := programs.find(block, signature, *found)) is None:
            return None
        given = (kwargs, [block, *parts.modules], found[0])
        if unpadded is not None and program.is_row_wise:
            rows = unpadded.pack(args[0])
            attend = partial(_attend_unpadded, unpadded)
            result = program.run([rows[None], *args[1:]], *given, attend, 1, len(rows))
            return unpadded.unpack(result[0])
        shape = first_of(args, kwargs).shape
        return program.run(args, *given, attend_as, shape[0], shape[-2])


class BatchInvariantBlock(FusedBlock):
    """For a decoder's block whose own code has a gate that must be made batch-invariant."""

    is_batch_invariant = True

    def __reduce__(self) -> tuple[object, ...]:
        return pickled_as(INVARIANT_BLOCK, self.module)


def _attend_unpadded(
    unpadded: Unpadded, /, *args: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Restore the padded layout around attention, the only step that needs it."""
    heads = [unpadded.unpack(each[0].transpose(0, 1)).transpose(1, 2) for each in args[2:5]]
    given: list[Any] = [*args[:2], *heads, unpadded.mask, *args[6:]]
    output, weights = attend_as(*given, **options)
    return unpadded.pack(output), weights
