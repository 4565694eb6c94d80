"""Launches norm.cl. The op's other operators go to the backend's next technology."""

from .runtime import GROUP_SIZE


def norm(program, x, weight, bias, eps, rms):
    items = x.shape[:-1].numel() * GROUP_SIZE
    arguments = (x, weight, bias, x.shape[-1], float(eps), rms)
    return program.run("norm", items, x.new_empty(x.shape), *arguments)
