"""The PTX of the programs for tiles, which Triton's interpreter skips, as its manual defines it."""

import random
import re
import struct

import pytest

from opdeck.ops.linear.packings.schemes import TABLES
from opdeck.ops.linear.triton import programs


def permuted(a, b, selector):
    nibbles = [selector >> shift & 15 for shift in range(0, 16, 4)]
    assert max(nibbles) < 8  # the fourth bit would spread a byte's sign
    return int.from_bytes(bytes(struct.pack("<2I", a, b)[at] for at in nibbles), "little")


INSTRUCTIONS = {
    "and.b32": int.__and__,
    "or.b32": int.__or__,
    "shr.u32": int.__rshift__,
    "prmt.b32": permuted,
}


def run(source, results, *operands):
    registers = {f"${results + at}": operand for at, operand in enumerate(operands)}
    for line in source.value.split(";")[1:-1]:
        name, *words = re.findall(r"[\w.$]+", line)
        if name == "mov.b32":  # a register's two halves
            registers[words[1]], registers[words[0]] = divmod(registers[words[2]], 2**16)
        else:
            values = (int(word, 0) if word[0].isdigit() else registers[word] for word in words[1:])
            registers[words[0]] = INSTRUCTIONS[name](*values)
    return [registers[f"${at}"] for at in range(results)]


def test_a_words_bytes_are_spread_in_order():
    assert run(programs._SPREAD, 4, 0x8403F201, 0x43) == [0x4301, 0x43F2, 0x4303, 0x4384]


@pytest.mark.parametrize("table", TABLES.values())
def test_codes_are_looked_up(table):
    words, draws = struct.unpack("<4I", struct.pack("16b", *table)), random.Random(0)
    for codes in (draws.randbytes(4) for _ in range(100)):
        for shift, selector in ((0, 0x6420), (4, 0x7531)):
            (found,) = run(programs._LOOK_UP, 1, int.from_bytes(codes, "little"), *words, selector)
            levels = (table[byte >> shift & 15] for byte in codes)
            assert found.to_bytes(4, "little") == struct.pack("4b", *levels)
