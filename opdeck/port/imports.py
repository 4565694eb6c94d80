"""Adds the imports that the new code needs, and drops those of `torch.cuda` that it has freed."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import libcst as cst
from libcst import matchers

from .source import GETTER, Source, inside, text_of
from .use import Use

Block = cst.Module | cst.IndentedBlock

_SETS_VARIABLE = re.compile(r"environ(\[.*\] *=[^=]|\.setdefault|\.update)|putenv\(|load_dotenv\(")
_ANY = matchers.ZeroOrMore()
_IMPORT_OR_DOCSTRING = matchers.SimpleStatementLine(
    [_ANY, matchers.Import() | matchers.ImportFrom(), _ANY]
) | matchers.SimpleStatementLine(
    [matchers.Expr(matchers.SimpleString() | matchers.ConcatenatedString())]
)


class _Place(NamedTuple):
    """Before one of a block's statements."""

    block: Block
    position: int

    @property
    def earlier(self) -> Sequence[cst.BaseStatement]:
        return self.block.body[: self.position]


class Imports:
    def __init__(self, source: Source, uses: list[Use]) -> None:
        self._source = source
        self._bindings = {alias: source.binding(alias, name) for alias, name in source.imports}
        self._settings = set(self._statements_that_set_variables())
        self._added: dict[Block, dict[str, int]] = defaultdict(dict)
        for use in uses:
            for name, meaning in self._needed_by(use):
                self._add(use.node, name, meaning)
        # What a package imports is there for other files too.
        self._dropped = {} if source.project.is_package else dict(self._freed_by(uses))

    @property
    def blocks(self) -> set[cst.CSTNode]:
        """The blocks that `edit` changes."""
        return {*(block for block, codes in self._added.items() if codes), *self._dropped.values()}

    def edit(self, old: Block, new: Block) -> Block:
        body: list[cst.BaseStatement] = []
        orphans: list[cst.EmptyLine] = []  # the comments of a line that is gone
        for position, (was, line) in enumerate(zip(old.body, new.body, strict=True)):
            added = [code for code, at in self._added[old].items() if at == position]
            lines = [cst.parse_statement(code) for code in sorted(added, key=len)]
            kept = self._without_dropped(was) if _aliases(was) else line
            for each in [*lines, kept] if kept else lines:
                above = [*orphans, *_lines_above(each)]
                body.append(each.with_changes(leading_lines=above))
                orphans = []
            if kept is None:
                comment = cst.ensure_type(was, cst.SimpleStatementLine).trailing_whitespace.comment
                orphans += _lines_above(was)
                orphans += [cst.EmptyLine(comment=comment)] if comment else []
        return new.with_changes(body=body)

    # Adding

    def _needed_by(self, use: Use) -> Iterator[tuple[str, str]]:
        assert callable(use.replacement)
        scope = self._source.scope(use.node)
        names = {name.value for name in inside(use.replacement(use.node), cst.Name)}
        for name, meaning in ((self._source.getter, GETTER), (self._source.torch, "torch")):
            # An import in a function would hide the name that the function reads from outside.
            is_read_from_outside = scope.accesses[name] and not scope.assignments[name]
            is_in_use = any(each.value == name for each in inside(use.node, cst.Name))
            if name in names and not (is_read_from_outside or is_in_use):
                yield name, meaning

    def _add(self, node: cst.CSTNode, name: str, meaning: str) -> None:
        package, _, member = meaning.rpartition(".")
        code = f"from {package} import {member}" if package else f"import {member}"
        code += "" if name == member else f" as {name}"
        path = self._path_to(node)
        if any(self._added[block].get(code, math.inf) <= position for block, position in path):
            return
        earlier = (alias for place in path for line in place.earlier for alias in _aliases(line))
        if any(self._bindings[alias] == (name, meaning) for alias in earlier):
            return
        block, position = self._after_torch(path) or self._after_settings(path)
        self._added[block][code] = position

    def _path_to(self, node: cst.CSTNode) -> list[_Place]:
        """Where `node` stands in each block whose names it can see, from the module inwards."""
        path = []
        for block in self._source.ancestors(node):
            if isinstance(block, Block) and not self._is_body_of(block, cst.ClassDef):
                path.append(_Place(block, block.body.index(node)))
            node = block
        return path[::-1]

    def _is_body_of(self, block: Block, kind: type) -> bool:
        return block is not self._source.module and isinstance(self._source.parent(block), kind)

    def _after_torch(self, path: list[_Place]) -> _Place | None:
        """opdeck imports torch, so it follows the run of imports in which the program does."""
        for place in path:
            found = None
            for position, line in enumerate(place.earlier):
                if found and not _aliases(line):
                    break
                if found or any(map(self._is_torch, _aliases(line))):
                    found = _Place(place.block, position + 1)
            if found:
                return found
        return None

    def _after_settings(self, path: list[_Place]) -> _Place:
        """With no import of torch in sight: where it loads no sooner than it used to."""
        choices = [path[0]]
        if self._settings or any(map(self._is_torch, self._bindings)):
            choices += [each for each in path if self._is_body_of(each.block, cst.FunctionDef)][:1]
            choices += [each for each in path if self._settings.intersection(each.earlier)]
        innermost = max(choices, key=path.index)
        position = 0
        for index, line in enumerate(innermost.earlier):
            if line in self._settings or matchers.matches(line, _IMPORT_OR_DOCSTRING):
                position = index + 1
        return _Place(innermost.block, position)

    def _is_torch(self, alias: cst.ImportAlias) -> bool:
        return self._bindings[alias][1].partition(".")[0] == "torch"

    def _statements_that_set_variables(self) -> Iterator[cst.CSTNode]:
        """Variables of the environment, which torch reads as it loads."""
        source = self._source
        for name in source.nodes(cst.Name):
            if name.value in ("environ", "putenv", "load_dotenv"):
                around = [a for a in source.ancestors(name) if isinstance(a, cst.BaseStatement)]
                if _SETS_VARIABLE.search(source.code(around[0])):
                    yield from around

    # Dropping

    def _freed_by(self, uses: list[Use]) -> Iterator[tuple[cst.ImportAlias, Block]]:
        source = self._source
        gone = {node for use in uses if use.name for node in inside(use.name, cst.Name)}
        in_lists = {text_of(item.value) for item in source.nodes(cst.Element)}  # as in __all__
        for alias, (name, meaning) in self._bindings.items():
            if not f"{meaning}.".startswith("torch.cuda.") or name in in_lists:
                continue
            statement, line, block, *_ = source.ancestors(alias)
            if not (isinstance(line, cst.SimpleStatementLine) and isinstance(block, Block)):
                continue
            reads = [read.node for each in source.scope(alias)[name] for read in each.references]
            is_pinned = source.is_marked(alias) or inside(statement, cst.Comment)
            if reads and gone.issuperset(reads) and not is_pinned and block.body[-1] is not line:
                yield alias, block

    def _without_dropped(self, line: cst.BaseStatement) -> cst.BaseStatement | None:
        aliases = _aliases(line)
        kept = [alias for alias in aliases if alias not in self._dropped]
        if not kept:
            return None
        kept[-1] = kept[-1].with_changes(comma=aliases[-1].comma)
        [statement] = cst.ensure_type(line, cst.SimpleStatementLine).body
        return line.with_changes(body=[statement.with_changes(names=kept)])


def _aliases(line: cst.BaseStatement) -> list[cst.ImportAlias]:
    """What a line that is one import statement imports."""
    match line:
        case cst.SimpleStatementLine(body=[cst.Import() | cst.ImportFrom() as statement]):
            return [] if isinstance(statement.names, cst.ImportStar) else list(statement.names)
    return []


def _lines_above(line: cst.BaseStatement) -> Sequence[cst.EmptyLine]:
    assert isinstance(line, (cst.SimpleStatementLine, cst.BaseCompoundStatement))
    return line.leading_lines
