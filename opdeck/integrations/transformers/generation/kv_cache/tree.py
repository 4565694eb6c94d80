"""A cache as a tree of objects, dicts and lists, whose leaves are tensors and Python's values."""

import copy
from collections.abc import Iterator
from functools import cache
from typing import Any, TypeGuard, TypeVar

from torch import Tensor
from transformers import cache_utils as stock

from opdeck.graphs.capture import CaptureError

Path = tuple[Any, ...]  # of attributes' names, keys and indices
_Node = TypeVar("_Node")

_OBJECTS = (stock.Cache, stock.CacheLayerMixin, stock.LinearAttentionCacheLayerMixin)
_OF_ANY_CLASS = ("__dict__", "__weakref__")


def is_object(node: object, path: Path) -> bool:
    """Whether its attributes are part of the cache. A model's own cache may have any class."""
    is_known = isinstance(node, _OBJECTS) or type(node).__module__ == stock.__name__
    return (is_known or not path) and hasattr(node, "__dict__")


def _children(node: object, path: Path) -> dict[Any, Any] | None:
    if isinstance(node, dict):
        return node
    if type(node) in (list, tuple):
        return dict(enumerate(node))  # type: ignore[arg-type]
    return vars(node) if is_object(node, path) else None


def walk(node: object, path: Path = ()) -> Iterator[tuple[Path, object, bool]]:
    """Each node with its path, and whether it is a leaf."""
    children = _children(node, path)
    yield path, node, children is None
    for key, child in (children or {}).items():
        yield from walk(child, (*path, key))


def leaves(root: object) -> dict[Path, object]:
    return {path: node for path, node, is_leaf in walk(root) if is_leaf}


def rebuilt(node: _Node, path: Path = ()) -> _Node:
    """A tree of new nodes with the same leaves."""
    if (children := _children(node, path)) is None:
        return node
    children = {key: rebuilt(child, (*path, key)) for key, child in children.items()}
    if isinstance(node, (list, tuple)):
        return type(node)(children.values())
    other = copy.copy(node) if isinstance(node, dict) else object.__new__(type(node))
    (other if isinstance(other, dict) else vars(other)).update(children)
    return other


def node_at(node: Any, path: Path) -> Any:
    for key in path:
        node = node[key] if isinstance(node, (dict, list, tuple)) else vars(node)[key]
    return node


def put(root: object, path: Path, leaf: object) -> None:
    parent, key = node_at(root, path[:-1]), path[-1]
    if isinstance(parent, tuple):
        put(root, path[:-1], tuple(leaf if at == key else old for at, old in enumerate(parent)))
    else:
        (parent if isinstance(parent, (dict, list)) else vars(parent))[key] = leaf


def name_of(path: Path) -> str:
    """The attribute in which a leaf lies."""
    return next((key for key in reversed(path) if isinstance(key, str)), "state")


def keep_changes(before: object, after: object, fixed: dict[Path, Tensor]) -> None:
    """Copies back the `fixed` tensors that a step has replaced. Any other change is an error."""
    old_leaves, new_leaves = leaves(before), leaves(after)
    replaced = []
    for path in {**old_leaves, **new_leaves}:
        old, new = old_leaves.get(path), new_leaves.get(path)
        if new is old:
            continue
        if path in fixed and _is_like(new, fixed[path]):
            replaced.append((fixed[path], new.clone()))  # it may be a view of another
        elif isinstance(old, Tensor) or isinstance(new, Tensor):
            raise CaptureError(f"its cache's {name_of(path)} changes its size in a step")
        elif new != old:
            raise CaptureError(f"its cache's {name_of(path)} changes in Python at each step")
    for tensor, new in replaced:
        tensor.copy_(new)


def _is_like(other: object, tensor: Tensor) -> TypeGuard[Tensor]:
    return isinstance(other, Tensor) and (other.shape, other.dtype) == (tensor.shape, tensor.dtype)


def mix_in(mixin: type, node: object) -> None:
    """Puts the mixin's methods before the node's own. It stays an instance of its class."""
    kind: type = type(node)
    object.__setattr__(node, "__class__", _mixed(mixin, kind))


@cache
def _mixed(mixin: type, kind: type) -> type:
    methods = {name: value for name, value in vars(mixin).items() if name not in _OF_ANY_CLASS}
    # transformers would register a class that has a layer's type, in the place of its own.
    return type(kind.__name__, (kind,), {**methods, "_layer_type": None})
