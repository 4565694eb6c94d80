"""Makes Triton's interpreter refuse what it would let pass and a GPU would not.

It runs programs one after another on host memory, so by itself it forgives an access just outside
a tensor or at an unaligned address, a false `multiple_of`, and a race between programs.
"""

from dataclasses import replace

import numpy as np
import torch
from triton.runtime import interpreter


def speed_up(monkeypatch):
    """The interpreter patches the language again at each nested call, which is most of its time."""
    patched = set()

    def patch_lang(original, function):
        languages = frozenset({"tl", "core"} & function.__globals__.keys())
        if languages in patched:
            return None
        patched.add(languages)
        return original(function)

    def launch(original, *args, **kwargs):
        patched.clear()
        return original(*args, **kwargs)

    for owner, name, wrapper in (
        (interpreter, "_patch_lang", patch_lang),
        (interpreter.GridExecutor, "__call__", launch),
    ):
        monkeypatch.setattr(owner, name, _around(getattr(owner, name), wrapper))
    # Without debug=True this only computes a condition that nothing looks at.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))


class StrictInterpreter:
    def __init__(self, monkeypatch):
        self.launches = 0
        self.loaded = None  # a list, if it is to take every address that is loaded
        self.only_last_program = False  # for tensors too large to walk through
        self._spans = []  # first byte and end of each tensor
        self._accesses = {"load": [], "store": []}
        self._builder = builder = interpreter.interpreter_builder
        speed_up(monkeypatch)
        for owner, name, wrapper in (
            (torch.Tensor, "data_ptr", self._data_ptr),
            (interpreter.GridExecutor, "__call__", self._launch),
            (builder, "create_masked_load", self._load),
            (builder, "create_masked_store", self._store),
            (builder, "create_atomic_rmw", self._atomic),
            (builder, "create_get_program_id", self._program_id),
            (interpreter.TensorHandle, "set_attr", self._hint),
        ):
            monkeypatch.setattr(owner, name, _around(getattr(owner, name), wrapper))

    def forget_tensors(self):
        self._spans.clear()

    def _data_ptr(self, original, tensor):
        """Whatever a kernel may touch, the host has taken the address of."""
        start = original(tensor)
        if tensor.numel():
            last = sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            self._spans.append((start, start + (last + 1) * tensor.element_size()))
        return start

    def _launch(self, original, executor, *args, **kwargs):
        self.launches += 1
        self._bounds = None
        (self._programs,) = executor.grid
        assert 0 < self._programs < 2**31
        if self.only_last_program:
            executor.grid = (1,)
        self._accesses = {"load": [], "store": []}
        with np.errstate(all="ignore"):
            original(executor, *args, **kwargs)
        self._check_for_races()

    def _program_id(self, original, axis):
        number = original(axis)
        if self.only_last_program:
            number.data[:] = self._programs - 1
        return number

    def _hint(self, original, handle, key, value):
        assert key != "tt.divisibility" or not (handle.data % value[0]).any(), "a false multiple_of"
        original(handle, key, value)

    def _load(self, original, pointers, mask, *rest):
        self._touch("load", pointers, mask)
        return original(pointers, mask, *rest)

    def _store(self, original, pointers, value, mask, *rest):
        self._touch("store", pointers, mask)
        return original(pointers, value, mask, *rest)

    def _atomic(self, original, operation, pointers, value, mask, *rest):
        self._touch("atomic", pointers, mask)
        return original(operation, pointers, value, mask, *rest)

    def _touch(self, kind, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not addresses.size:
            return
        size = pointers.get_element_ty().primitive_bitwidth // 8
        first, end = int(addresses.min()), int(addresses.max()) + size
        assert not (addresses % size).any(), f"an unaligned {kind}"
        if self._bounds is None:
            self._bounds = np.array(self._spans).T
        starts, stops = self._bounds
        is_inside = ((starts <= first) & (end <= stops)).any()
        # One access may also take many tensors that have a single value each.
        is_inside = is_inside or np.isin(addresses, starts[stops - starts == size]).all()
        assert is_inside, f"a {kind} outside every tensor"
        if kind == "load" and self.loaded is not None:
            self.loaded.append(addresses)
        if kind != "atomic" and self._programs > 1:
            self._accesses[kind].append((addresses, self._builder.grid_idx[0]))

    def _check_for_races(self):
        if not self._accesses["store"]:
            return
        written, writers = _joined(self._accesses["store"])
        order = written.argsort()
        written, writers = written[order], writers[order]
        for kind, accesses in self._accesses.items():
            addresses, programs = _joined(accesses)
            at = written.searchsorted(addresses).clip(max=len(written) - 1)
            racing = (written[at] == addresses) & (writers[at] != programs)
            assert not racing.any(), f"a {kind} races with another program's store"


def _around(original, wrapper):
    return lambda *args, **kwargs: wrapper(original, *args, **kwargs)


def _joined(accesses):
    addresses = [np.zeros(0, np.uint64), *(part for part, _ in accesses)]
    programs = np.repeat([program for _, program in accesses], [len(a) for a in addresses[1:]])
    return np.concatenate(addresses), programs
