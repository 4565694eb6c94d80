"""`opdeck build --target`, and what the GPU code that it writes must look like."""

import functools
import re
import sys

import pytest
import torch
from support import run

from opdeck.cli import main
from opdeck.op_builder import Sample, all_ops
from opdeck.op_builder.gpu.ahead_of_time import Architecture, compile_calls, launching_nothing
from opdeck.op_builder.gpu.assembly import amd_resources, nvidia_resources
from opdeck.ops._common.tensor_cores import has_tensor_cores
from opdeck.ops.linear.packings import planes
from opdeck.ops.linear.packings.layout import Layout
from opdeck.ops.linear.triton import typical_calls

COUNTERS = ("count_steps", "count_coded_step")
TARGETS = {
    "cuda:80": ("sm_80", ".ptx", ".cubin"),
    "cuda:90": ("sm_90", ".ptx", ".cubin"),
    "hip:gfx942": ("gfx942", ".amdgcn", ".hsaco"),
}
OPS = {name: op for name, op in all_ops().items() if op.kernel_module("triton")}
each_target = pytest.mark.parametrize("target", TARGETS)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @functools.cache
    def build(target):
        folder = tmp_path_factory.mktemp("with space")
        command = (sys.executable, "-m", "opdeck", "build", "--target", target, "--out", folder)
        summary = run(*command, TRITON_INTERPRET=None).stdout
        details = folder / f"resources-{TARGETS[target][0]}.txt"
        assert str(details) in summary and len(summary.splitlines()) < 30
        lines = details.read_text().splitlines()
        columns = [slice(*rule.span()) for rule in re.finditer(r"-+ *", lines[1])]
        columns[-1] = slice(columns[-1].start, None)
        header, _, *rows = ([line[column].strip() for column in columns] for line in lines)
        return folder, [dict(zip(header, row, strict=True)) for row in rows]

    return build


@each_target
def test_each_kernel_has_its_assembly_and_binary_under_the_ops_name(build, target):
    folder, rows = build(target)
    name, assembly, binary = TARGETS[target]
    for op in OPS:
        files = list((folder / op).glob(f"{op}-*{assembly}"))
        assert len(files) == sum(row["op"] == op for row in rows) > 0
        for file in files:
            assert name in file.read_text()
            assert file.with_suffix(binary).read_bytes().startswith(b"\x7fELF")


@each_target
def test_every_program_of_every_op_is_compiled(build, target):
    # A program is a jitted function that no other one calls.
    programs = set()
    for name, op in OPS.items():
        source = "".join(path.read_text() for path in op.folder.glob("triton/*.py"))
        jitted = re.findall(r"@triton\.jit.*\ndef (\w+)", source)
        programs |= {(name, f) for f in jitted if len(re.findall(rf"(?<![\w.]){f}\(", source)) <= 1}
        programs |= {(name, f) for f in re.findall(r"programs\.([a-z]\w+)", source)}
        if "join_parts(" in source:  # which paged attention borrows
            programs.add((name, "join_splits"))
        if "kernels_for" in source:  # an optimizer's functions are parts of the shared programs
            shared = (*COUNTERS, "one_tensor", "many_tensors", "add_squares")
            programs -= {(name, f) for f in jitted}
            programs |= {(name, f) for f in shared[: 4 + ("direction" in jitted)]}
    assert {(row["op"], row["kernel"]) for row in build(target)[1]} == programs


@each_target
def test_no_kernel_spills_registers(build, target):
    for row in build(target)[1]:
        assert row["spilled bytes"] == "0" and 0 < int(row["registers"]) <= 255, row


def wide_share(accesses):
    moved = [(int(count), int(bits)) for count, bits in re.findall(r"(\d+)x(\d+)", accesses)]
    return sum(n * 128 for n, bits in moved if bits == 128) / sum(n * bits for n, bits in moved)


@each_target
@pytest.mark.parametrize(
    "op", ["norm", "quantizer", "adam", "adagrad", "lamb", "lion", "activation", "rotary"]
)
def test_aligned_kernels_move_16_bytes_at_a_time(build, target, op):
    """The narrow accesses that remain are for each row's or group's few numbers, and for tails."""
    rows = [row for row in build(target)[1] if row["op"] == op and "unaligned" not in row["call"]]
    rows = [row for row in rows if row["kernel"] not in (*COUNTERS, "add_squares")]  # numbers
    assert len(rows) >= 2
    for row in rows:
        sides = {"loads (bits)", "stores (bits)"}
        if row["kernel"] in ("ranges", "backward_means"):  # they write two numbers a row
            sides.remove("stores (bits)")
        if target.startswith("hip") and row["call"].endswith("int4"):  # 8 bytes of codes a thread
            sides.remove("loads (bits)" if row["kernel"] == "decode" else "stores (bits)")
        if target.startswith("hip") and row["call"].startswith("8 bits"):  # likewise
            continue
        if row["kernel"] == "many_tensors":  # a program's column of the table is not data
            row = {side: re.sub(r"\d+x64", "", row[side]) for side in sides}
        assert all(wide_share(row[side]) >= 0.5 for side in sides), row


@each_target
def test_the_product_on_planes_uses_tensor_cores_and_wide_loads(build, target):
    folder, rows = build(target)
    files = list(folder.glob(f"linear/linear-multiply-*planes*{TARGETS[target][1]}"))
    assert len(files) >= 12
    for file in files:
        assert re.search(r"\b(mma\.sync|wgmma\.mma_async|v_mfma_)", file.read_text()), file
    for row in rows:
        if row["kernel"] == "multiply" and row["call"].endswith(" float32"):
            assert "x128" in row["loads (bits)"], row  # beside one narrow factor for each block
        elif row["kernel"] == "multiply":
            assert wide_share(row["loads (bits)"]) >= 0.5, row


@each_target
def test_the_product_on_tiles_uses_tensor_cores(build, target):
    files = list(build(target)[0].glob(f"linear/linear-multiply_tiles-*{TARGETS[target][1]}"))
    assert len(files) >= 12
    for file in files:
        assert re.search(r"\b(mma\.sync|wgmma\.mma_async|v_mfma_)", file.read_text()), file


@pytest.mark.parametrize("kind", ["Q5_K", "IQ4_XS"])
def test_decoding_keeps_compact_weights_in_registers_once_they_are_floats(kind):
    calls = [call for call in typical_calls() if call.label == f"{kind} x 1"]
    ((_, kernel),) = compile_calls(OPS["linear"], Architecture.parse("cuda:90"), calls)
    assert "local_alloc %" not in kernel.asm["ttgir"]  # with an operand, it is a store
    assert re.search(r"async_copy.*x4x4x!tt.ptr<i32>", kernel.asm["ttgir"])  # the codes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_t4_decodes_without_a_dot_and_leaves_prompts_to_cublas(tmp_path, dtype):
    layout = Layout(512, 1024, 4, 32)
    words, numbers = planes.shapes_of(layout)
    weight, grid = torch.zeros(words, dtype=torch.int16), torch.zeros(numbers, dtype=torch.bfloat16)

    def compiled(inputs):
        args = (torch.zeros(inputs, 1024, dtype=dtype), weight, grid, None, *layout)
        calls = [Sample("planar_linear", args)]
        ((_, kernel),) = compile_calls(OPS["linear"], Architecture.parse("cuda:75"), calls)
        return kernel

    decoding = compiled(1)
    assert decoding.name == "multiply" and "tt.dot" not in decoding.asm["ttir"]
    (cubin := tmp_path / "multiply.cubin").write_bytes(decoding.asm["cubin"])
    used = nvidia_resources(decoding.asm["ptx"], cubin)
    assert used.spilled_bytes == 0 and used.loads[128] > used.loads[32]
    assert decoding.metadata.shared <= 1024  # so no weight passes through it
    with torch.profiler.profile(record_shapes=True) as profile:
        assert compiled(17).name == "read_runs"
    products = [event.input_dtypes for event in profile.events() if event.name == "aten::mm"]
    assert products == [["c10::Half"] * 3]


def test_the_compiler_is_asked_for_tensor_cores():
    expected = {"cuda:75": False, "cuda:80": True, "hip:gfx1030": False, "hip:gfx1100": True}
    for target, has_them in expected.items():
        with launching_nothing(Architecture.parse(target)):
            assert has_tensor_cores() == has_them, target


def test_the_quantizers_arithmetic_is_ieee(build):
    """The interpreter cannot show this, and equal codes depend on it."""
    files = [*build("cuda:90")[0].glob("quantizer/*encode*.ptx")]
    files += build("cuda:90")[0].glob("linear/*round_input*.ptx")
    assert len(files) > 2
    for file in files:
        ptx = file.read_text()
        assert "div.rn.f32" in ptx
        assert not re.search(r"\bfma\.|\.ftz|\.approx|div\.full|\b(mul|add|sub)\.f32", ptx), file


def test_spills_and_narrow_accesses_are_read_from_assembly():
    used = amd_resources(
        "global_load_ushort v1\n buffer_store_dwordx2 v[2:3]\n scratch_store_dword v1\n"
        ".private_segment_fixed_size: 24\n .vgpr_count: 256"
    )
    assert (used.registers, used.spilled_bytes) == (256, 24)
    assert (used.loads, used.stores) == ({16: 1}, {64: 1})


@pytest.mark.parametrize("target", ["cuda", "cuda:9.0", "cuda:70", "sm_90", "hip:942", "../x", ""])
def test_a_wrong_target_is_refused(tmp_path, capsys, target):
    assert main(["build", "--target", target, "--out", str(tmp_path / "out")]) == 1
    assert "such as cuda:80, cuda:90 or hip:gfx942" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("option", ["--target=cuda:90", "--out=kernels"])
def test_target_and_out_go_together(capsys, option):
    assert main(["build", option]) == 1
    assert "go together" in capsys.readouterr().err


def test_the_interpreter_is_named_as_the_obstacle(tmp_path, capsys, monkeypatch):
    import triton

    monkeypatch.setattr(triton.knobs.runtime, "interpret", True)
    assert main(["build", "norm", "--target", "cuda:90", "--out", str(tmp_path)]) == 1
    assert "TRITON_INTERPRET" in capsys.readouterr().err
