"""An outside op that lists `schemas`, with its other parts found by name.

tests/op_builder builds C++ kernels for such an op.
"""

from textwrap import dedent

from support import run_python

FILES = {
    "__init__.py": """
        import torch
        from opdeck.op_builder import OpBuilder

        class ShiftBuilder(OpBuilder):
            NAME, namespace = "shift", "outside"
            schemas = ("shift(Tensor x, Tensor by) -> Tensor",)

        torch.library.register_autograd("outside::shift", lambda ctx, grad: (grad, grad.sum()))
    """,
    "reference.py": """
        def shift(x, by):
            return x + by.tolist()  # it reads a value, so it cannot be traced
    """,
    "fake.py": """
        def shift(x, by):
            return x.new_empty(x.shape)
    """,
    "sharding.py": """
        import torch
        from opdeck.op_builder.sharding import row_wise

        row_wise(torch.ops.outside.shift.default, "x")
    """,
}

USE = """
import torch, opdeck, shift_op
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

shift = torch.ops.outside.shift
x, by = torch.zeros(2, 3), torch.tensor(2.0, requires_grad=True)
assert shift(x.to("meta"), by.to("meta")).shape == (2, 3)
for function in (shift, torch.compile(lambda *a: shift(*a), fullgraph=True, backend="aot_eager")):
    result = function(x, by)
    assert result.tolist() == [[2] * 3] * 2 and torch.autograd.grad(result.sum(), by)[0] == 6

opdeck.init_distributed()
mesh = init_device_mesh("cpu", (1,))
result = shift(distribute_tensor(x, mesh, [Shard(0)]), distribute_tensor(by.detach(), mesh))
assert result.placements == (Shard(0),)
"""


def test_its_reference_fake_kernel_and_sharding_rule_are_found(tmp_path):
    (folder := tmp_path / "shift_op").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(dedent(text))
    run_python(USE, PYTHONPATH=tmp_path)
