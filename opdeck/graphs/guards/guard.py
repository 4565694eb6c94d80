"""Notices when anything that traced code could read has changed.

A graph reads the weights' memory at each replay, so writes to them need no guard. Everything that
Python's decisions depended on does: the globals that the code names, the methods of the classes
that it met, and the attributes of the objects that it was given.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import chain, islice
from operator import getitem, is_

import torch
from torch import Tensor, nn

from opdeck._utils.objects.methods import Method

from .dependencies import Dependencies, Writable
from .trace import Trace
from .watched import Watched

Attribute = tuple[int, str]  # the id of its owner, and its name

_MISSING = object()
_MOST_COPIED = 1024  # values; enough for a counter, or for rotary frequencies


class Guard:
    """A snapshot of all that the code of `trace` can reach from its globals and from `root`.

    With `tensors`, that includes the tensors' addresses and strides. `root` owns the guard, so the
    guard keeps no reference to it, and its methods take it as an argument. `holds` runs at every
    call of a fast path, and so leaves its loops to C.

    `obstacle` names a user function of the trace that cannot be guarded, and says why.
    """

    def __init__(self, trace: Trace, root: nn.Module | None = None, *, tensors: bool) -> None:
        self.trace = trace
        self._dependencies = found = Dependencies(trace, root, tensors)
        self.obstacle = found.obstacle
        self._collections = list(map(_items_of, found.collections.items))
        self._lengths = list(map(len, self._collections))
        self._values = list(self._current_values())
        self._root = self._current_root(root)
        self._memory = self._current_memory()
        self._scope_sizes = list(map(len, found.scopes))
        self._members = self._current_members()
        # Held, so that no other object can take one's id.
        self._root_attributes = [] if root is None else _attributes_of(root)

    def holds(self, root: nn.Module | None = None) -> bool:
        """Whether every value is still the same object.

        A fast path asks this before it skips the traced code, so an enclosing trace takes that code
        in.
        """
        self.trace.count_as_run()
        if any(self._dependencies.empty.items) or self._lengths != list(
            map(len, self._collections)
        ):
            return False
        if self._root != self._current_root(root) or self._memory != self._current_memory():
            return False
        try:
            return not self._new_members() and all(map(is_, self._values, self._current_values()))
        except (KeyError, ValueError):  # a name was deleted
            return False

    def tensor_attributes(self, root: nn.Module) -> dict[Attribute, Tensor]:
        """The plain tensors that its objects hold, other than as parameters and buffers."""
        return {
            (id(owner), name): value
            for owner in (root, *self._dependencies.objects)
            for name, value in vars(owner).items()
            if type(value) is Tensor
        }

    def difference(self, root: nn.Module, unread: Collection[Attribute] = ()) -> str | None:
        """The name of something that has changed, or None.

        It is slower than `holds`, but accepts an equal value in place of the old one. For an
        `unread` attribute it accepts any tensor of the same shape, dtype and device.
        """
        found, before = self._dependencies, iter(self._values)
        for namespace, key in zip(found.namespaces, found.keys, strict=True):
            if not _are_equal(next(before), namespace.get(key, _MISSING)):
                return key
        for owner, name in zip(found.owners, found.attributes, strict=True):
            if next(before) is not _attribute(owner, name):
                return "a closure" if name == "cell_contents" else name
        for instance in found.objects:
            if (kind := next(before)) is not type(instance):
                return f"the class of a {getattr(kind, '__name__', kind)}"
        for watched, length in zip(found.collections, self._lengths, strict=True):
            if changed := _changed(watched, list(islice(before, length)), unread):
                return changed
        for watched in found.empty:
            if watched.items and (changed := _changed(watched, [], unread)):
                return changed
        attributes = dict(zip(vars(root), _attributes_of(root), strict=True))
        if changed := _changed(Watched(attributes, "", root), self._root_attributes, unread):
            return changed
        if self._root[0] is not type(root):
            return "the model's class"
        if self._memory != self._current_memory():
            return "a tensor's memory"
        return min(self._new_members(), default=None)

    def watch_writes(self) -> Callable[[], bool]:
        """Returns a function that says whether a guarded tensor has been written to since.

        Library code may overwrite a small tensor with the same values. Any other write counts,
        since user code may add zero in this step and one in the next.
        """
        tensors, named = self._dependencies.tensors, self._dependencies.named_tensors
        versions = list(map(_version_of, tensors))
        copies = [t.detach().clone() if t.numel() <= _MOST_COPIED else None for t in tensors]

        def is_changed(tensor: Tensor, version: int | None, copy: Tensor | None) -> bool:
            is_written = _version_of(tensor) != version
            if copy is None or (is_written and id(tensor) in named):
                return is_written
            may_differ = is_written or version is None or id(tensor) in named
            return may_differ and not torch.equal(tensor, copy)

        return lambda: any(map(is_changed, tensors, versions, copies))

    def checkpoint(self) -> Callable[[], str | None]:
        """Returns a function that restores the collections that user code has changed since.

        That function returns the name of one of them, or None.
        """
        kept = [(items, name, _entries(items)) for items, name in self._dependencies.writable]

        def undo() -> str | None:
            changed = None
            for items, name, before in kept:
                now = _entries(items)
                if len(now) != len(before) or not all(map(is_, before, now)):
                    _refill(items, before)
                    changed = name
            return changed

        return undo

    def _new_members(self) -> set[str]:
        """Names that the code uses and that a class or module has gained or lost.

        A new one may shadow a base class's. Other names do not count, since Python adds some
        itself, as when an object is copied.
        """
        sizes, new = list(map(len, self._dependencies.scopes)), set[str]()
        if sizes != self._scope_sizes:
            new = new.union(*map(set.symmetric_difference, self._current_members(), self._members))
            if not new:
                self._scope_sizes = sizes
        return new

    def _current_members(self) -> list[set[str]]:
        return [
            self._dependencies.names.intersection(members) for members in self._dependencies.scopes
        ]

    def _current_values(self) -> Iterable[object]:
        found = self._dependencies
        return chain(
            map(getitem, found.namespaces, found.keys),
            map(getattr, found.owners, found.attributes),
            map(type, found.objects),
            chain.from_iterable(self._collections),
        )

    def _current_root(self, root: nn.Module | None) -> list[object]:
        return [] if root is None else [type(root), *map(id, root.__dict__.values())]

    def _current_memory(self) -> list[object]:
        numbers: list[object] = []
        if tensors := self._dependencies.tensors:
            for read in (Tensor.data_ptr, Tensor.stride, Tensor.numel):
                numbers += map(read, tensors)
        return numbers


def _items_of(collection: Collection[object]) -> Collection[object]:
    return collection.values() if isinstance(collection, dict) else collection


def _entries(items: Writable) -> list[object]:
    """Its items in a flat list. A dict gives each key followed by its value."""
    return list(chain.from_iterable(items.items()) if isinstance(items, dict) else items)


def _refill(items: Writable, entries: list[object]) -> None:
    items.clear()
    if isinstance(items, dict):
        for key, value in zip(entries[::2], entries[1::2], strict=True):
            items[key] = value
    elif isinstance(items, list):
        items.extend(entries)
    else:
        items.update(entries)


def _version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def _attributes_of(root: nn.Module) -> list[object]:
    """One of the root's methods owns the guard, so methods are kept by id to avoid a cycle."""
    return [id(value) if isinstance(value, Method) else value for value in vars(root).values()]


def _attribute(owner: object, name: str) -> object:
    try:
        return getattr(owner, name, _MISSING)
    except ValueError:  # an emptied cell
        return _MISSING


def _changed(watched: Watched, before: list[object], unread: Collection[Attribute]) -> str | None:
    now = _items_of(watched.items)
    if len(now) == len(before) and all(map(is_, before, now)):
        return None
    if watched.owner is None:
        is_same = len(now) == len(before) and all(map(_are_equal, before, now))
        return None if is_same else watched.name
    kind = type(watched.owner)
    if len(now) < len(before):
        return f"the attributes of a {kind.__name__}"
    for at, (name, value) in enumerate(zip(watched.items, now, strict=True)):
        # A new attribute changes nothing if it only repeats the class's.
        old = before[at] if at < len(before) else getattr(kind, str(name), _MISSING)
        is_equal = _are_equal(old, value)
        if not (is_equal or ((id(watched.owner), name) in unread and _are_alike(old, value))):
            return f"{kind.__name__}.{name}"
    return None


def _are_alike(old: object, new: object) -> bool:
    if type(old) is not Tensor or type(new) is not Tensor:
        return False
    return (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)


def _are_equal(old: object, new: object) -> bool:
    """Compares plain data. The guard also watches the old value's items, so they are unchanged."""
    if old is new or type(old) is not type(new):
        return old is new
    if type(old) in (int, float, str):
        return repr(old) == repr(new)  # which tells 0.0 from -0.0
    if (type(old) is list or type(old) is tuple) and isinstance(new, (list, tuple)):
        return len(old) == len(new) and all(map(_are_equal, old, new))
    if type(old) is dict and isinstance(new, dict):
        return _are_equal(list(old.items()), list(new.items()))
    if isinstance(old, partial) and isinstance(new, partial):
        return _are_equal(*([each.func, each.args, each.keywords] for each in (old, new)))
    return False
