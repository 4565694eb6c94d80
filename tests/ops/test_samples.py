"""The quick samples vary whatever a kernel could hard-code. mutation/ measures what they catch."""

import pytest

from opdeck._utils.tensors import tensors_in
from opdeck.op_builder import Kernel, all_ops, check_kernel
from opdeck.op_builder.selection.harness import samples_of

OPS = all_ops()


def values_by_argument(builder, quick):
    found = {}
    for sample in samples_of(builder, quick):
        types = builder.kernel_operators[sample.operator].argument_types
        for (name, kind), value in zip(types.items(), sample.args, strict=True):
            found.setdefault((sample.operator, name, kind), []).append(value)
    return found


@pytest.mark.parametrize("builder", OPS.values(), ids=OPS)
def test_the_quick_samples_vary_every_scalar_and_option(builder):
    quick, full = (values_by_argument(builder, quick) for quick in (True, False))
    constant = []
    for (operator, name, kind), values in quick.items():
        # A schema does not say which lists may be empty, but the full samples show it.
        may_be_empty = kind == "List[Tensor]" and not all(full[operator, name, kind])
        if kind == "Optional[Tensor]" or may_be_empty:
            forms = {bool(tensors_in(value)) for value in values}
        elif "Tensor" not in kind:
            forms = set(map(repr, values))
        else:
            continue
        if len(forms) < 2:
            constant.append(f"{operator}: {name}")
    assert not constant


@pytest.mark.parametrize("name", ["norm", "add_norm", "norm_forward", "add_norm_forward"])
@pytest.mark.parametrize("eps", [0.0, 1e-12, 1e-6, 1e-5, 1e-2])
def test_a_norm_that_ignores_eps_fails_the_check_at_first_use(name, eps):
    builder = OPS["norm"]
    reference = builder.kernel_operators[name].on_reference
    right = Kernel("vendor", {name: reference})
    wrong = Kernel("vendor", {name: lambda *args: reference(*args[:-2], eps, args[-1])})
    assert check_kernel(builder, right, quick=True) > 0
    with pytest.raises(AssertionError, match=f"{name} on .* result 0 is"):
        check_kernel(builder, wrong, quick=True)
