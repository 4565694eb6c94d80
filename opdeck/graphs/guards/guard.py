"""Notices when anything that traced code could read has changed.

A graph reads the weights' memory at each replay, so writes to them need no notice. Everything that
Python decided from does: the globals that the code names, the methods of the classes that it met,
and the attributes of the objects that it was given.
"""

from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from operator import getitem, is_
from types import CodeType, FunctionType, MethodType, ModuleType

import torch
from torch import Tensor, nn

from opdeck._utils.devices import has_strided_memory
from opdeck._utils.methods import Method

from .trace import Trace, is_library_name, is_own_name

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # of `type.__flags__`
_TENSOR_TABLES = ("_parameters", "_buffers")
_PLAIN_TENSORS = (Tensor, nn.Parameter)


class Guard:
    """What the code of `trace` can reach from its globals and from `root`, as it is now.

    With `tensors`, that includes where the tensors are in memory. The root owns the guard, so the
    guard does not refer to it. `holds` runs on every call, and so leaves its loops to C.
    """

    def __init__(self, trace: Trace, root: nn.Module | None = None, *, tensors: bool) -> None:
        self.trace = trace
        self._reach = _Reach(trace, root, tensors)
        self._values = list(self._current_values())
        self._numbers = self._current_numbers(root)
        self._class_sizes = list(map(len, self._reach.classes))
        self._members = self._current_members()
        # Held, so that no other object can take one's id.
        attributes = () if root is None else vars(root).values()
        self._held = [value for value in attributes if not isinstance(value, Method)]

    def holds(self, root: nn.Module | None = None) -> bool:
        """A fast path asks before it runs, so a recording around it takes this trace in."""
        self.trace.count_as_run()
        if any(self._reach.empty) or self._numbers != self._current_numbers(root):
            return False
        if self._has_new_member():
            return False
        try:
            return all(map(is_, self._values, self._current_values()))
        except KeyError:  # a name was deleted
            return False

    def _has_new_member(self) -> bool:
        """One may hide a base's. Python adds others of its own, as when an object is copied."""
        sizes = list(map(len, self._reach.classes))
        if sizes != self._class_sizes:
            if self._current_members() != self._members:
                return True
            self._class_sizes = sizes
        return False

    def _current_members(self) -> list[set[str]]:
        return [self._reach.names.intersection(members) for members in self._reach.classes]

    def _current_values(self) -> Iterable[object]:
        reach = self._reach
        return chain(
            map(getitem, reach.namespaces, reach.keys),
            map(getattr, reach.owners, reach.attributes),
            map(type, reach.objects),
            chain.from_iterable(reach.collections),
        )

    def _current_numbers(self, root: nn.Module | None) -> list[object]:
        reach = self._reach
        numbers: list[object] = [*map(len, reach.collections)]
        if root is not None:
            numbers += (type(root), *map(id, root.__dict__.values()))
        if reach.tensors:
            for read in (Tensor.data_ptr, Tensor.stride, Tensor.numel):
                numbers += map(read, reach.tensors)
        return numbers


class _Reach:
    """The places that traced code can read, found by following the names that it mentions."""

    def __init__(self, trace: Trace, root: nn.Module | None, follows_tensors: bool) -> None:
        self.namespaces: list[Mapping[str, object]] = []  # each with one of `keys`
        self.keys: list[str] = []
        self.owners: list[object] = []  # each with one of `attributes`
        self.attributes: list[str] = []
        self.objects: list[object] = []  # whose classes count
        self.classes: list[Mapping[str, object]] = []  # their members
        self.empty: list[object] = []  # collections, most of them tables of hooks
        self.collections: list[Collection[object]] = []  # whose items count
        self.tensors: list[Tensor] = []

        self._trace, self._follows_tensors = trace, follows_tensors
        self.names: set[str] = set().union(*map(_names_in, trace.code))
        if not follows_tensors:
            self.names.difference_update(_TENSOR_TABLES)
        self._seen: set[object] = {id(root)}
        for code, namespace in trace.code.items():
            if not is_own_name(str(namespace["__name__"])):  # its globals are caches
                self._add_globals(namespace, code.co_names)
        for kind in trace.types:
            self._add_class(kind)
        if root is not None:
            self._add_class(type(root))
            self._follow_attributes(root)

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _add_entry(self, owner: object, namespace: Mapping[str, object], name: str) -> None:
        if self._is_new((id(owner), name)):
            self.namespaces.append(namespace)
            self.keys.append(name)
            self._follow(namespace[name])

    def _add_globals(self, namespace: dict[str, object], names: tuple[str, ...]) -> None:
        """A function's names also lead through modules, as in `nn.functional.silu`."""
        namespaces, modules = [namespace], set[object]()
        for namespace in namespaces:
            for name in namespace.keys() & names:
                self._add_entry(namespace, namespace, name)
                value = namespace[name]
                is_module = isinstance(value, ModuleType) and is_library_name(value.__name__)
                if is_module and value not in modules:
                    modules.add(value)
                    namespaces.append(vars(value))

    def _add_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if _may_be_patched(base) and self._is_new((id(base), None)):
                self.classes.append(namespace := vars(base))
                for name, value in list(namespace.items()):
                    if name in self.names or self._has_run(value):
                        self.names.add(name)  # `__call__`, for one, is used and never named
                        self._add_entry(base, namespace, name)

    def _has_run(self, value: object) -> bool:
        return isinstance(value, FunctionType) and value.__code__ in self._trace.code

    def _follow(self, value: object) -> None:
        if not self._is_new(id(value)):
            return
        if isinstance(value, (dict, list, set)):
            self._follow_each(self._add_collection(value))
        elif isinstance(value, tuple):
            self._follow_each(value)
        elif isinstance(value, Tensor):
            if self._follows_tensors:
                self._add_tensor(value)
        elif isinstance(value, (MethodType, staticmethod, classmethod)):
            self._follow(value.__func__)
        elif self._has_run(value):
            self._add_attribute(value, "__code__")
            self._follow(getattr(value, "__wrapped__", None))
        elif isinstance(value, type):
            if value in self._trace.types or issubclass(value, nn.Module):
                self._add_class(value)
        elif self._was_read(value):
            self.objects.append(value)
            self._add_collection(vars(value))
            self._follow_attributes(value)

    def _was_read(self, value: object) -> bool:
        kind = type(value)
        if kind not in self._trace.types or isinstance(value, ModuleType):
            return False
        if isinstance(value, nn.Module):
            return True
        # opdeck's other objects keep their own books, which change from call to call.
        is_theirs = is_library_name(kind.__module__) and not is_own_name(kind.__module__)
        return is_theirs and hasattr(value, "__dict__")

    def _follow_attributes(self, owner: object) -> None:
        attributes = vars(owner)
        self._follow_each([attributes[name] for name in attributes.keys() & self.names])

    def _follow_each(self, values: Iterable[object]) -> None:
        for value in list(values):
            self._follow(value)

    def _add_collection(self, collection: Collection[object]) -> Collection[object]:
        """Returns its items, or a dict's values."""
        items = collection.values() if isinstance(collection, dict) else collection
        if items:
            self.collections.append(items)
        else:
            self.empty.append(collection)
        return items

    def _add_attribute(self, owner: object, name: str) -> None:
        self.owners.append(owner)
        self.attributes.append(name)

    def _add_tensor(self, tensor: Tensor) -> None:
        if not has_strided_memory(tensor.device):
            return
        if hasattr(tensor, "to_local"):  # it may stand for a whole, of which this rank has a shard
            tensor = tensor.to_local()
        if type(tensor) in _PLAIN_TENSORS:
            if tensor.layout is torch.strided:
                self.tensors.append(tensor)
        elif hasattr(tensor, "__tensor_flatten__"):  # a wrapper, such as a quantized weight
            for name in tensor.__tensor_flatten__()[0]:
                self._add_attribute(tensor, name)
                self._add_tensor(getattr(tensor, name))


def _may_be_patched(kind: type) -> bool:
    """Of opdeck's own classes, a program meets only the modules and the tensors."""
    if is_own_name(kind.__module__) and not issubclass(kind, (nn.Module, Tensor)):
        return False
    is_mutable = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return is_mutable and is_library_name(kind.__module__)


def _names_in(code: CodeType) -> set[str]:
    """Strings count too, as in `getattr(self, "name")`. A constructor's name what it sets."""
    if code.co_name == "__init__":
        return set(code.co_names)
    return {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))}
