"""The builder of an op."""

import importlib.util
import re
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from opdeck.op_builder.contract.composite import Composite
from opdeck.op_builder.contract.declaration import DEFINED, Declaration
from opdeck.op_builder.contract.definition import define
from opdeck.op_builder.contract.kernel import Kernel, KernelError, Verdict

from . import choice, dispatch


class Compatibility(int):
    """The answer of `OpBuilder.is_compatible`: true if `load()` can succeed.

    It is an `int`, so that it compares and serializes like a bool.

    Attributes:
        reason: Why that kernel would be chosen, or why none can be.
        kernel: The name of the kernel that `load()` would choose, or `None`.
        operators: The name of the kernel that each operator would run on.
        verdicts: The results of the kernels' checks, as far as they are known without running one.
    """

    reason: str
    kernel: str | None
    operators: Mapping[str, str]
    verdicts: tuple[Verdict, ...] = ()

    def __new__(cls, ok: bool, reason: str = "", kernel: str | None = None) -> "Compatibility":
        self = super().__new__(cls, ok)
        self.reason, self.kernel, self.operators = reason, kernel, {}
        return self

    def __repr__(self) -> str:
        return f"{bool(self)} ({self.reason})"


class LoadedOp(SimpleNamespace):
    """The result of `OpBuilder.load`. Its attributes are the op's public functions.

    Attributes:
        kernel: The `Kernel` that runs them.
    """

    kernel: Kernel


class OpBuilder(Declaration):
    """Declares an op, and builds or loads its kernels for a device.

    Define a subclass in the op's package. That defines its operators in torch's dispatcher. The
    package's `samples.py` and its Python kernels are found by name, and an op that has a kernel or
    a `backward` must have samples. A package may hold several builders, which may share samples,
    sources and a Triton module.

    C++ is compiled as C++20 against libtorch's stable ABI. An edit to a source, to a static library
    in `link_flags` or to any header but torch's rebuilds the kernel and checks it again. The
    compiler lists the headers, so those found through a flag, a macro or `CPATH` count too.

    Args:
        target: The device to build for. The default is the current accelerator's.

    Attributes:
        NAME: The op's name in the registry.
        namespace: The namespace of its operators in `torch.ops`. A plugin uses one of its own.
        operators: Its `Operator` objects.
        sources: Paths relative to the package. Each goes to the technology that takes its suffix. A
            dict such as `{"cpp": (...), "sycl": (...)}` names the technologies instead.
        include_dirs: Folders of headers, relative to the package.
        cxx_flags: Further flags for the C++ compiler.
        nvcc_flags: Further flags for nvcc.
        link_flags: Further flags for the linker.
        package: The import name of the op's package. This and the next two are set by opdeck.
        folder: The package's folder.
        schemas: The schema of each operator that a kernel can implement.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declared = vars(cls)  # by this class itself, and not by a base
        if "schemas" in declared:
            raise TypeError(
                f"{cls.__name__} lists `schemas`, which opdeck 0.2 no longer takes. Replace them "
                "with `operators = (Operator(schema, outputs=..., reference=...), ...)`: `outputs` "
                "does the work of fake.py, and `sharding=` that of sharding.py"
            )
        if not (operators := declared.get("operators")):  # a base class, or a variant of an op
            return
        if not getattr(cls, "NAME", "").isidentifier():
            raise TypeError(f"{cls.__name__} needs a NAME that is a valid identifier")
        module = sys.modules[cls.__module__]
        if not module.__package__ or not module.__file__:
            raise TypeError(f"{cls.__name__} must be defined in a package, beside its kernels")
        cls.qualified_name = f"{cls.namespace}::{cls.NAME}"
        if cls.qualified_name in DEFINED:
            raise TypeError(f"an op named {cls.NAME!r} is already defined in {cls.namespace!r}")
        cls.package, cls.folder = module.__package__, Path(module.__file__).parent
        served = [operator for operator in operators if not isinstance(operator, Composite)]
        cls.kernel_operators = {operator.name: operator for operator in served}
        cls.schemas = tuple(operator.schema for operator in served)
        _require_samples(cls)
        DEFINED[cls.qualified_name] = cls
        # An operator's `forward` must be defined before it.
        for operator in sorted(operators, key=lambda operator: operator.forward is not None):
            if isinstance(operator, Composite):
                define(operator, cls.namespace, operator.run)
            else:
                define(operator, cls.namespace, partial(dispatch.run, cls, operator.name))
                if operator.backward and not cls.is_built_in():
                    operator.check_backward = partial(_check_backward, cls, operator.name)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.NAME!r}>"

    @property
    def name(self) -> str:
        """The op's `NAME`."""
        return self.NAME

    def is_compatible(self, verbose: bool = False) -> Compatibility:
        """Whether `load()` can succeed, which kernel it would choose, and why.

        This builds nothing. `verbose` prints the reason to stderr.
        """
        try:
            kernel = choice.predict(self)
            answer = Compatibility(True, kernel.reason, kernel.name)
            answer.operators, answer.verdicts = kernel.operators, kernel.verdicts
        except KernelError as error:
            answer = Compatibility(False, str(error))
        if verbose:
            print(f"{self.NAME}: {answer.reason}", file=sys.stderr)
        return answer

    def kernel(self) -> Kernel:
        """Choose the best kernel for each operator, building and checking it if necessary.

        Falling back from a better kernel gives a `KernelFallbackWarning`.

        Raises:
            KernelError: A setting or a name in the backend is invalid, or `OPDECK_KERNELS=native`
                is set and the op has no native kernel.
        """
        return dispatch.activate(self)

    def load(self, verbose: bool = False) -> LoadedOp:
        """Call `kernel()`, so that no later call waits for a build, and return the op's functions.

        They are the names in the package's `__all__`. `verbose` prints the choice to stderr.
        """
        kernel = self.kernel()
        if verbose:
            print(f"{self.NAME}: {kernel.name}, {kernel.reason}", file=sys.stderr)
        package = sys.modules[self.package]
        public = {name: getattr(package, name) for name in getattr(package, "__all__", ())}
        return LoadedOp(**{**public, "kernel": kernel})


def _require_samples(op: type[Declaration]) -> None:
    """With no samples, nothing could check the op's kernels or its gradients."""
    operators = op.kernel_operators.values()
    if any(operator.samples for operator in operators):
        return
    if importlib.util.find_spec(f"{op.package}.samples"):
        return
    from .technologies import kernel_modules  # here, to keep `import opdeck` light

    brought = [f"a backward for {operator.name}" for operator in operators if operator.backward]
    if op.sources:
        brought.append("sources")
    for path in kernel_modules(op):  # which may be for another op of the package
        source = path.read_text(encoding="utf-8", errors="replace")
        if op.kernel_operators.keys() & re.findall(r"\w+", source):
            brought.append(path.relative_to(op.folder).as_posix())
    if brought:
        raise TypeError(
            f"{op.__name__} brings {' and '.join(brought)}, but no samples to check that on. Give "
            "each operator `samples=`, or add a samples.py to the package"
        )


def _check_backward(op: type[Declaration], name: str, needs: set[str], like: Tensor) -> bool:
    from .harness import check_before_use  # here, to keep `import opdeck` light

    return check_before_use(op, op.kernel_operators[name], needs, like)


def check_kernel(builder: OpBuilder, kernel: Kernel | None = None, *, quick: bool = False) -> int:
    """Check a kernel against the reference on all of the op's samples, on the builder's device.

    It checks values, gradients, that nothing is written but what the schema marks, and that invalid
    arguments raise the reference's errors. For a plugin's op it also gives each scalar a new value,
    and warns of each argument that is never varied.

    It also checks that the reference is portable to a lazy device, by running it on tensors without
    values. A reference may not:

    - read a value, or make a shape that depends on values. Use `where` or `masked_fill`, and shapes
      for the worst case.
    - `view` a tensor as another dtype, or use its pointer or storage.
    - divide integer tensors, which XLA does in fp32. Use a shift, or `repeat_interleave`.
    - shift right by a tensor, or mix dtypes in `where` or a shift.

    Other differences show only on the device. XLA's `amax` and `maximum` may ignore a NaN, and it
    shifts a negative number towards zero, clamps a bad index, and skips a rounding between two ops.

    Args:
        builder: The op's builder.
        kernel: The kernel to check. The default is `builder.kernel()`, which is the reference if
            the op's own kernel was skipped.
        quick: Run only the checks that a kernel must pass before its first use.

    Returns:
        The number of samples that ran.

    Raises:
        AssertionError: At the first fault. The message shows the worst value and the call.
    """
    from .harness import check_samples  # here, to keep `import opdeck` light

    return check_samples(builder, kernel or builder.kernel(), quick)
