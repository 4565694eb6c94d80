"""Lends a caller's cache to a graph, until the caller next uses it.

While a graph runs, it holds the tokens of a cache that was passed to `generate`. A callback that
uses that cache gets the tokens back first, and the rest of the call takes eager steps.
"""

from collections.abc import Callable

from transformers import cache_utils as stock

from .low_precision import LowPrecisionCache
from .tree import is_object, mix_in, walk

_recalls: dict[int, Callable[[], None]] = {}


class _Lent:
    """A mixin for an object whose state is in a graph. Any use of the object ends the loan."""

    def __getattribute__(self, name: str) -> object:
        _recall(self)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        _recall(self)
        object.__setattr__(self, name, value)


def _recall(holder: object) -> None:
    if (recall := _recalls.get(id(holder))) is not None:
        recall()


class Loan:
    """Calls `recall` before anybody sees a cache whose state has moved into a graph's.

    `recall` must end the loan and give the state back. Keeping the cache current at each step
    instead would copy it at each step, whether or not it is read.
    """

    def __init__(self, cache: object, recall: Callable[[], None]) -> None:
        objects = [node for path, node, _ in walk(cache) if is_object(node, path)]
        only_layers = (stock.DynamicCache, stock.EncoderDecoderCache, LowPrecisionCache)
        self._classes = [(node, type(node)) for node in objects if type(node) not in only_layers]
        for holder, _ in self._classes:
            mix_in(_Lent, holder)
            _recalls[id(holder)] = recall

    def end(self) -> None:
        for holder, kind in self._classes:
            object.__setattr__(holder, "__class__", kind)
            del _recalls[id(holder)]
