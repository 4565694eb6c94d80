"""A whole backend: `pip install .`, then run anything with DS_ACCELERATOR=acme."""

import torch

from opdeck.backends.cpu import CPUAccelerator


def norm(x, weight, bias, eps, rms):
    """Layer norm and RMS norm. A vendor would call its own library here."""
    y = x.double()
    if not rms:
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    return y.to(x.dtype).contiguous()


class AcmeAccelerator(CPUAccelerator):
    name = "acme"
    interface_version = 1
    priority = None  # only when asked for; with a number, detection would consider it
    kernels = {"norm": {"norm": norm}}  # noqa: RUF012

    @classmethod
    def probe(cls):
        return "an example that runs on the CPU"
