"""A parsed file, and the questions that the rules ask of it."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, TypeVar

import libcst as cst
from libcst import matchers, metadata
from libcst.helpers import get_full_name_for_node

GETTER = "opdeck.get_accelerator"
_MARKER = re.compile(r"#\s*(opdeck:\s*ignore|ignore-cuda)\b")  # the second is DeepSpeed's

Node = TypeVar("Node", bound=cst.CSTNode)


class Project(NamedTuple):
    """What the files around one say of it."""

    is_package: bool = False
    """Whether it is an `__init__.py`."""
    is_imported: bool = False
    """Whether other files may read its variables."""
    class_with_cuda: str = ""
    """A class that has a method `cuda` but no `to`. Any file's `x.cuda()` may be calling it."""


class Source:
    def __init__(self, data: bytes, project: Project) -> None:
        self.project = project
        self.module = cst.parse_module(data)
        self._wrapper = metadata.MetadataWrapper(self.module, unsafe_skip_copy=True)
        self._parents = self._wrapper.resolve(metadata.ParentNodeProvider)
        self._nodes: dict[type, list[cst.CSTNode]] = defaultdict(list)
        self._named: dict[tuple[type, str], list[cst.CSTNode]] = defaultdict(list)
        for node in self._parents:
            self._nodes[type(node)].append(node)
            if isinstance(node, (cst.Attribute, cst.FunctionDef)):
                name = node.attr if isinstance(node, cst.Attribute) else node.name
                self._named[type(node), name.value].append(node)

    # The tree

    def nodes(self, kind: type[Node]) -> list[Node]:
        return self._nodes[kind]  # type: ignore[return-value]

    def named(self, kind: type[Node], name: str) -> list[Node]:
        """The attributes, or the definitions of functions, that have this name."""
        return self._named[kind, name]  # type: ignore[return-value]

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents[node]

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """From its parent up to the module."""
        while node is not self.module:
            node = self._parents[node]
            yield node

    def call_of(self, function: cst.CSTNode) -> cst.Call | None:
        """The call in which `function` is what is called."""
        call = self.parent(function)
        return call if isinstance(call, cst.Call) and call.func is function else None

    def call_taking(self, value: cst.CSTNode) -> cst.Call | None:
        """The call in which `value` is an argument."""
        argument = self.parent(value)
        call = self.parent(argument) if isinstance(argument, cst.Arg) else None
        return call if isinstance(call, cst.Call) else None

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    # Lines

    @cached_property
    def _positions(self) -> dict[cst.CSTNode, metadata.CodeRange]:
        return dict(self._wrapper.resolve(metadata.PositionProvider))

    def span(self, node: cst.CSTNode) -> metadata.CodeRange:
        return self._positions[node]

    @cached_property
    def _lines(self) -> list[str]:
        return re.split(r"\r\n|\r|\n", self.module.code)

    def touches_word(self, node: cst.CSTNode) -> bool:
        """As the string does in `return"cuda"`, where a name could not stand."""
        start, end = self.span(node).start, self.span(node).end
        before = self._lines[start.line - 1][: start.column][-1:]
        return before.isalpha() or self._lines[end.line - 1][end.column :][:1].isalpha()

    @cached_property
    def _marked_lines(self) -> set[int]:
        comments = (each for each in self.nodes(cst.Comment) if _MARKER.search(each.value))
        return {self.span(comment).start.line for comment in comments}

    def is_marked(self, node: cst.CSTNode) -> bool:
        """Whether the marker is on one of its lines, or at the end of its statement."""
        if not self._marked_lines:
            return False
        lines = list(range(self.span(node).start.line, self.span(node).end.line + 1))
        statements = (a for a in self.ancestors(node) if isinstance(a, cst.BaseSmallStatement))
        lines += [self.span(statement).end.line for statement in statements]
        return not self._marked_lines.isdisjoint(lines)

    # Names

    @cached_property
    def _scopes(self) -> dict[cst.CSTNode, metadata.Scope | None]:
        return dict(self._wrapper.resolve(metadata.ScopeProvider))

    def scope(self, node: cst.CSTNode) -> metadata.Scope:
        scopes = (self._scopes.get(each) for each in (node, *self.ancestors(node)))
        return next(scope for scope in scopes if scope is not None)

    @cached_property
    def imports(self) -> list[tuple[cst.ImportAlias, str]]:
        """Each imported name, with the dotted name of what it imports."""
        found = []
        for alias in self.nodes(cst.ImportAlias):
            statement, package = self.parent(alias), ""
            if isinstance(statement, cst.ImportFrom):
                module = get_full_name_for_node(statement.module) if statement.module else ""
                package = f"{'.' * len(statement.relative)}{module}."
            found.append((alias, package + alias.evaluated_name))
        return found

    def binding(self, alias: cst.ImportAlias, imported: str) -> tuple[str, str]:
        """The name that an import binds, and what to: `import torch.nn` binds `torch`."""
        if alias.asname or isinstance(self.parent(alias), cst.ImportFrom):
            return alias.evaluated_alias or alias.evaluated_name, imported
        package = imported.partition(".")[0]
        return package, package

    @cached_property
    def _imported_names(self) -> set[str]:
        return {"torch", *(self.binding(*each)[0] for each in self.imports)}

    def name_of(self, node: cst.CSTNode) -> str:
        """The imported thing that a dotted name means, such as "torch.cuda.Stream", or ""."""
        text = dotted(node)
        root = text.partition(".")[0]
        if root not in self._imported_names:
            return ""
        scope = self.scope(node)
        if root == "torch" and root not in scope:  # it came with an `import *`
            return text
        meanings = scope.get_qualified_names_for(node)
        names = [each.name for each in meanings if each.source.name == "IMPORT"]
        return max(sorted(names), key=lambda name: "cuda" in name, default="")

    def is_rebound(self, node: cst.CSTNode) -> bool:
        """Whether a dotted name may mean something else too, as after `except ImportError:`."""
        if dotted(node).startswith("torch."):  # `torch = None`, where it is not installed
            return False
        return len(self.scope(node).get_qualified_names_for(node)) > 1

    def reads(self, target: cst.CSTNode) -> list[cst.BaseExpression]:
        """Where this file reads the variable or the attribute that `target` assigns to."""
        if isinstance(target, cst.Name):
            assignments = self.scope(target)[target.value]
            accesses = {access.node for each in assignments for access in each.references}
            return [node for node in accesses if isinstance(node, cst.Name)]
        name = dotted(target)
        alike = self.named(cst.Attribute, last_name(target))
        same = [node for node in alike if name and dotted(node) == name]
        return [node for node in same if not isinstance(self.parent(node), cst.AssignTarget)]

    @cached_property
    def getter(self) -> str:
        """What new code calls `get_accelerator`."""
        return self._free_name(GETTER, "get_accelerator", "get_opdeck_accelerator")

    @cached_property
    def torch(self) -> str:
        """What new code calls `torch`."""
        return self._free_name("torch", "torch", "torch_")

    def _free_name(self, target: str, usual: str, unusual: str) -> str:
        bindings = {alias: self.binding(alias, imported) for alias, imported in self.imports}
        existing = [name for name, meaning in bindings.values() if meaning == target]
        scopes = {scope for scope in self._scopes.values() if scope is not None}

        def is_free(name: str) -> bool:
            if any(bound == name and meaning != target for bound, meaning in bindings.values()):
                return False
            assignments = [each for scope in scopes for each in scope.assignments[name]]
            if not assignments and name != "torch":  # it may have come with an `import *`
                return not any(scope.accesses[name] for scope in scopes)
            return all(isinstance(each, metadata.ImportAssignment) for each in assignments)

        while not is_free(unusual):
            unusual += "_"
        return next(filter(is_free, [*existing, usual]), unusual)

    def fill(self, template: str) -> str:
        """A rule's text, with this file's names."""
        return template.replace("{acc}", f"{self.getter}()")


def inside(node: cst.CSTNode, kind: type[Node]) -> list[Node]:
    """The nodes of one kind in the tree under `node`, itself included."""
    found = matchers.findall(node, matchers.MatchIfTrue(lambda each: isinstance(each, kind)))
    return [cst.ensure_type(each, kind) for each in found]


def dotted(node: cst.CSTNode) -> str:
    """The text of `a.b.c`, or "" for any other expression."""
    parts = []
    while isinstance(node, cst.Attribute):
        parts.append(node.attr.value)
        node = node.value
    return ".".join([node.value, *reversed(parts)]) if isinstance(node, cst.Name) else ""


def last_name(node: cst.CSTNode | None) -> str:
    """`c` for `c`, `a.b().c` and `a["c"]`."""
    if isinstance(node, cst.Subscript) and isinstance(index := node.slice[0].slice, cst.Index):
        return text_of(index.value)
    if isinstance(node, cst.Attribute):
        return node.attr.value
    return node.value if isinstance(node, cst.Name) else ""


def text_of(node: cst.CSTNode | None) -> str:
    """What stands between a plain string's quotes, or "" for any other expression."""
    return node.raw_value if isinstance(node, cst.SimpleString) and "b" not in node.prefix else ""


def keyword(call: cst.Call, name: str) -> cst.Arg | None:
    return next((each for each in call.args if last_name(each.keyword) == name), None)
