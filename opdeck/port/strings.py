"""Uses that are strings: "cuda", "cuda:0" however it is put together, and "nccl"."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import libcst as cst
from libcst import metadata

from . import flow, rules
from .rules import Kind
from .source import Source, inside, last_name, text_of
from .use import Use, expression, member_call

Index = Callable[[Any], list[cst.BaseExpression]]
"""From a device's name to its index, or to nothing."""

_NCCL = ("torch.distributed.Backend.NCCL", "torch.distributed.distributed_c10d.Backend.NCCL")


def find(source: Source) -> Iterator[Use]:
    uses = [_plain(source, string) for string in source.nodes(cst.SimpleString)]
    uses += [_formatted(source, string) for string in source.nodes(cst.FormattedString)]
    for node in source.nodes(cst.Attribute):
        if node.attr.value == "NCCL" and source.name_of(node) in _NCCL:
            uses.append(_backend(source, node))
    return (use for use in uses if use and not _is_prose(source, use))


def _is_prose(source: Source, use: Use) -> bool:
    is_device = isinstance(use.node, cst.Call) and source.name_of(use.node.func) == "torch.device"
    return not is_device and use.kind is not Kind.TEST and flow.is_printed(source, use.node)


def _plain(source: Source, string: cst.SimpleString) -> Use | None:
    text, parent = text_of(string), source.parent(string)
    if match := re.fullmatch(r"cuda(?::(0|[1-9]\d*))?", text):
        return _device(source, string, lambda _: [cst.Integer(match[1])] if match[1] else [])
    if text == "nccl":
        return _backend(source, string)
    if isinstance(parent, cst.BinaryOperation) and parent.left is string:
        is_joined = text == "cuda:" and isinstance(parent.operator, cst.Add)
        is_filled = text in ("cuda:%d", "cuda:%i", "cuda:%s")
        if (is_joined or is_filled) and not isinstance(parent.right, cst.Tuple):
            return _device(source, parent, lambda name: [_without_str(name.right)])
    call = source.call_of(parent) if last_name(parent) == "format" else None
    if call and text in ("cuda:{}", "cuda:{0}", "cuda:{:d}") and len(call.args) == 1:
        return _device(source, call, lambda name: [name.args[0].value])
    for pattern, advice in rules.STRINGS.items():
        if re.fullmatch(pattern, text):
            return Use(string, advice, "there is no direct equivalent")
    return None


def _without_str(index: cst.BaseExpression) -> cst.BaseExpression:
    if isinstance(index, cst.Call) and last_name(index.func) == "str" and len(index.args) == 1:
        return index.args[0].value
    return index


def _formatted(source: Source, string: cst.FormattedString) -> Use | None:
    match string.parts:
        case [cst.FormattedStringText(value="cuda")]:
            return _device(source, string, lambda _: [])
        case [cst.FormattedStringText(value="cuda:"), cst.FormattedStringExpression()]:
            return _device(source, string, lambda name: [name.parts[1].expression])
    return None


def _device(source: Source, name: cst.BaseExpression, index: Index) -> Use:
    call = source.call_taking(name)
    if call and source.name_of(call.func) == "torch.device" and call.args[0].value is name:
        return _torch_device(source, call, index)

    def as_name(name: cst.BaseExpression) -> cst.BaseExpression:
        return member_call(source, "device_name", *index(name))

    def as_type(_: cst.BaseExpression) -> cst.BaseExpression:
        return expression(source, "{acc}.device_type")

    if test := _test(source, name, as_name if index(name) else as_type):
        return test
    role = flow.role(source, name)
    is_type = not index(name) and role.endswith("device_type")
    use = Use(name, as_type if is_type else as_name, kind=Kind.PLACEMENT)
    function = source.name_of(call.func) if call else ""
    if rules.FIRST_ARGUMENT.get(function) == "device_type" and "mesh" not in function.lower():
        use.kind = Kind.PRECISION
    if _is_beside(source, name, "cpu"):
        return use
    if not _goes_to(source, name, rules.DEVICE_NAME):
        use.needs_review("it may be a key or a label, and not a device")
    elif is_type and not function.startswith("torch.") and not _is_variable(source, name):
        use.needs_review("it may say which device some code is written for")
    return use


def _torch_device(source: Source, call: cst.Call, index: Index) -> Use:
    def rewrite(call: cst.Call) -> cst.Call:
        name, *others = (each.value for each in call.args)
        return member_call(source, "device", *index(name), *others)

    use = _test(source, call, rewrite) or Use(call, rewrite, kind=Kind.PLACEMENT)
    if any(each.star for each in call.args):
        use.needs_review("its arguments are unpacked or unknown")
    return use


def _backend(source: Source, name: cst.BaseExpression) -> Use:
    def rewrite(_: cst.BaseExpression) -> cst.Call:
        return member_call(source, "communication_backend_name")

    if test := _test(source, name, rewrite):
        test.reason = "what it guards may need NCCL"
        return test
    is_backend = _is_beside(source, name, "gloo") or _goes_to(source, name, rules.BACKEND_NAME)
    return Use(name, rewrite, "" if is_backend else "it may be a key or a label, and not a backend")


def _test(
    source: Source, name: cst.BaseExpression, rewrite: Callable[[Any], cst.BaseExpression]
) -> Use | None:
    """`device == name`, `name in device` or `device.startswith(name)`."""
    parent, call = source.parent(name), source.call_taking(name)
    test = source.parent(parent) if isinstance(parent, cst.ComparisonTarget) else parent
    if call and last_name(call.func) == "startswith" and len(call.args) == 1:
        test = call
    elif not isinstance(test, cst.Comparison) or len(test.comparisons) != 1:
        return None

    def rewrite_test(new: cst.Call | cst.Comparison) -> cst.CSTNode:
        if isinstance(new, cst.Call):
            return new.with_changes(args=[new.args[0].with_changes(value=rewrite(name))])
        if parent is test:
            return new.with_changes(left=rewrite(new.left))
        right = new.comparisons[0]
        return new.with_changes(
            comparisons=[right.with_changes(comparator=rewrite(right.comparator))]
        )

    subject = source.code(test).replace(source.code(name), "").lower()
    is_device = re.search(r"dev|\.type\b", subject) and "devices" not in subject
    reason = "" if is_device else "what it is compared with may not be a device"
    use = Use(test, rewrite_test, reason, Kind.TEST)
    if any(flow.is_accelerator(source, each.value) for each in inside(test, cst.Attribute)):
        use.ignore("asking the accelerator is how a portable program keeps code for CUDA")
    return use


def _is_beside(source: Source, name: cst.BaseExpression, other: str) -> bool:
    """Whether it is one arm of a conditional expression whose other arm is `other`."""
    choice = source.parent(name)
    if not isinstance(choice, cst.IfExp) or isinstance(source.parent(choice), cst.Index):
        return False
    return other in (text_of(choice.body), text_of(choice.orelse))


def _goes_to(source: Source, name: cst.BaseExpression, roles: re.Pattern[str]) -> bool:
    """Whether it is put somewhere with such a name, or into a variable that only goes there."""
    holder = source.parent(flow.outermost(source, name))
    annotation = getattr(holder, "annotation", None)
    if annotation and "Literal" in source.code(annotation.annotation):
        return False
    role = flow.role(source, name)
    if roles.fullmatch(role) and not re.search("cuda|nccl", role):  # as in NCCL_BACKEND = "nccl"
        return True
    places = list(flow.destinations(source, name))
    return bool(places) and all(roles.fullmatch(flow.role(source, each)) for each in places)


def _is_variable(source: Source, value: cst.CSTNode) -> bool:
    """Whether it is a plain variable's value, or a parameter's default."""
    value = flow.outermost(source, value)
    if isinstance(source.parent(value), cst.Param):
        return True
    targets = flow.targets_of(source, value)
    in_class = isinstance(source.scope(value), metadata.ClassScope)
    return not in_class and any(isinstance(target, cst.Name) for target in targets)
