"""Launches activation.cl."""

_GELU, _SILU = 2, 4
_NO_FACTOR = -1


def bias_activation(program, x, bias, kind, gated):
    if gated:
        half = x.shape[-1] // 2
        return _launch(program, x, bias, kind, half, gate=half, factor=0)
    return _launch(program, x, bias, kind, x.shape[-1], gate=0, factor=_NO_FACTOR)


def gated_silu(program, x):
    half = x.shape[-1] // 2
    return _launch(program, x, None, _SILU, half, gate=0, factor=half)


def gelu(program, x):
    return bias_activation(program, x, None, _GELU, gated=False)


def _launch(program, x, bias, kind, width, gate, factor):
    y = x.new_empty((*x.shape[:-1], width))
    return program.run("activation", y, x, bias, width, kind, gate, factor)
