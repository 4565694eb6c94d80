"""Compact weights in a saved folder.

Where other tools may open the folder, a weight has compressed-tensors' parts, and the folder's
notes give its `Form`. Otherwise `{}_tiles` has its very bytes, and `{}_scheme` their format.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from opdeck.ops.linear.packings import compact
from opdeck.ops.linear.packings.layout import Codes, Layout
from opdeck.ops.linear.packings.schemes import SCHEMES, Levels, Scales
from opdeck.quantization.packings import slicing, stored
from opdeck.quantization.packings.conversion import find_units
from opdeck.quantization.packings.matrix import PackedMatrix
from opdeck.quantization.packings.registry import WITH_COLUMNS
from opdeck.quantization.weight import QuantizedWeight, from_matrix

from .codes import require_parts
from .format import Parts, Settings

PARTS = ("{}_tiles", "{}_scheme", "{}_order", "{}_divisor", "{}_units")


class Form(NamedTuple):
    """What a weight is to be held as, if its stored values are exact in that."""

    packing: str
    bits: int
    group_size: int


def form_of(weight: QuantizedWeight) -> Form | None:
    """None unless it is compact."""
    packing = weight.matrix.compact_packing
    return Form(packing, weight.bits, weight.group_size) if packing else None


def listed(names: dict[Form, list[str]]) -> list[Settings]:
    """As JSON, from the names of the weights that have each form."""
    return [{**form._asdict(), "weights": each} for form, each in names.items()]


def forms_in(entries: list[Settings]) -> dict[str, Form]:
    """By the weights' names, from what `listed` gave."""
    forms: dict[str, Form] = {}
    for entry in entries:
        form = Form(*map(entry.get, Form._fields))  # type: ignore[arg-type]
        is_sized = type(form.bits) is type(form.group_size) is int and form.group_size > 0
        if form.packing not in SCHEMES or not is_sized or form.bits not in compact.BITS:
            raise ValueError(f"its notes name weights of an unknown kind: {tuple(form)}")
        forms |= dict.fromkeys(entry.get("weights", ()), form)
    return forms


def obstacle_of(form: Form) -> str | None:
    """Why compressed-tensors' layout cannot hold such a weight."""
    if form.packing in WITH_COLUMNS:
        return "act-order groups" if form.packing.endswith("reordered") else "activation scales"
    levels = SCHEMES[form.packing].levels
    if levels in (Levels.SIGNED, Levels.ZERO_POINTS):
        return None
    return "free offsets" if levels is Levels.OFFSETS else "tables of levels"


def scale_dtype(form: Form) -> torch.dtype:
    return torch.float16 if SCHEMES[form.packing].scales is Scales.FLOAT16 else torch.float32


def can_find_units(codes: Codes, layout: Layout) -> bool:
    """If so, they need no part, which other tools would report or refuse."""
    found = find_units(codes.scale[..., None], layout)
    return found is not None and codes.units is not None and torch.equal(found, codes.units)


def write_tiles(weight: QuantizedWeight) -> Parts:
    matrix = weight.matrix.unprepared()
    # A copy, since safetensors refuses tensors that share memory, as a stack's matrices do.
    return _parts_of(matrix._replace(parts=[part.to("cpu", copy=True) for part in matrix.parts]))


def read_tiles(parts: Parts) -> QuantizedWeight:
    matrix = matrix_in(parts)
    copies = [part.clone() for part in matrix.parts]  # or the model would hold the file
    return from_matrix(matrix._replace(parts=copies), torch.float32)


def narrowed_tiles(parts: Parts, dim: int, start: int, stop: int) -> Parts | None:
    """The parts of some of a matrix's rows or columns, if they have codes of their own."""
    matrix, take = matrix_in(parts), slicing.take_columns if dim else slicing.take_rows
    if matrix.stack or stop > matrix.shape[dim] or not (own := take(matrix, range(start, stop))):
        return None
    return _parts_of(own)


def matrix_in(parts: Parts) -> PackedMatrix:
    """It shares their memory."""
    require_parts(parts, "{}_tiles", "{}_scheme")
    layout, scheme = stored.described_by(parts["{}_scheme"].flatten().tolist())
    matrix = stored.compact_matrix(parts["{}_tiles"], layout, scheme)
    for name in sorted(parts.keys() - {"{}_tiles", "{}_scheme"}):
        if name not in ("{}_order", "{}_divisor") or matrix.packing in WITH_COLUMNS:
            raise ValueError(f"it has both a weight_tiles and a {name.format('weight')}")
        part = name.removeprefix("{}_")
        if not _suits_columns(part, parts[name], (*matrix.stack, layout.in_features)):
            raise ValueError(f"its weight_{part} does not fit its {layout.in_features} columns")
        matrix = matrix.with_columns(part, parts[name])
    return matrix


def _suits_columns(part: str, numbers: Tensor, shape: tuple[int, ...]) -> bool:
    if (numbers.shape, numbers.dtype) != (shape, torch.int64 if part == "order" else torch.float32):
        return False
    if part == "order":
        return bool((numbers.sort().values == torch.arange(shape[-1], device=numbers.device)).all())
    return bool((numbers.isfinite() & (numbers != 0)).all())


def _parts_of(matrix: PackedMatrix) -> Parts:
    numbers = torch.tensor(stored.numbers_of(matrix.without_columns()), device="cpu")
    parts = {"{}_tiles": matrix.parts[0], "{}_scheme": numbers}
    if matrix.packing in WITH_COLUMNS:
        parts["{}_" + WITH_COLUMNS[matrix.packing][1]] = matrix.parts[-1]
    return parts
