"""The calls that are timed: a weight matrix, to and from fp8."""

from collections.abc import Iterator

import torch

from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import normal

from . import reference
from .functions import FORMATS


def workload(generator: torch.Generator) -> Iterator[Sample]:
    x, label = normal(generator, 1024, 1024, dtype=torch.bfloat16), "1024x1024 bf16, fp8_e4m3"
    format = (128, *FORMATS["fp8_e4m3"])
    args = (x, None, *format, False)
    yield Sample("encode_floats", args, label, exact=True)
    encoded = reference.encode_floats(*args)
    yield Sample("decode_floats", (*encoded, *format, x.dtype), label, exact=True)
