"""How a saved folder stores weights that have a compact packing.

If other tools can open the folder, such a weight has compressed-tensors' tensors, and the folder's
notes record its `Form`, so that it loads into the same packing. If only opdeck can open the folder,
the packed bytes are stored as they are. With `{}` for the parameter's name::

    {}_tiles    the packed bytes
    {}_scheme   integers that describe their layout and scheme
    {}_order    the permutation of the inputs, for act-order GPTQ
    {}_divisor  the divisors of the inputs, for AWQ's activation scales

`{}_units` goes with compressed-tensors' tensors. Where scales are small multiples of an fp16 unit,
it holds those units. It is written for experts, and wherever the units cannot be derived from the
scales. Other tools report it as unused.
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
    """The packing that a weight is loaded into, provided that this holds its values exactly."""

    packing: str
    bits: int
    group_size: int


def form_of(weight: QuantizedWeight) -> Form | None:
    """None unless the weight has a compact packing."""
    packing = weight.matrix.compact_packing
    return Form(packing, weight.bits, weight.group_size) if packing else None


def listed(names: dict[Form, list[str]]) -> list[Settings]:
    """The JSON for the notes, from the names of the weights that have each form."""
    return [{**form._asdict(), "weights": each} for form, each in names.items()]


def forms_in(entries: list[Settings]) -> dict[str, Form]:
    """The inverse of `listed`: each weight's form, by the weight's name."""
    forms: dict[str, Form] = {}
    for entry in entries:
        form = Form(*map(entry.get, Form._fields))  # type: ignore[arg-type]
        is_sized = type(form.bits) is type(form.group_size) is int and form.group_size > 0
        if form.packing not in SCHEMES or not is_sized or form.bits not in compact.BITS:
            raise ValueError(f"its notes name weights of an unknown kind: {tuple(form)}")
        forms |= dict.fromkeys(entry.get("weights", ()), form)
    return forms


def obstacle_of(form: Form) -> str | None:
    """Why compressed-tensors' layout cannot hold such a weight, or None if it can."""
    if form.packing in WITH_COLUMNS:
        return "act-order groups" if form.packing.endswith("reordered") else "activation scales"
    levels = SCHEMES[form.packing].levels
    if levels in (Levels.SIGNED, Levels.ZERO_POINTS):
        return None
    return "free offsets" if levels is Levels.OFFSETS else "tables of levels"


def scale_dtype(form: Form) -> torch.dtype:
    return torch.float16 if SCHEMES[form.packing].scales is Scales.FLOAT16 else torch.float32


def can_find_units(codes: Codes, layout: Layout) -> bool:
    """Whether the units follow from the scales, so that `{}_units` can be left out."""
    found = find_units(codes.scale[..., None], layout)
    return found is not None and codes.units is not None and torch.equal(found, codes.units)


def write_tiles(weight: QuantizedWeight) -> Parts:
    matrix = weight.matrix.unprepared()
    # A copy, since safetensors refuses tensors that share memory, as a stack's matrices do.
    return _parts_of(matrix._replace(parts=[part.to("cpu", copy=True) for part in matrix.parts]))


def read_tiles(parts: Parts) -> QuantizedWeight:
    matrix = matrix_in(parts)
    copies = [part.clone() for part in matrix.parts]  # to release the file's mapping
    return from_matrix(matrix._replace(parts=copies), torch.float32)


def narrowed_tiles(parts: Parts, dim: int, start: int, stop: int) -> Parts | None:
    """The parts of a range of rows or columns, or None if it would split a block of codes."""
    matrix, take = matrix_in(parts), slicing.take_columns if dim else slicing.take_rows
    if matrix.stack or stop > matrix.shape[dim]:
        return None
    piece = take(matrix, range(start, stop))
    return _parts_of(piece) if piece else None


def matrix_in(parts: Parts) -> PackedMatrix:
    """The packed matrix, which shares memory with `parts`."""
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
