"""What a CUDA check decides: which code runs only with CUDA, and which only without."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import libcst as cst
from libcst import metadata

from . import flow
from .source import Source, dotted, inside, last_name

_NEGATIVE = (cst.NotEqual, cst.NotIn, cst.IsNot)
_USES_A_NUMBER = (cst.Arg, cst.BinaryOperation, cst.AugAssign, cst.FormattedStringExpression)
_HALF = re.compile(r"(bf|float|fp)16")
_EXITS = ("sys.exit", "exit", "quit", "parser.error")


@dataclass
class Branches:
    """One place where the test's answer picks a branch."""

    with_cuda: list[cst.CSTNode]
    without: list[cst.CSTNode] = field(default_factory=list)


@dataclass
class Guard:
    branches: list[Branches] = field(default_factory=list)
    after_exits: list[list[cst.CSTNode]] = field(default_factory=list)
    """The code after each place that stops the program where there is no CUDA."""
    escapes: list[cst.CSTNode] = field(default_factory=list)
    """Where the answer is printed, passed on, returned or stored."""
    is_direct: bool = True
    """False if the answer goes through a variable."""


def guard_of(source: Source, test: cst.CSTNode, *, is_count: bool = False) -> Guard:
    """Follows the test's answer, through `not`, `and`, `or` and variables."""
    guard = Guard()
    is_negative = isinstance(test, cst.Comparison) and isinstance(_operator(test), _NEGATIVE)
    pending, seen = [(test, not is_negative, is_count)], set()
    while pending:
        # `means_cuda` is what a true `node` says. `is_count` holds until a count is compared.
        node, means_cuda, is_count = pending.pop()
        if node in seen or _only_picks_bf16(source, node):
            continue
        seen.add(node)
        parent, call = source.parent(node), source.call_taking(node)
        if isinstance(parent, cst.UnaryOperation) and isinstance(parent.operator, cst.Not):
            pending.append((parent, not means_cuda, False))
        elif call and last_name(call.func) in ("all", "any", "bool"):
            pending.append((call, means_cuda, False))
        elif isinstance(parent, (cst.GeneratorExp, cst.ListComp)) and not is_count:
            pending.append((parent, means_cuda, False))
        elif call and last_name(call.func) == "range" and isinstance(source.parent(call), cst.For):
            loop = cst.ensure_type(source.parent(call), cst.For)
            guard.branches.append(Branches(statements(loop.body)))
        elif isinstance(parent, cst.BooleanOperation):
            is_and = isinstance(parent.operator, cst.And)
            if parent.left is node and is_and == means_cuda and inside(parent.right, cst.Call):
                guard.branches.append(Branches([parent.right]))
            pending.append((parent, means_cuda, False))
        elif is_count and isinstance(parent, cst.Comparison):
            is_enough = isinstance(_operator(parent), (cst.GreaterThan, cst.GreaterThanEqual))
            pending.append((parent, is_enough or isinstance(_operator(parent), _NEGATIVE), False))
        elif isinstance(parent, (cst.If, cst.IfExp, cst.Assert)) and parent.test is node:
            _add_choice(source, guard, parent, means_cuda)
        elif targets := flow.targets_of(source, node):
            guard.is_direct = False
            reads = [read for target in targets for read in _reads(source, target)]
            pending += [(read, means_cuda, is_count) for read in reads]
            if not reads or not all(_is_private(source, target) for target in targets):
                guard.escapes.append(node)  # it may be there for other files
        elif not (is_count and isinstance(parent, _USES_A_NUMBER)):
            guard.escapes.append(node)
    return guard


def _reads(source: Source, target: cst.BaseExpression) -> list[cst.BaseExpression]:
    if not _is_option(source, target):
        return source.reads(target)
    # A function may have another name for the options, so any `x.cuda` that is a value counts.
    return [
        node
        for node in source.named(cst.Attribute, last_name(target))
        if not (source.call_of(node) or source.name_of(node))
        and not isinstance(source.parent(node), cst.AssignTarget)
    ]


def _is_option(source: Source, target: cst.BaseExpression) -> bool:
    """Whether it is an attribute of what `parse_args()` gave."""
    values = flow.values_of(source, target.value) if isinstance(target, cst.Attribute) else []
    return {last_name(getattr(value, "func", None)) for value in values} == {"parse_args"}


def _is_private(source: Source, target: cst.BaseExpression) -> bool:
    """Whether no other file reads what is stored there."""
    if isinstance(target, cst.Name):
        return isinstance(source.scope(target), metadata.FunctionScope) or (
            isinstance(source.scope(target), metadata.GlobalScope)
            and not source.project.is_imported
        )
    if source.project.is_imported or not _is_option(source, target):
        return False
    # The options may be read from, printed, and given to this file's own functions.
    options = cst.ensure_type(target, cst.Attribute).value
    for node in source.nodes(cst.Name):
        if node.value == dotted(options) and (call := source.call_taking(node)):
            name = dotted(call.func)
            if name != "print" and not source.named(cst.FunctionDef, name):
                return False
    return True


def _operator(comparison: cst.Comparison) -> cst.BaseCompOp:
    return comparison.comparisons[0].operator


def _only_picks_bf16(source: Source, answer: cst.CSTNode) -> bool:
    """`is_bf16_supported()` says what a device can do, unless it stands for "a recent GPU"."""
    if "is_bf16_supported" not in (last_name(call.func) for call in inside(answer, cst.Call)):
        return False
    choice = source.parent(answer)
    if isinstance(choice, (cst.If, cst.IfExp)):
        taken = statements(choice.body)
        return all(_HALF.search(source.code(each)) and not inside(each, cst.Call) for each in taken)
    return bool(_HALF.search(flow.role(source, answer)))


def _add_choice(
    source: Source, guard: Guard, choice: cst.If | cst.IfExp | cst.Assert, means_cuda: bool
) -> None:
    if isinstance(choice, cst.Assert):
        if means_cuda:
            guard.after_exits.append(_following(source, source.parent(choice)))
        else:
            guard.escapes.append(choice.test)
        return
    if isinstance(choice, cst.IfExp):
        arms = (choice.body, choice.orelse) if means_cuda else (choice.orelse, choice.body)
        guard.branches.append(Branches([arms[0]], [arms[1]]))
        return
    taken, other = statements(choice.body), statements(choice.orelse)
    with_cuda, without = (taken, other) if means_cuda else (other, taken)
    if without and _stops_the_program(without[-1]):
        guard.after_exits.append([*with_cuda, *_following(source, choice)])
        return
    if without and isinstance(without[-1], (cst.Return, cst.Continue, cst.Break)):
        with_cuda += _following(source, choice)
    elif with_cuda and isinstance(with_cuda[-1], (cst.Return, cst.Continue, cst.Break)):
        without += _following(source, choice)
    guard.branches.append(Branches(with_cuda, without))


def statements(block: cst.CSTNode | None) -> list[cst.CSTNode]:
    """The statements of a block or of an `else`. An `elif` is one `if`."""
    if isinstance(block, cst.Else):
        return statements(block.body)
    if isinstance(block, (cst.IndentedBlock, cst.SimpleStatementSuite, cst.SimpleStatementLine)):
        return _flat(block.body)
    return [] if block is None else [block]


def _flat(lines: Sequence[cst.CSTNode]) -> list[cst.CSTNode]:
    return [statement for line in lines for statement in statements(line)]


def _following(source: Source, statement: cst.CSTNode) -> list[cst.CSTNode]:
    """The statements after it, up to the end of its function or of the file."""
    found: list[cst.CSTNode] = []
    for block in source.ancestors(statement):
        if isinstance(block, (cst.FunctionDef, cst.ClassDef)):
            break
        if isinstance(block, (cst.IndentedBlock, cst.Module)):
            found += _flat(block.body[block.body.index(statement) + 1 :])
        statement = block
    return found


def _stops_the_program(statement: cst.CSTNode) -> bool:
    if isinstance(statement, cst.Expr) and isinstance(statement.value, cst.Call):
        return dotted(statement.value.func) in _EXITS
    return isinstance(statement, cst.Raise)
