import pytest
import torch
from op_builder.mistyped_op import MistypedBuilder, add

from opdeck.op_builder import KernelFallbackWarning


def test_a_kernel_whose_types_differ_from_its_schema_never_runs():
    types = r"\(Tensor, Tensor, Tensor\[\], Tensor\?\) -> \(Tensor\), which do not match"
    with pytest.warns(KernelFallbackWarning, match=types):
        assert MistypedBuilder().kernel().operators == {"add": "reference"}
    assert add(torch.ones(3), 2.0, [], None).tolist() == [3, 3, 3]
