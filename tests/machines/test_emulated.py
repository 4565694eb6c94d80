"""Every op's samples on processors that this machine is not, under qemu."""

import sys

import pytest
from machines.hosted import Crashed, Machine, program
from support import run

from opdeck.op_builder import all_ops, check_kernel
from opdeck.op_builder.build.isa import LEVELS

OPS = all_ops()
ARM, X86 = ({level.name: level for level in LEVELS[name]} for name in ("aarch64", "x86_64"))


def arm(cpu):
    emulator = ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu)
    return Machine("aarch64-linux-gnu-g++", emulator=emulator)


NEHALEM = Machine("g++", emulator=("qemu-x86_64", "-cpu", "Nehalem"))
# For each level, a processor that has nothing beyond it.
PROCESSORS = {
    "cortex-a53": (arm("cortex-a53"), ARM["baseline"]),
    "neoverse-n1": (arm("neoverse-n1"), ARM["neon_dot"]),
    "nehalem": (NEHALEM, X86["baseline"]),
}


@pytest.mark.parametrize("builder", OPS.values(), ids=OPS)
@pytest.mark.parametrize(("machine", "level"), PROCESSORS.values(), ids=PROCESSORS)
def test_samples(builder, machine, level):
    with machine.kernel(builder, level) as kernel:
        assert check_kernel(builder, kernel) > 0


def test_the_emulator_refuses_instructions_that_the_processor_lacks():
    builder = OPS["activation"]
    with pytest.raises(Crashed, match="exit -4"), NEHALEM.kernel(builder, X86["avx2"]) as kernel:
        check_kernel(builder, kernel, quick=True)


@pytest.mark.parametrize(("cpu", "level"), [("Nehalem", "baseline"), ("Haswell", "avx2")])
def test_python_picks_the_level_of_the_emulated_processor(cpu, level):
    code = (
        "import sys; sys.modules['numpy'] = None\n"  # its own import dies on qemu's Nehalem
        "from opdeck.op_builder import all_ops, check_kernel\n"
        "op = all_ops()['activation']\n"
        "assert check_kernel(op, quick=True)\n"
        "print(op.kernel(), op.kernel().set_aside)"
    )
    done = run(program("qemu-x86_64"), "-cpu", cpu, sys.executable, "-c", code)
    assert done.stdout.strip() == f"cpp ({level}) ()"
