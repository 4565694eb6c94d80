"""Launches norm.cl. The op's other operators go to the backend's next technology."""


def norm(program, x, weight, bias, eps, rms):
    return program.run("norm", x.new_empty(x.shape), x, weight, bias, x.shape[-1], float(eps), rms)
