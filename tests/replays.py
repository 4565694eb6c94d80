"""Captures a function on the CPU, and looks at the steps that replay."""

from collections import Counter

import torch

import opdeck
from opdeck.graphs.replay.program import Program


def captured(work):
    cpu = opdeck.get_accelerator()
    work()
    graph = cpu.create_graph()
    with cpu.capture_to_graph(graph):
        result = work()
    return lambda: cpu.replay_graph(graph), result, graph


def program_of(graph):
    (program,) = (value for value in vars(graph).values() if isinstance(value, Program))
    return program


def assert_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def steps_of(graph):
    """How often each operator replays, by its name."""
    return Counter(step.operator.overloadpacket.__name__ for step in program_of(graph).steps)
