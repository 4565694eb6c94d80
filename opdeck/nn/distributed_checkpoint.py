"""Lets `torch.distributed.checkpoint` load a weight that was stored in another scheme.

torch reads into a state dict's own tensors, so it refuses entries with other shapes or keys. Those
entries are read separately here, and handed to their layer's `load_state_dict`. That needs the
model's own state dict and not a copy, since entries are traced to their layers by identity.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from opdeck.ops.linear.packings import compact
from opdeck.ops.linear.packings.schemes import Levels, Scales, Scheme
from opdeck.quantization.packings import slicing
from opdeck.quantization.packings.matrix import PackedMatrix
from opdeck.quantization.weight import QuantizedWeight, from_matrix

from .state_dict import form_of, may_become, state_keys, stored_entries, with_weights

if TYPE_CHECKING:
    from torch.distributed.checkpoint import StorageReader

Entries = dict[str, Tensor]


class _Owner(NamedTuple):
    module: weakref.ref[nn.Module]
    name: str
    takes_other_scheme: bool


# Keyed by a weight's last state-dict entry. An attribute on the tensor would be pickled with it.
_OWNERS = WeakTensorKeyDictionary()


def note_owner(entries: Entries, module: nn.Module, name: str, takes_other_scheme: bool) -> None:
    """Record which parameter the `entries`, from `stored_entries`, belong to."""
    if not isinstance(last := list(entries.values())[-1], nn.Parameter):
        _OWNERS[last] = _Owner(weakref.ref(module), name, takes_other_scheme)


class _Place(NamedTuple):
    """Where a state dict has a weight."""

    holder: MutableMapping[str, Any]  # the innermost dict
    path: str  # what the checkpoint puts before that dict's keys
    keys: dict[str, str]  # the weight's possible keys in that dict, by local name
    module: nn.Module
    owner: _Owner


class _Receiver(Tensor):
    """Captures the tensor that torch copies into it, so that a stored weight stays quantized."""

    received: Tensor

    def detach(self) -> "_Receiver":
        return self

    def copy_(self, other: Tensor, non_blocking: bool = False) -> "_Receiver":
        self.received = other
        return self


def load_state_dict(
    stock: Callable[..., None],
    state_dict: dict[str, Any],
    storage_reader: "StorageReader",
    *args: Any,
    **kwargs: Any,
) -> None:
    """Replaces torch's loader. If a layer cannot take a weight, torch raises before any change."""

    def read(entries: Entries) -> None:
        stock(entries, storage_reader, no_dist=True)

    places, taken = list(_places(state_dict, "")), []
    stored = _stored_tensors(storage_reader) if places else {}
    for place in places:
        blanks = _blanks_if_unlike(place, stored)
        if blanks and (entries := _read(place, blanks, read)):
            taken.append((place, entries))
    removed = [
        (place.holder, place.keys[name], place.holder.pop(place.keys[name]))
        for place, entries in taken
        for name in entries
    ]
    try:
        stock(state_dict, storage_reader, *args, **kwargs)
    finally:
        for holder, key, tensor in removed:
            holder[key] = tensor
    for place, entries in taken:
        place.holder.update({place.keys[name]: tensor for name, tensor in entries.items()})
        if not place.module.get_parameter(place.owner.name).is_meta:
            place.module.load_state_dict(entries, strict=False)


def _places(holder: object, path: str) -> Iterator[_Place]:
    if isinstance(holder, list):
        for index, value in enumerate(holder):
            yield from _places(value, f"{path}{index}.")
    if not isinstance(holder, MutableMapping):
        return
    for key, value in holder.items():
        if not isinstance(value, Tensor):
            yield from _places(value, f"{path}{key}.")
        elif (owner := _OWNERS.get(value)) and (module := owner.module()) is not None:
            names = (owner.name, *state_keys(owner.name))
            # A shard's keys go on after the name.
            start, _, end = key.rpartition(names[0 if isinstance(value, QuantizedWeight) else -1])
            yield _Place(holder, path, {n: start + n + end for n in names}, module, owner)


def _stored_tensors(reader: "StorageReader") -> Mapping[str, Any]:
    """The metadata of the tensors that are stored in one chunk, as a quantized weight's are."""
    try:
        stored = reader.read_metadata().state_dict_metadata
    except Exception:  # torch then tries per-rank metadata, or reports the error
        return {}
    return {key: about for key, about in stored.items() if len(getattr(about, "chunks", ())) == 1}


def _blanks_if_unlike(place: _Place, stored: Mapping[str, Any]) -> Entries:
    """Empty tensors to read a weight into, if it is stored in another form than the model's."""
    own = {n: place.holder[key].shape for n, key in place.keys.items() if key in place.holder}
    found = {n: stored[place.path + k] for n, k in place.keys.items() if place.path + k in stored}
    whole, pair = {place.owner.name}, set(state_keys(place.owner.name))
    if own == {n: about.size for n, about in found.items()} or own.keys() not in (whole, pair):
        return {}
    if found.keys() == whole:
        blank = torch.empty((), device="cpu").expand(found[place.owner.name].size)
        return {place.owner.name: blank.as_subclass(_Receiver)}
    if found.keys() == pair:
        return {
            n: torch.empty(about.size, dtype=about.properties.dtype, device="cpu")
            for n, about in found.items()
        }
    return {}


def _read(place: _Place, blanks: Entries, read: Callable[[Entries], None]) -> Entries | None:
    """Read a stored weight, and return its entries if its layer can take it.

    The entries have the keys that the state dict has now, since torch looks those up again.
    """
    read({place.path + place.keys[n]: blank for n, blank in blanks.items()})
    name = place.owner.name
    parameter, stored = place.module.get_parameter(name), with_weights(blanks)[name]
    if isinstance(stored, _Receiver):
        stored = stored.received
    if not (isinstance(stored, QuantizedWeight) and isinstance(parameter, QuantizedWeight)):
        return None
    own, is_whole = parameter.to_local(), place.keys[name] in place.holder
    weight = from_matrix(stored.matrix if is_whole else _storable_as_pair(stored.matrix), own.dtype)
    entries: Entries = {name: weight} if is_whole else stored_entries(name, weight)
    if weight.shape != own.shape or (name in entries) != is_whole:
        return None
    other = place.owner.takes_other_scheme
    return entries if may_become(form_of(own), form_of(weight), takes_other_scheme=other) else None


def _storable_as_pair(matrix: PackedMatrix) -> PackedMatrix:
    """Convert tiles with fp32 offsets, which have no `packed` entry, to a scheme that has one."""
    layout, scheme = matrix.layout, Scheme(Levels.OFFSETS, Scales.FLOAT32)
    is_wide = matrix.packing == "tiles" and layout.is_wide(matrix.parts[0])
    if not is_wide or compact.obstacle(layout, scheme):
        return matrix
    if matrix.stack:
        return slicing.stack([_storable_as_pair(matrix.pick(at)) for at in range(*matrix.stack)])
    return PackedMatrix.in_scheme(matrix.codes()[0], layout, scheme)
