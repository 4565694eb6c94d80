"""The inputs on which every kernel for small floats is checked, bit for bit."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opdeck._utils.tensors import FLOAT_TYPES
from opdeck.op_builder import Sample
from opdeck.ops._common.sampling import layouts, normal, strided

from . import reference
from .functions import FORMATS

# DeepSpeed's, which use every code, beside those with names.
_FORMATS = {**FORMATS, "e4m3 with no NaN": (4, 3, 480.0), "fp12": (4, 7, 510.0)}
_QUICK = ("fp8_e4m3", "mxfp6_e3m2", "mxfp4_e2m1")


def samples(generator: torch.Generator, quick: bool) -> Iterator[Sample]:
    def spread(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Over many powers of two, so that every format has subnormals."""
        x = normal(generator, *shape, dtype=torch.float32)
        return (x * (3 * normal(generator, *shape, dtype=torch.float32)).exp2()).to(dtype)

    def both(
        label: str, name: str, x: Tensor, size: int, noise: Tensor | None = None
    ) -> Iterator[Sample]:
        format, label = (size, *_FORMATS[name]), f"{name}, {label}"
        args = (x, noise, *format, name.startswith("mx"))
        yield Sample("encode_floats", args, label, exact=True)
        encoded = reference.encode_floats(*args)
        yield Sample("decode_floats", (*encoded, *format, x.dtype), label, exact=True)

    fp8, fp6, fp4 = _QUICK
    yield from both("fp32", fp8, spread(19, 133), 7)
    yield from both("bf16", fp6, spread(3, 72, dtype=torch.bfloat16), 36)
    noise = torch.rand(19, 90, generator=generator, dtype=torch.float32)
    yield from map(strided, both("fp16", fp4, spread(19, 90, dtype=torch.float16), 30, noise))
    if quick:
        return
    for number, name in enumerate(_FORMATS):
        yield from both("blocks", name, spread(5, 64, dtype=FLOAT_TYPES[number % 3]), 32)
        noise = torch.rand(2, 40, generator=generator, dtype=torch.float32)
        yield from both("at random", name, spread(2, 40), 20, noise)
        extremes = torch.tensor([0.0, -0.0, 1e-30, 3e38, torch.inf, torch.nan])
        yield from both("extremes", name, extremes[:, None] * torch.tensor([1, -0.5, 0.3, 0]), 4)
        bits = reference.Format(*_FORMATS[name]).bits
        every = reference._packed(
            torch.arange(2**bits)[None].int(), reference.Format(*_FORMATS[name])
        )
        format = (2**bits, *_FORMATS[name])
        decoding = (every, torch.ones(1, 1), *format, torch.float32)
        yield Sample("decode_floats", decoding, f"{name}, every code", exact=True)
        values = reference.decode_floats(*decoding).nan_to_num(0.0, 0.0, 0.0)
        ties = torch.cat([values, (values + values.roll(1)) / 2], 1)
        yield from both("ties", name, ties, ties.shape[1])
    for name in (*_QUICK, "fp12"):
        yield from both("long groups", name, spread(2, 4400), 4400)
        yield from both("many groups", name, spread(290, 120), 24)
    for label, x in layouts(generator, 40, torch.float32):
        yield from both(label, "fp4_e2m1", x, 10)
    noise = torch.rand(3, 201, generator=generator, dtype=torch.float32)
    yield from both("67 groups, at random", fp8, spread(3, 201), 3, noise)
    yield from both("a single value", "fp8_e5m2", spread(1), 1)
    yield from both("no rows", "fp8_e4m3", spread(0, 8), 8)
    yield from both("no columns", "fp6_e2m3", spread(3, 0), 8)
