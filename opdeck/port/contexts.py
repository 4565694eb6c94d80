"""Places in which no use is safe to rewrite, whatever it is."""

import libcst as cst

from .source import Source, inside, last_name
from .use import Use

_COMPILERS = ("torch.jit.script", "torch.jit.script_method", "torch.jit.export", "triton.jit")
_WHAT_CUDA_RAISES = {"AssertionError", "BaseException", "Exception", "RuntimeError"}


def reason_to_keep(source: Source, use: Use) -> str:
    """Why the use cannot be rewritten where it stands, or "" if it can."""
    node = use.node
    for outer in source.ancestors(use.node):
        if isinstance(outer, cst.FunctionDef) and node is outer.body:
            if outer.name.value == "cuda":
                return "a method of this name is there for CUDA"
            if _is_scripted(source, outer):
                return "TorchScript and Triton cannot compile a call of opdeck"
        elif isinstance(outer, cst.Try) and node is outer.body and _is_probe(outer):
            return "the `try` may be there to find out whether there is CUDA"
        elif isinstance(outer, cst.FormattedStringExpression) and outer.equal:
            return "the f-string prints this code"
        elif isinstance(outer, (cst.Annotation, cst.MatchValue)) and use.name is None:
            return "a call is not allowed here"
        node = outer
    assert callable(use.replacement)
    new = use.replacement(use.node)
    if _comments(new) < _comments(use.node):
        return "a comment inside it would be lost"
    return ""


def _comments(node: cst.CSTNode) -> int:
    """Counts the comments, except those in its parentheses, which are kept anyway."""
    if isinstance(node, cst.BaseExpression):
        node = node.with_changes(lpar=(), rpar=())
    return len(inside(node, cst.Comment))


def _is_scripted(source: Source, function: cst.FunctionDef) -> bool:
    if any(source.name_of(each.decorator) in _COMPILERS for each in function.decorators):
        return True
    names = source.named(cst.Attribute, "script")
    calls = [source.call_of(each) for each in names if source.name_of(each) in _COMPILERS]
    scripted = [last_name(call.args[0].value) for call in calls if call and call.args]
    return bool(scripted) and function.name.value in ("forward", *scripted)


def _is_probe(attempt: cst.Try) -> bool:
    """Whether it is a short `try` that swallows the error which a missing GPU raises."""
    lines = attempt.body.body
    if len(lines) > 3 or any(isinstance(line, cst.BaseCompoundStatement) for line in lines):
        return False
    for handler in attempt.handlers:
        caught = inside(handler.type, cst.Name) if handler.type else None
        is_broad = caught is None or not _WHAT_CUDA_RAISES.isdisjoint(map(last_name, caught))
        if is_broad and not inside(handler.body, cst.Raise):
            return True
    return False
