"""Finds every value that traced code can read, by following the names that it mentions.

Library code is trusted, so its dependencies only have to be watched (the `_follow` methods). A
value that user code can name is *exposed* to it, and must also be harmless (the `_expose` methods).
"""

import builtins
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType

from torch import Tensor, nn

from opdeck._utils.objects.functions import code_in

from . import harmless
from .bytecode import joined
from .callables import cells_of, is_method, parts_of_callable
from .tensors import has_address, parts_of
from .trace import Trace, UserLine, is_library_name, is_own_name, is_user_module_name
from .watched import Collections

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # of `type.__flags__`
_TENSOR_TABLES = ("_parameters", "_buffers")
_SCALARS = {type(None), bool, int, float, str}
_MOST_EXPOSED_ITEMS = 10_000  # a guard looks at each whenever it is asked
_ADDING_METHODS = {"append", "extend", "insert", "add", "update", "setdefault"}

Writable = list[object] | dict[object, object] | set[object]
_Function = tuple[CodeType, int]  # with the id of its globals, since two files may hold equal code


class Dependencies:
    """The values to watch, in flat lists that a `Guard` can compare quickly."""

    def __init__(self, trace: Trace, root: nn.Module | None, follows_tensors: bool) -> None:
        self.namespaces: list[Mapping[str, object]] = []  # `namespaces[i][keys[i]]` is watched
        self.keys: list[str] = []
        self.owners: list[object] = []  # `getattr(owners[i], attributes[i])` is watched
        self.attributes: list[str] = []
        self.objects: list[object] = []  # their classes are watched
        self.scopes: list[Mapping[str, object]] = []  # where a new name may hide another
        self.empty = Collections()  # most of them are tables of hooks
        self.collections = Collections()  # their items are watched, or a dict's values
        self.tensors: list[Tensor] = []
        self.named_tensors: set[int] = set()  # the ids of those that user code can reach
        self.writable: list[tuple[Writable, str]] = []  # what user code may add to, with its name
        self.obstacle: str | None = None  # a user function that cannot be guarded, and why

        self._trace, self._follows_tensors = trace, follows_tensors
        self._seen: set[object] = {id(root)}
        self._added: set[int] = set()  # the ids of `objects`
        self._exposed: set[object] = {id(root)}
        user_functions = sorted(_by_function(trace.user_lines.values()), key=_may_write)
        self._writers = {each.function for each in user_functions if _may_write(each)}
        self._user_functions = {(each.code, id(each.namespace)): each for each in user_functions}
        self._code = trace.code.union(each.code for each in user_functions)
        self._called = {code.co_name for code in self._code}
        self._found: set[_Function] = set()  # the user functions that were reached
        # Each attribute that user code names, with one function that does so: a writer, if any.
        self._readers = {
            name: each.function for each in user_functions for name in each.mentions.attributes
        }
        self.names: set[str] = set().union(*map(_names_in, self._code))
        if not follows_tensors:
            self.names.difference_update(_TENSOR_TABLES)

        for (code, _), namespace in trace.functions.items():
            if not is_own_name(str(namespace["__name__"])):  # its globals are caches
                self._add_globals(namespace, code.co_names)
        for function in user_functions:
            self._expose_globals(function)
        for kind in trace.types:
            self._add_class(kind)
        if root is not None:
            self._add_class(type(root))
            self._follow_attributes(root)
        self._require_all_found()
        modules = {namespace["__name__"] for namespace in trace.functions.values()}
        if user_functions and "torch.random" in modules:
            self._reject(user_functions[0].function, "may seed torch's generator")

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _reject(self, function: str, reason: str) -> None:
        self.obstacle = self.obstacle or f"{function}, which {reason}"

    def _add_entry(self, owner: object, namespace: Mapping[str, object], name: str) -> None:
        if self._is_new((id(owner), name)):
            self.namespaces.append(namespace)
            self.keys.append(name)
            self._follow(namespace[name], name)

    def _add_scope(self, owner: object, namespace: Mapping[str, object]) -> bool:
        if is_new := self._is_new((id(owner), None)):
            self.scopes.append(namespace)
        return is_new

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
        if not self._is_new(kind):
            return
        for base in kind.__mro__:
            if not (_may_be_patched(base) and self._add_scope(base, namespace := vars(base))):
                continue
            for name, value in list(namespace.items()):
                if name in self.names or self._has_run(value):
                    self.names.add(name)  # `__call__`, for one, is used and never named
                    self._add_entry(base, namespace, name)
                    if name in self._readers and not is_method(value):
                        self._expose(value, name, self._readers[name])

    def _has_run(self, value: object) -> bool:
        if isinstance(value, (staticmethod, classmethod)):
            value = value.__func__
        if not isinstance(value, FunctionType):
            return False
        code = value.__code__  # which is slow to hash
        return code.co_name in self._called and code in self._code

    def _follow(self, value: object, name: str) -> None:
        if type(value) in _SCALARS or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, (dict, list, set)):
            self._add_collection(value, name)
            if value:
                self._follow_each(value.values() if isinstance(value, dict) else value, name)
        elif isinstance(value, nn.Module):
            if self._may_be_read(value):
                self._add_object(value)
        elif isinstance(value, tuple):
            self._follow_each(value, name)
        elif isinstance(value, Tensor):
            self._follow_tensor(value)
        elif isinstance(value, MethodType):
            self._follow(value.__func__, name)
            if self._user_functions:
                self._follow(value.__self__, name)
        elif isinstance(value, (staticmethod, classmethod)):
            self._follow(value.__func__, name)
        elif isinstance(value, property):
            self._follow(value.fget, name)
        elif isinstance(value, partial):
            self._follow_partial(value, name)
        elif isinstance(value, FunctionType):
            self._follow_function(value, name)
        elif isinstance(value, type):
            if value in self._trace.types or issubclass(value, nn.Module):
                self._add_class(value)
        elif self._may_be_read(value):
            self._add_object(value)

    def _follow_each(self, values: Iterable[object], name: str) -> None:
        for value in list(values):
            self._follow(value, name)

    def _may_be_read(self, value: object) -> bool:
        """Library code reads only objects that it got as arguments. User code may read any."""
        kind = type(value)
        if not (self._user_functions or kind in self._trace.types) or isinstance(value, ModuleType):
            return False
        if isinstance(value, nn.Module):
            return True
        # opdeck's other objects hold caches and counters, which change from call to call.
        return _is_defined_elsewhere(kind) and hasattr(value, "__dict__")

    def _add_object(self, value: object) -> None:
        if id(value) not in self._added:
            self._added.add(id(value))
            self.objects.append(value)
            self._add_collection(vars(value), "", value)
            if self._user_functions:
                self._add_class(type(value))
            self._follow_attributes(value)

    def _follow_attributes(self, owner: object) -> None:
        attributes = vars(owner)
        for name in self.names.intersection(attributes):
            self._follow(attributes[name], name)
        for name in filter(self._readers.__contains__, attributes):
            self._expose(attributes[name], name, self._readers[name])
        if self._user_functions and isinstance(owner, nn.Module):
            for table in (owner._parameters, owner._buffers):
                self.named_tensors.update(id(table[name]) for name in self._readers.keys() & table)

    def _follow_tensor(self, tensor: Tensor) -> None:
        if self._follows_tensors:
            for owner, name, part in parts_of(tensor):
                if owner is not None:
                    self._add_attribute(owner, name)
                if has_address(part):
                    self.tensors.append(part)
        if self._user_functions:
            self._add_object(tensor)

    def _follow_function(self, function: FunctionType, name: str) -> None:
        user_code = self._user_functions.get(_key_of(function))
        if self._has_run(function):
            self._add_attribute(function, "__code__")
            self._follow(getattr(function, "__wrapped__", None), name)
        cells = cells_of(function) if self._user_functions else {}
        if user_code is None or not is_user_module_name(harmless.home_of(function)):
            # A library's decorator may hold the only reference to a user function.
            inner = (cell.cell_contents for cell in cells.values())
            self._follow_each((each for each in inner if isinstance(each, FunctionType)), name)
            return
        self._found.add(_key_of(function))
        self._add_object(function)
        for variable, cell in cells.items():
            self._add_attribute(cell, "cell_contents")
            self._expose(cell.cell_contents, variable, user_code.function)
        for defaults in ("__defaults__", "__kwdefaults__"):
            self._add_attribute(function, defaults)
            self._expose(getattr(function, defaults), "a default argument", user_code.function)

    def _follow_partial(self, value: partial[object], name: str) -> None:
        self._follow(value.func, name)
        function = getattr(value.func, "__func__", value.func)
        if not isinstance(function, FunctionType):
            return
        if user_code := self._user_functions.get(_key_of(function)):
            for argument in (value.args, value.keywords):
                self._expose(argument, "a bound argument", user_code.function)

    def _add_collection(self, items: Collection[object], name: str, owner: object = None) -> None:
        (self.collections if items else self.empty).add(items, name, owner)

    def _add_attribute(self, owner: object, name: str) -> None:
        self.owners.append(owner)
        self.attributes.append(name)

    def _expose_globals(self, user_code: UserLine) -> None:
        namespace, mentions = user_code.namespace, user_code.mentions
        for name in sorted(mentions.attributes):
            if not harmless.is_harmless_attribute(name):
                self._reject(user_code.function, f"uses {name}")
        self._add_scope(namespace, namespace)
        for name in sorted(mentions.globals):
            scope = namespace if name in namespace else vars(builtins)
            if name in scope:
                self._add_entry(scope, scope, name)
                self._expose(scope[name], name, user_code.function, mentions.attributes)

    def _expose(
        self, value: object, name: str, reader: str, members: Collection[str] | None = None
    ) -> None:
        """Checks a value that the function `reader` can reach by that name.

        If the value is a module, the function names only those `members` of it.
        """
        key: object = (id(value), id(members)) if isinstance(value, ModuleType) else id(value)
        if reader in self._writers and isinstance(value, (list, dict, set)):
            key = (key, reader)  # a function that only reads it may have come first
        if isinstance(value, harmless.CONSTANTS) or key in self._exposed:
            return
        self._exposed.add(key)
        if isinstance(value, ModuleType):
            is_harmless = self._expose_module(value, name, reader, members)
        elif isinstance(value, (tuple, frozenset, list, set, dict)):
            is_harmless = self._expose_items(value, name, reader)
        else:
            self._follow(value, name)
            is_harmless = self._expose_object(value, name, reader)
        if not is_harmless:
            self._reject(reader, f"uses {name}")

    def _expose_module(
        self, module: ModuleType, name: str, reader: str, members: Collection[str] | None
    ) -> bool:
        if not harmless.is_harmless_module(module):
            return False
        # A user's module of settings may be handed to another function, which names other members.
        if is_user_module_name(module.__name__):
            members = None
        self._add_scope(namespace := vars(module), namespace)
        for member in sorted(namespace.keys() & (self._readers if members is None else members)):
            self._add_entry(namespace, namespace, member)
            self._expose(namespace[member], f"{name}.{member}", reader, members)
        return True

    def _expose_items(self, collection: Collection[object], name: str, reader: str) -> bool:
        if len(collection) > _MOST_EXPOSED_ITEMS:
            return False
        self._follow(collection, name)
        if reader in self._writers and isinstance(collection, (list, dict, set)):
            self.writable.append((collection, name))
        items = list(collection)
        if isinstance(collection, dict):
            if items:
                self._add_collection(collection.keys(), name)
            items += [*collection.values(), getattr(collection, "default_factory", None)]
        if hasattr(collection, "__dict__"):
            self._add_object(collection)
        for item in items:
            self._expose(item, name, reader)
        return True

    def _expose_object(self, value: object, name: str, reader: str) -> bool:
        if isinstance(value, (MethodType, partial)):
            for part in parts_of_callable(value):
                self._expose(part, name, reader)
            return True
        if isinstance(value, Tensor):
            self.named_tensors.add(id(value))
            return True
        if is_own_name(type(value).__module__):
            return True
        if isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, FunctionType):
            self._add_object(value)
        elif harmless.is_plain_object(value):
            self._add_object(value)
            return True
        return harmless.is_harmless_callable(value)

    def _require_all_found(self) -> None:
        """Rejects user code that no watched value leads to, since it could change unnoticed."""
        inner = {
            (each, home)
            for code, home in self._user_functions
            for each in code_in(code)
            if each is not code
        }
        for key, user_code in self._user_functions.items():
            if key not in self._found and key not in inner:
                self._reject(user_code.function, "is kept where no guard can watch it")
        for argument, function in self._trace.arguments.items():
            if argument not in self._seen:
                self._reject(function, "is given an object that no guard can watch")


def _key_of(function: FunctionType) -> _Function:
    return function.__code__, id(function.__globals__)


def _by_function(lines: Iterable[UserLine]) -> list[UserLine]:
    """Merges the lines of each function into one record."""
    groups = defaultdict(list)
    for line in lines:
        groups[id(line.code), id(line.namespace)].append(line)
    return [
        group[0]._replace(mentions=joined(line.mentions for line in group))
        for group in groups.values()
    ]


def _may_write(function: UserLine) -> bool:
    mentions = function.mentions
    return mentions.sets_items or not _ADDING_METHODS.isdisjoint(mentions.attributes)


def _is_defined_elsewhere(kind: type) -> bool:
    """Whether the class is the user's, or that of a library other than opdeck."""
    name = kind.__module__
    return is_user_module_name(name) or (is_library_name(name) and not is_own_name(name))


def _may_be_patched(kind: type) -> bool:
    """Of opdeck's own classes, a user is expected to patch only the modules and the tensors."""
    is_mutable = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    is_met = issubclass(kind, (nn.Module, Tensor)) and is_library_name(kind.__module__)
    return is_mutable and (is_met or _is_defined_elsewhere(kind))


def _names_in(code: CodeType) -> set[str]:
    """The attributes that the code may read, with its strings, as in `getattr(self, "name")`.

    A constructor's strings only name attributes that it sets.
    """
    if code.co_name == "__init__":
        return set(code.co_names)
    return {*code.co_names, *(value for value in code.co_consts if isinstance(value, str))}
