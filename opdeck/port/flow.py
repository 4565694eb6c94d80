"""Where a value goes: into which parameter, variable or key, and on from there."""

from collections.abc import Iterator

import libcst as cst

from . import rules
from .source import Source, keyword, last_name, text_of

_WITH_DEFAULT = ("get", "getattr", "getenv", "pop", "setdefault")


def targets_of(source: Source, value: cst.CSTNode) -> list[cst.BaseExpression]:
    """What `value` is assigned to, also as one item in `a, b = x, y`."""
    parent = source.parent(value)
    if isinstance(parent, cst.Assign):
        return [each.target for each in parent.targets]
    if isinstance(parent, cst.AnnAssign) and parent.value is value:
        return [parent.target]
    if isinstance(parent, cst.Element) and isinstance(items := source.parent(parent), cst.Tuple):
        return [
            target.elements[items.elements.index(parent)].value
            for target in targets_of(source, items)
            if isinstance(target, cst.Tuple) and len(target.elements) == len(items.elements)
        ]
    return []


def values_of(source: Source, node: cst.BaseExpression) -> list[cst.BaseExpression]:
    """What a variable is assigned. It stands for itself where that cannot be seen."""
    if not isinstance(node, cst.Name):
        return [node]
    targets = [getattr(each, "node", node) for each in source.scope(node)[node.value]]
    return [_assigned_to(source, target) or node for target in targets] or [node]


def _assigned_to(source: Source, target: cst.CSTNode) -> cst.BaseExpression | None:
    statement = next((a for a in source.ancestors(target) if isinstance(a, cst.Assign)), None)
    if statement is None:
        return None
    whole = statement.value
    values = [whole, *(item.value for item in getattr(whole, "elements", ()))]
    return next((value for value in values if target in targets_of(source, value)), None)


def is_accelerator(source: Source, node: cst.BaseExpression) -> bool:
    """Whether it is opdeck's or DeepSpeed's accelerator, or a variable that holds one."""
    functions = [getattr(value, "func", value) for value in values_of(source, node)]
    return all(source.name_of(function).endswith(".get_accelerator") for function in functions)


def outermost(source: Source, value: cst.CSTNode) -> cst.CSTNode:
    """The largest expression that may evaluate to `value`: `a or value`, `d.get(key, value)`."""
    while True:
        parent, call = source.parent(value), source.call_taking(value)
        is_arm = isinstance(parent, cst.IfExp) and parent.test is not value
        if is_arm or (isinstance(parent, cst.BooleanOperation) and parent.right is value):
            value = parent
        elif call and _is_fallback(call, value):
            value = call
        else:
            return value


def _is_fallback(call: cst.Call, value: cst.CSTNode) -> bool:
    name = last_name(call.func)
    if name in ("field", "Field"):
        return (default := keyword(call, "default")) is not None and default.value is value
    position = 2 if name == "getattr" else 1
    return name in _WITH_DEFAULT and [each.value for each in call.args[position:]] == [value]


def destinations(source: Source, value: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """The expressions in which `value` is finally used, followed through variables."""
    pending, seen = [value], set()
    while pending:
        node = outermost(source, pending.pop())
        if node in seen:
            continue
        seen.add(node)
        targets = targets_of(source, node)
        if targets and all(isinstance(target, cst.Name) for target in targets):
            pending += [read for target in targets for read in source.reads(target)]
        else:
            yield node


def role(source: Source, value: cst.CSTNode) -> str:
    """The name, in lower case, of the parameter, variable, key or function that takes `value`."""
    value = outermost(source, value)
    parent, name = source.parent(value), ""
    if call := source.call_taking(value):
        name = _parameter(source, call, value)
    elif targets := targets_of(source, value):
        name = last_name(targets[0])
    elif isinstance(parent, cst.Param):
        name = parent.name.value
    elif isinstance(parent, cst.DictElement) and parent.value is value:
        of_dict = role(source, source.parent(parent))
        name = of_dict if of_dict in ("device_map", "map_location") else text_of(parent.key)
    elif isinstance(parent, cst.Return):
        functions = (a for a in source.ancestors(parent) if isinstance(a, cst.FunctionDef))
        name = next((function.name.value for function in functions), "")
    return name.lower()


def _parameter(source: Source, call: cst.Call, value: cst.CSTNode) -> str:
    position, argument = next(each for each in enumerate(call.args) if each[1].value is value)
    function, name = source.name_of(call.func), last_name(argument.keyword)
    if name == "default":  # of a command's option
        options = [text_of(each.value) for each in call.args if not each.keyword]
        is_free = keyword(call, "choices") is None and "Choice" not in source.code(call)
        return max(options, key=len, default="").strip("-").replace("-", "_") if is_free else ""
    if name or argument.star:
        return name
    if (function, position) == ("torch.load", 1):
        return "map_location"
    if position == 0 and (last_name(call.func) == "to" or function.startswith("torch.cuda.")):
        return "device"
    return rules.FIRST_ARGUMENT.get(function, "") if position == 0 else ""


def is_printed(source: Source, value: cst.CSTNode) -> bool:
    """Whether `value` is only text for a person: a docstring, a message, an option's help."""
    parent, call = source.parent(value), source.call_taking(value)
    if call is None:
        is_message = isinstance(parent, cst.Assert) and parent.msg is value
        return is_message or isinstance(parent, (cst.Expr, cst.ConcatenatedString))
    is_raised = isinstance(source.parent(call), cst.Raise)
    is_label = role(source, value) in ("desc", "description", "help", "label", "reason")
    return is_raised or is_label or last_name(call.func) in rules.PRINTING
