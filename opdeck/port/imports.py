"""Adds the imports that the new code needs, and drops those of `torch.cuda` that it has freed."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import libcst as cst
from libcst import matchers

from .source import GETTER, Source, text_of
from .use import Use

Block = cst.Module | cst.IndentedBlock
_SETS_VARIABLE = re.compile(
    r"\benviron(\[.*\] *= |\.(setdefault|update)\()|\b(putenv|load_dotenv)\("
)


class _Place(NamedTuple):
    """Before one of a block's statements."""

    block: Block
    position: int

    @property
    def earlier(self) -> Sequence[cst.BaseStatement]:
        return self.block.body[: self.position]


class Imports:
    def __init__(self, source: Source, uses: list[Use], *, is_package: bool) -> None:
        self._source = source
        self._bindings = {alias: source.binding(alias, name) for alias, name in source.imports}
        lines = (line for line in source.nodes(cst.SimpleStatementLine))
        self._settings = {line for line in lines if self._sets_variable(line)}
        self._added: dict[Block, dict[str, int]] = defaultdict(dict)
        for use in uses:
            for name, meaning in self._needed_by(use):
                self._add(use.node, name, meaning)
        # What a package imports is there for other files too.
        self._dropped = set() if is_package else set(self._freed_by(uses))

    @property
    def blocks(self) -> set[cst.CSTNode]:
        """The blocks that `edit` changes."""
        lines = (self._source.parent(self._source.parent(alias)) for alias in self._dropped)
        return {*self._added, *map(self._source.parent, lines)}

    def edit(self, old: Block, new: Block) -> Block:
        body: list[cst.BaseStatement] = []
        orphans: list[cst.EmptyLine] = []  # what stood above a line that is gone
        for position, (was, line) in enumerate(zip(old.body, new.body, strict=True)):
            added = sorted(
                (code for code, at in self._added[old].items() if at == position), key=len
            )
            lines = [*map(cst.parse_statement, added), line]
            if isinstance(was, cst.SimpleStatementLine) and (aliases := self._aliases(was)):
                kept = [alias for alias in aliases if alias not in self._dropped]
                if not kept:
                    lines.pop()
                elif kept != aliases:
                    kept[-1] = kept[-1].with_changes(comma=aliases[-1].comma)
                    lines[-1] = was.with_changes(body=[was.body[0].with_changes(names=kept)])
            if lines and orphans:
                lines[0] = lines[0].with_changes(leading_lines=[*orphans, *lines[0].leading_lines])
                orphans = []
            if isinstance(was, cst.SimpleStatementLine) and len(lines) == len(added):
                orphans += was.leading_lines
            body += lines
        return new.with_changes(body=body)

    # Adding

    def _needed_by(self, use: Use) -> Iterator[tuple[str, str]]:
        assert callable(use.replacement)
        old, new = _names(use.node), _names(use.replacement(use.node))
        for name, meaning in ((self._source.getter, GETTER), (self._source.torch, "torch")):
            if name in new and name not in old:
                yield name, meaning

    def _add(self, node: cst.CSTNode, name: str, meaning: str) -> None:
        path = self._path_to(node)
        earlier = (
            alias for place in path for line in place.earlier for alias in self._aliases(line)
        )
        if any(self._bindings[alias] == (name, meaning) for alias in earlier):
            return
        package, _, member = meaning.rpartition(".")
        code = f"from {package} import {member}" if package else f"import {member}"
        code += "" if name == member else f" as {name}"
        block, position = self._after_torch(path) or self._after_settings(path)
        self._added[block][code] = min(position, self._added[block].get(code, position))

    def _path_to(self, node: cst.CSTNode) -> list[_Place]:
        """Where `node` stands in each block whose names it can see, from the module inwards."""
        path = []
        for block in self._source.ancestors(node):
            is_module = isinstance(block, cst.Module)
            if is_module or (
                isinstance(block, cst.IndentedBlock)
                and not isinstance(self._source.parent(block), cst.ClassDef)
            ):
                path.append(_Place(block, block.body.index(node)))  # type: ignore[arg-type,attr-defined]
            node = block
        return path[::-1]

    def _after_torch(self, path: list[_Place]) -> _Place | None:
        """opdeck imports torch, so it follows the imports among which the program does."""
        for place in path:
            found = None
            for position, line in enumerate(place.earlier):
                aliases = self._aliases(line)
                if found is not None and not aliases:
                    break
                if found is not None or any(map(self._is_torch, aliases)):
                    found = position + 1
            if found is not None:
                return _Place(place.block, found)
        return None

    def _after_settings(self, path: list[_Place]) -> _Place:
        """With no import of torch in sight, it must not load sooner than it did."""
        place = path[0]
        if self._settings or any(map(self._is_torch, self._bindings)):
            owners = [self._source.parent(each.block) for each in path[1:]]
            in_function = (
                p for p, o in zip(path[1:], owners, strict=True) if isinstance(o, cst.FunctionDef)
            )
            after_setting = [each for each in path if self._settings.intersection(each.earlier)]
            place = max([next(in_function, place), *after_setting], key=path.index)
        position = 0
        for index, line in enumerate(place.earlier):
            is_docstring = index == 0 and matchers.matches(line, _DOCSTRING)
            inner = (
                self._settings.intersection(matchers.findall(line, matchers.SimpleStatementLine()))
                if self._settings
                else ()
            )
            if is_docstring or inner or matchers.matches(line, _IMPORT_LINE):
                position = index + 1
        return _Place(place.block, position)

    def _is_torch(self, alias: cst.ImportAlias) -> bool:
        return self._bindings[alias][1].partition(".")[0] == "torch"

    def _sets_variable(self, line: cst.SimpleStatementLine) -> bool:
        return bool(_SETS_VARIABLE.search(self._source.code(line.body[-1])))

    def _aliases(self, line: cst.CSTNode) -> list[cst.ImportAlias]:
        """What a line that is one import statement imports."""
        if not isinstance(line, cst.SimpleStatementLine) or len(line.body) != 1:
            return []
        statement = line.body[0]
        is_import = isinstance(statement, (cst.Import, cst.ImportFrom))
        names = statement.names if is_import else ()  # type: ignore[attr-defined]
        return [] if isinstance(names, cst.ImportStar) else list(names)

    # Dropping

    def _freed_by(self, uses: list[Use]) -> Iterator[cst.ImportAlias]:
        source = self._source
        gone = {
            node for use in uses if use.name for node in matchers.findall(use.name, matchers.Name())
        }
        exported = {
            text_of(string)
            for string in source.nodes(cst.SimpleString)
            if _is_listed(source, string)
        }
        for alias, (name, meaning) in self._bindings.items():
            if not f"{meaning}.".startswith("torch.cuda.") or name in exported:
                continue
            statement = source.parent(alias)
            line = source.parent(statement)
            reads = [read.node for each in source.scope(alias)[name] for read in each.references]
            if not (reads and gone.issuperset(reads) and self._aliases(line)):
                continue
            assert isinstance(line, cst.SimpleStatementLine)
            has_comment = line.trailing_whitespace.comment or "#" in source.code(statement)
            if not has_comment and source.parent(line).body[-1] is not line:  # type: ignore[attr-defined]
                yield alias


_DOCSTRING = matchers.SimpleStatementLine(
    [matchers.Expr(matchers.SimpleString() | matchers.ConcatenatedString())]
)
_IMPORT_LINE = matchers.SimpleStatementLine(
    [matchers.ZeroOrMore(), matchers.Import() | matchers.ImportFrom(), matchers.ZeroOrMore()]
)


def _is_listed(source: Source, string: cst.SimpleString) -> bool:
    """As a name in `__all__` is."""
    return isinstance(source.parent(string), cst.Element)


def _names(node: cst.CSTNode) -> set[str]:
    return {
        cst.ensure_type(each, cst.Name).value for each in matchers.findall(node, matchers.Name())
    }
