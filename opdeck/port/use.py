"""One CUDA-only use, and the pieces that its replacement is built from."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import libcst as cst

from .rules import Kind
from .source import Source

Rewrite = Callable[[Any], cst.CSTNode]
"""From a use's node, with the uses inside it rewritten already, to what takes its place."""

_TIGHT = cst.SimpleWhitespace("")


@dataclass(eq=False)
class Use:
    node: cst.CSTNode
    replacement: Rewrite | str
    """A string is advice for a manual edit."""
    reason: str = ""
    """Why a rewrite is not safe here."""
    kind: Kind = Kind.PLUMBING
    needs: str | None = None
    """The capability without which the replacement raises, if no test around it asks for that."""
    name: cst.CSTNode | None = None
    """The dotted name that the replacement does away with."""
    is_listed: bool = True

    @property
    def is_safe(self) -> bool:
        return callable(self.replacement) and not self.reason

    def needs_review(self, reason: str) -> None:
        """Leaves the use unchanged, and lists it with the first reason that it was given."""
        self.reason = self.reason or reason

    def ignore(self, reason: str) -> None:
        """Leaves the use unchanged, and does not list it."""
        self.reason, self.is_listed = reason, False


UsesUnder = dict[cst.CSTNode, list[Use]]
"""The uses at or under each node that has any."""


def by_ancestor(source: Source, uses: Iterable[Use]) -> UsesUnder:
    under = defaultdict(list)
    for use in uses:
        for node in (use.node, *source.ancestors(use.node)):
            under[node].append(use)
    return dict(under)


def expression(source: Source, template: str) -> cst.BaseExpression:
    return cst.parse_expression(source.fill(template))


def member_call(source: Source, member: str, *values: cst.BaseExpression) -> cst.Call:
    """`get_accelerator().member(*values)`."""
    return cst.Call(expression(source, f"{{acc}}.{member}"), [cst.Arg(value) for value in values])


def keyword_argument(name: str, value: cst.BaseExpression) -> cst.Arg:
    return cst.Arg(value, cst.Name(name), cst.AssignEqual(_TIGHT, _TIGHT))


def with_keywords(arguments: Sequence[cst.Arg], names: Iterable[str]) -> list[cst.Arg]:
    """Gives the positional arguments these names."""
    named = list(arguments)
    for position, (argument, name) in enumerate(zip(arguments, names, strict=False)):
        if not argument.keyword:
            equal = cst.AssignEqual(_TIGHT, _TIGHT)
            named[position] = argument.with_changes(keyword=cst.Name(name), equal=equal)
    return named


def in_parentheses(node: cst.BaseExpression) -> cst.BaseExpression:
    return node if node.lpar else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
