"""The call that is timed: a batch of a recommendation model's lookups."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample

from .layout import SUM, EmbeddingTable
from .samples import lookup_arguments


def workload(generator: torch.Generator) -> Iterator[Sample]:
    tables = [EmbeddingTable(10_000, 128, bits) for bits in (8, 4)]
    args = lookup_arguments(generator, tables, SUM, batch=128, longest=40)
    yield Sample("embedding_lookup", args, "384 bags of 20 rows of 128, int8 and int4")
