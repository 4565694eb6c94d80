"""On which devices the code that a CUDA check guards can run."""

from enum import IntEnum

import libcst as cst

from . import flow, rules
from .guards import Branches, statements
from .rules import Kind
from .source import Source, inside, last_name, text_of
from .use import UsesUnder


class Reach(IntEnum):
    """The devices that may take a branch that was written for CUDA."""

    CUDA = 0
    ACCELERATORS = 1  # it tunes the program in a way that would not suit a CPU
    ANY = 2


def reach(source: Source, uses: UsesUnder, branches: Branches) -> Reach:
    if _BranchChecker(source, uses, allows_tuning=False).accepts(branches):
        return Reach.ANY
    # A device that has a branch of its own must not be sent down CUDA's.
    if any(rules.OTHER_DEVICE.search(source.code(node)) for node in branches.without):
        return Reach.CUDA
    is_tuning = _BranchChecker(source, uses, allows_tuning=True).accepts(branches)
    return Reach.ACCELERATORS if is_tuning else Reach.CUDA


def is_device_call(source: Source, call: cst.Call, uses: UsesUnder) -> bool:
    """Whether it moves a tensor, makes DDP, or calls on a stream, an event or the accelerator."""
    name = last_name(call.func)
    if name == "to":  # to a device alone: a dtype under the test is a choice made for CUDA
        values = [each.value for each in call.args if last_name(each.keyword) != "non_blocking"]
        if len(values) != 1:
            return False
        return values[0] in uses or bool(rules.DEVICE_NAME.fullmatch(last_name(values[0])))
    if isinstance(call.func, cst.Attribute) and flow.is_accelerator(source, call.func.value):
        return True
    if is_ddp(source, call):
        return True
    return (name == "cpu" or name in rules.STREAM_METHODS) and not source.name_of(call.func)


def is_ddp(source: Source, call: cst.Call) -> bool:
    name = source.name_of(call.func)
    return name.startswith("torch.") and name.endswith(".DistributedDataParallel")


def prints(node: cst.CSTNode) -> bool:
    call = node.value if isinstance(node, cst.Expr) else None
    return isinstance(call, cst.Call) and last_name(call.func) in rules.PRINTING


def assigned(nodes: list[cst.CSTNode]) -> set[str]:
    """The variables, attributes and items that the code assigns to."""
    pending: list[cst.BaseExpression] = []
    for node in nodes:
        pending += [each.target for each in inside(node, cst.AssignTarget)]
        pending += [each.target for each in inside(node, cst.AnnAssign)]
    names = set()
    while pending:
        target = pending.pop()
        if isinstance(target, (cst.Tuple, cst.List)):
            pending += [each.value for each in target.elements]
        else:
            names.add(cst.Module([]).code_for_node(target))
    return names


class _BranchChecker:
    """Accepts code that only moves tensors, waits, seeds, measures or prints.

    With `allows_tuning`, it also accepts choices that suit any accelerator but not a CPU.
    """

    def __init__(self, source: Source, uses: UsesUnder, *, allows_tuning: bool) -> None:
        self.source, self.uses_under, self.allows_tuning = source, uses, allows_tuning

    def accepts(self, branches: Branches) -> bool:
        both = [*branches.with_cuda, *branches.without]
        uses = [use for node in both for use in self.uses_under.get(node, ())]
        if not all(use.is_safe for use in uses):
            return False
        if not self.allows_tuning and any(use.kind is Kind.PRECISION for use in uses):
            return False
        if not any(self._is_about_the_device(node) for node in both):
            return False
        set_with_cuda = assigned(branches.with_cuda)
        return all(self._is_portable(node) for node in branches.with_cuda) and all(
            self._is_fallback(node, set_with_cuda) for node in branches.without
        )

    def _is_about_the_device(self, node: cst.CSTNode) -> bool:
        if isinstance(node, cst.Tuple):
            return all(self._is_about_the_device(each.value) for each in node.elements)
        if node in self.uses_under or self._tunes(node):
            return True
        return any(self._is_device_call(call) for call in inside(node, cst.Call))

    def _is_device_call(self, call: cst.Call) -> bool:
        return is_device_call(self.source, call, self.uses_under) or self._tunes(call)

    def _tunes(self, node: cst.CSTNode) -> bool:
        """Whether it is a half-precision type, a loader's option or a message."""
        if not self.allows_tuning:
            return False
        if isinstance(node, cst.Assign):
            is_switch = self.source.name_of(node.targets[0].target).startswith("torch.backends.")
            return is_switch or self._tunes(node.value)
        if isinstance(node, cst.Dict):
            keys = {text_of(getattr(each, "key", None)) for each in node.elements}
            return bool(keys) and keys <= rules.LOADER_OPTIONS
        if isinstance(node, cst.Call):
            if last_name(node.func) == "update" and len(node.args) == 1:
                return all(map(self._tunes, flow.values_of(self.source, node.args[0].value)))
            return last_name(node.func) in ("half", "bfloat16")
        if prints(node) or self.source.name_of(node) in rules.HALF_TYPES:
            return True
        return flow.role(self.source, node) in rules.LOADER_OPTIONS

    def _calls_are_known(self, node: cst.CSTNode) -> bool:
        return all(
            any(use.node is call for use in self.uses_under.get(call, ()))
            or self._is_device_call(call)
            or flow.is_accelerator(self.source, call)
            or last_name(call.func) in rules.HARMLESS
            or self.source.name_of(call.func) in rules.PORTABLE_FUNCTIONS
            for call in inside(node, cst.Call)
        )

    def _is_portable(self, node: cst.CSTNode) -> bool:
        if isinstance(node, (cst.If, cst.For, cst.With)):
            heads = node.items if isinstance(node, cst.With) else [_head(node)]
            body = [*statements(node.body), *statements(getattr(node, "orelse", None))]
            return all(map(self._calls_are_known, heads)) and all(map(self._is_portable, body))
        if isinstance(node, (cst.Expr, cst.Pass)):
            return self._calls_are_known(node)
        if isinstance(node, (cst.Assign, cst.AnnAssign, cst.AugAssign, cst.Return)):
            targets = [each.target for each in getattr(node, "targets", ())]
            if any(self.source.name_of(each).startswith("torch.backends.") for each in targets):
                return True
            return node.value is None or self._is_portable(node.value)
        if isinstance(node, cst.BaseExpression):
            return self._calls_are_known(node) and self._is_about_the_device(node)
        return False

    def _is_fallback(self, node: cst.CSTNode, set_with_cuda: set[str]) -> bool:
        """Whether nothing is lost when the branch for CUDA runs in its place."""
        if isinstance(node, cst.If):
            body = [*statements(node.body), *statements(node.orelse)]
            return all(self._is_fallback(each, set_with_cuda) for each in body)
        if prints(node) and not self.allows_tuning:  # "Running on the CPU" is for the CPU to say
            return False
        if isinstance(node, (cst.Assign, cst.AnnAssign)) and node not in self.uses_under:
            return self._calls_are_known(node) and assigned([node]) <= set_with_cuda
        kinds = (cst.Assign, cst.AnnAssign, cst.Expr, cst.Pass, cst.Return, cst.BaseExpression)
        return isinstance(node, kinds) and self._calls_are_known(node)


def _head(statement: cst.If | cst.For) -> cst.BaseExpression:
    return statement.test if isinstance(statement, cst.If) else statement.iter
