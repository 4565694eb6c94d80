"""Lists the uses in one file's bytes, and rewrites the safe ones."""

import ast
import difflib
import warnings
from collections.abc import Iterable
from importlib.util import decode_source
from typing import NamedTuple

import libcst as cst

from . import conditions, contexts, rules, strings, tensors, torch_names
from .imports import Imports
from .source import Project, Source, inside
from .use import Use, by_ancestor, in_parentheses

_SHOWN_CHARACTERS = 120
_ALONE = Project()


class Finding(NamedTuple):
    line: int
    column: int
    code: str
    replacement: str
    reason: str
    """Why it is not safe to rewrite. Empty if it is."""


class Ported(NamedTuple):
    data: bytes
    findings: list[Finding]
    """The uses in `data`."""
    fixed: int = 0


def port(data: bytes, *, fix: bool, project: Project = _ALONE) -> Ported:
    """Raises `SyntaxError` if `data` is not Python."""
    fixed = 0
    # After a rewrite the file is read again: that gives the lines of what is left, and makes
    # sure that the result parses and that another run finds nothing to change.
    while _may_have_uses(data):
        try:
            source = Source(data, project)
        except cst.ParserSyntaxError as error:
            raise SyntaxError(error.message, (None, error.raw_line, 0, "")) from None
        uses = _uses(source)
        safe = [use for use in uses if use.is_safe]
        if not (fix and safe):
            return Ported(data, _findings(source, uses), fixed)
        module = source.module.visit(_Rewriter(source, safe, Imports(source, safe)))
        data = _with_original_lines(data, source.module.bytes, module.bytes)
        fixed += sum(use.is_listed for use in safe)
    return Ported(data, [], fixed)


def parse(data: bytes) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the file's own invalid escapes
        return ast.parse(data)


def _may_have_uses(data: bytes) -> bool:
    """Python's own parser is some fifty times as fast as LibCST with its metadata."""
    tree = parse(data)
    if not rules.HINT.search(decode_source(data)):
        return False
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = None  # a docstring
    return bool(rules.HINT.search(ast.unparse(tree)))


def _uses(source: Source) -> list[Use]:
    uses = [use for finder in (torch_names, tensors, strings) for use in finder.find(source)]
    for use in uses:
        if source.is_marked(use.node):
            use.ignore("it is marked")
        elif use.is_safe:
            use.needs_review(contexts.reason_to_keep(source, use))
    conditions.decide(source, uses)
    return uses


def _findings(source: Source, uses: list[Use]) -> list[Finding]:
    findings = []
    safe_under = by_ancestor(source, (use for use in uses if use.is_safe))
    for use in uses:
        if not use.is_listed:
            continue
        if isinstance(use.replacement, str):
            replacement = source.fill(use.replacement)
        else:
            rewritten = use.node.visit(_Rewriter(source, [*safe_under.get(use.node, ()), use]))
            assert isinstance(rewritten, cst.CSTNode)
            replacement = _on_one_line(source, rewritten)
        start = source.span(_reported_part(use.node)).start
        code = _on_one_line(source, use.node)
        findings.append(Finding(start.line, start.column + 1, code, replacement, use.reason))
    return sorted(findings)


def _reported_part(node: cst.CSTNode) -> cst.CSTNode:
    """A method's name, where what it is called on begins on an earlier line."""
    method = node.func if isinstance(node, cst.Call) else node
    if isinstance(method, cst.Attribute) and method.attr.value in tensors.ATTRIBUTES:
        return method.attr
    return node


def _on_one_line(source: Source, node: cst.CSTNode) -> str:
    if isinstance(node, (cst.Arg, cst.ImportAlias)):
        node = node.with_changes(comma=cst.MaybeSentinel.DEFAULT)
    code, half = " ".join(source.code(node).split()), _SHOWN_CHARACTERS // 2
    return code if len(code) <= _SHOWN_CHARACTERS else f"{code[:half]} ... {code[-half:]}"


class _Rewriter(cst.CSTTransformer):
    def __init__(self, source: Source, uses: Iterable[Use], imports: Imports | None = None) -> None:
        self._source, self._imports = source, imports
        self._uses = {use.node: use for use in uses}
        self._blocks = imports.blocks if imports else set()
        changed = (*self._uses, *self._blocks)
        self._to_enter = {each for node in changed for each in (node, *source.ancestors(node))}

    def on_visit(self, node: cst.CSTNode) -> bool:
        return node in self._to_enter

    def on_leave(self, original_node: cst.CSTNode, updated_node: cst.CSTNode) -> cst.CSTNode:  # type: ignore[override]
        if self._imports and original_node in self._blocks:
            return self._imports.edit(original_node, updated_node)  # type: ignore[arg-type]
        if isinstance(updated_node, cst.SimpleStatementLine):
            return self._as_if_statement(original_node, updated_node)
        use = self._uses.get(original_node)
        if use is None or isinstance(use.replacement, str):
            return updated_node
        new = use.replacement(updated_node)
        around = self._source.ancestors(original_node)
        if any(isinstance(each, cst.FormattedString) and each.quote == '"' for each in around):
            new = _with_single_quotes(new)
        if not isinstance(new, cst.BaseExpression):
            return new
        assert isinstance(updated_node, cst.BaseExpression)
        if updated_node.lpar:
            return new.with_changes(lpar=updated_node.lpar, rpar=updated_node.rpar)
        return in_parentheses(new) if self._source.touches_word(original_node) else new

    def _as_if_statement(self, old: cst.CSTNode, line: cst.SimpleStatementLine) -> cst.CSTNode:
        """Spells out a line that has become `call() if supported else None`."""
        match old, line.body:
            case (
                cst.SimpleStatementLine(body=[cst.Expr(value=cst.Call())]),
                [cst.Expr(value=cst.IfExp() as choice)],
            ):
                call = line.with_changes(body=[cst.Expr(choice.body)], leading_lines=())
                block = cst.IndentedBlock([call])
                return cst.If(choice.test, block, leading_lines=line.leading_lines)
        return line


def _with_single_quotes(node: cst.CSTNode) -> cst.CSTNode:
    """Before Python 3.12, an f-string cannot hold its own kind of quote."""
    for string in inside(node, cst.SimpleString):
        if string.quote == '"' and string.raw_value.isidentifier():
            node = node.with_deep_changes(string, value=string.value.replace('"', "'"))
    return node


def _with_original_lines(original: bytes, before: bytes, after: bytes) -> bytes:
    """`after`, with the original's own bytes on each line that the rewrite did not change.

    LibCST gives back nearly every file byte for byte. It drops a final carriage return, a form
    feed before the first statement, and a space before the colon of an `except`.
    """
    if before == original:
        return after
    theirs, old, new = (data.splitlines(keepends=True) for data in (original, before, after))
    if len(theirs) != len(old):
        raise ValueError("LibCST cannot keep this file's layout")
    lines: list[bytes] = []
    changes = difflib.SequenceMatcher(None, old, new).get_opcodes()
    for change, start, end, new_start, new_end in changes:
        lines += theirs[start:end] if change == "equal" else new[new_start:new_end]
    result = b"".join(lines)
    return result + b"\r" if original.endswith(b"\r") and not result.endswith(b"\r") else result
