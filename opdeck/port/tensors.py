"""Uses that are known by a method's, an attribute's or a keyword's name."""

import re
from collections.abc import Iterator

import libcst as cst
from libcst import metadata

from . import flow, rules
from .rules import Kind
from .source import Source, dotted, inside, keyword, last_name
from .use import Use, expression, in_parentheses, keyword_argument, member_call, with_keywords

ATTRIBUTES = ("cuda", "is_cuda", "pin_memory", "record_stream")
_NEW_TENSOR = ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros")
_DEVICE = "torch.device"
_CUDA_PARAMETERS = ("device", "non_blocking", "memory_format")


def find(source: Source) -> Iterator[Use]:
    for node in source.nodes(cst.Attribute):
        if use := _attribute(source, node):
            yield use
    for call in source.nodes(cst.Call):
        if rules.OWN_TEST.fullmatch(last_name(call.func)):
            yield Use(call, "{acc}.is_available()", "it is a helper's CUDA check", Kind.TEST)
        for position, argument in enumerate(call.args):
            if use := _argument(source, call, argument, position):
                yield use
    for element in source.nodes(cst.DictElement):
        if _is_whole_model_on_an_index(source, element):
            yield _as_device(source, element.value, "device_name")
    for method in _methods(source, "cuda"):
        yield Use(method.name, "a method to(device)", "its callers must change with it")


def _attribute(source: Source, node: cst.Attribute) -> Use | None:
    name = node.attr.value
    if name in rules.ATTRIBUTES and dotted(node.value) != "self":
        return Use(node, rules.ATTRIBUTES[name], "only CUDA's objects have it")
    if name not in ATTRIBUTES:
        return None
    owner = source.name_of(node.value)
    is_package = owner and "." not in owner  # torch.cuda, tvm.cuda(0)
    if is_package or flow.is_accelerator(source, node.value):
        return None
    use, call = None, source.call_of(node)
    if name == "is_cuda" and not call and not _is_assigned(source, node):
        use = Use(node, lambda n: member_call(source, "on_accelerator", n.value), kind=Kind.TEST)
    elif name == "cuda" and call:
        use = _cuda(source, call)
    elif call and len(call.args) == (0 if name == "pin_memory" else 1) and name != "is_cuda":
        use = Use(call, lambda call: _as_member(source, call))
        if any(each.keyword or each.star for each in call.args):
            use.needs_review("its arguments are unpacked or unknown")
    if use and _may_be_own(source, node):
        use.needs_review(f"this file defines a `{name}` of its own")
    elif use and owner.startswith("torch."):
        use.needs_review("it is called on a class")
    return use


def _is_assigned(source: Source, node: cst.Attribute) -> bool:
    parent = source.parent(node)
    return getattr(parent, "target", None) is node


def _methods(source: Source, name: str) -> list[cst.FunctionDef]:
    named = source.named(cst.FunctionDef, name)
    return [each for each in named if isinstance(source.scope(each), metadata.ClassScope)]


def _may_be_own(source: Source, node: cst.Attribute) -> bool:
    """Whether the attribute may belong to a class of this file, and not to torch's."""
    name = node.attr.value
    methods = _methods(source, name)
    flags = source.named(cst.Attribute, name) if name == "is_cuda" else []
    if not (methods or any(_is_assigned(source, flag) for flag in flags)):
        return False
    is_inside = not set(methods).isdisjoint(source.ancestors(node))
    return is_inside or not _is_made_by_torch(source, node.value)


def _is_made_by_torch(source: Source, node: cst.BaseExpression) -> bool:
    values = flow.values_of(source, node)
    names = [source.name_of(each.func) if isinstance(each, cst.Call) else "" for each in values]
    return all(name.startswith("torch.") and name != "torch.load" for name in names)


def _cuda(source: Source, call: cst.Call) -> Use:
    if any(each.star for each in call.args):
        return Use(call, ".to({acc}.device(index), ...)", "its arguments are unpacked or unknown")

    given = [last_name(each.keyword) for each in with_keywords(call.args, _CUDA_PARAMETERS)]
    if len(set(given)) < len(given) or not set(given) <= set(_CUDA_PARAMETERS):
        return Use(call, "its class's way to any device", "torch's `cuda` takes other arguments")

    moved = cst.ensure_type(call.func, cst.Attribute).value
    is_storage = last_name(getattr(moved, "func", moved)).endswith("storage")

    def rewrite(call: cst.Call) -> cst.Call:
        arguments = list(call.args)
        if not arguments or not (arguments[0].keyword is None or keyword(call, "device")):
            arguments.insert(0, cst.Arg(member_call(source, "device")))
        else:
            index = keyword(call, "device") or arguments[0]
            device = member_call(source, "device", index.value)
            arguments[arguments.index(index)] = index.with_changes(value=device)
        first = 0 if is_storage else 1  # a storage's `to` takes its device as a keyword
        arguments[first:] = with_keywords(arguments[first:], _CUDA_PARAMETERS[first:])
        return call.with_changes(func=call.func.with_changes(attr=cst.Name("to")), args=arguments)

    use = Use(call, rewrite, kind=Kind.PLACEMENT)
    if source.project.class_with_cuda and not _is_made_by_torch(source, moved):
        use.needs_review(f"{source.project.class_with_cuda} has a method `cuda` but no `to`")
    return use


def _as_member(source: Source, call: cst.Call) -> cst.Call:
    method = cst.ensure_type(call.func, cst.Attribute)
    member = member_call(source, method.attr.value, method.value)
    return call.with_changes(func=member.func, args=[*member.args, *call.args])


def _argument(source: Source, call: cst.Call, argument: cst.Arg, position: int) -> Use | None:
    name, value = last_name(argument.keyword), argument.value
    if name == "pin_memory" and last_name(value) == "True":
        if _is_plain_factory(source, call):
            return Use(call, lambda call: _pinned_afterwards(source, call))
        return Use(argument, lambda a: a.with_changes(value=expression(source, rules.CAN_PIN)))
    function, is_first = source.name_of(call.func), position == 0 and not (name or argument.star)
    takes_device = last_name(call.func) == "to" or (
        function.startswith("torch.") and "cuda" not in function
    )
    if takes_device and (
        name == "device" or (is_first and (last_name(call.func) == "to" or function == _DEVICE))
    ):
        return _index(source, value)
    if name in ("device_id", "device_ids", "output_device"):
        condition = rules.DEVICE_KEYWORDS.get((function.rpartition(".")[2], name))
        if condition and function.startswith("torch.") and not _may_be_none(source, value):
            return Use(argument, lambda a: _given_only_if(source, a, condition))
    return None


def _is_plain_factory(source: Source, call: cst.Call) -> bool:
    """Whether it makes a tensor that a pinned copy can stand for."""
    is_factory = re.fullmatch(r"torch\.[a-z_]+", source.name_of(call.func)) or (
        isinstance(call.func, cst.Attribute) and call.func.attr.value in _NEW_TENSOR
    )
    is_special = any(keyword(call, name) for name in ("out", "requires_grad"))
    is_unseen = any(each.star == "**" for each in call.args)
    has_layout = last_name(call.func).startswith(("empty_strided", "sparse"))
    return bool(is_factory) and not (is_special or is_unseen or has_layout)


def _pinned_afterwards(source: Source, call: cst.Call) -> cst.Call:
    """torch's factories cannot pin for every device that has pinned memory."""
    kept = [each for each in call.args if last_name(each.keyword) != "pin_memory"]
    if kept:
        kept[-1] = kept[-1].with_changes(
            comma=call.args[-1].comma, whitespace_after_arg=call.args[-1].whitespace_after_arg
        )
    pinned = member_call(source, "pin_memory", call.with_changes(args=kept, lpar=(), rpar=()))
    if last_name(call.func) in ("empty", "new_empty") and not keyword(call, "memory_format"):
        no_copy = keyword_argument("make_copy", cst.Name("False"))
        return pinned.with_changes(args=[*pinned.args, no_copy])
    return pinned


def _index(source: Source, value: cst.BaseExpression) -> Use | None:
    """A bare index means a device of `torch.accelerator`, which never is the CPU."""
    if not any(name.partition(".")[0] == "torch" for _, name in source.imports):
        return None
    name = last_name(value) if dotted(value) else ""
    is_rank = rules.RANK_NAME.fullmatch(name)
    if not (is_rank or rules.INDEX_NAME.fullmatch(name) or isinstance(value, cst.Integer)):
        return None
    use, values = _as_device(source, value), _stored_in(source, value)
    if any(inside(each, cst.SimpleString) and not _is_number(each) for each in values):
        use.needs_review("it may be a device's name, and not an index")
    elif not (is_rank or all(map(_is_number, values))):
        use.needs_review("it may not be an index")
    return use


def _is_whole_model_on_an_index(source: Source, element: cst.DictElement) -> bool:
    """As in `device_map={"": 0}`."""
    is_whole = isinstance(element.key, cst.SimpleString) and not element.key.raw_value
    is_index = _is_number(element.value)
    return is_whole and is_index and flow.role(source, element.value) == "device_map"


def _as_device(source: Source, index: cst.BaseExpression, member: str = "device") -> Use:
    return Use(index, lambda index: member_call(source, member, index), kind=Kind.PLACEMENT)


def _stored_in(source: Source, value: cst.BaseExpression) -> list[cst.BaseExpression]:
    """What this file assigns to a variable or to an attribute."""
    if not isinstance(value, cst.Attribute):
        return flow.values_of(source, value)
    alike = source.named(cst.Attribute, value.attr.value)
    places = [source.parent(each) for each in alike if dotted(each) == dotted(value)]
    statements = [source.parent(each) for each in places if isinstance(each, cst.AssignTarget)]
    return [cst.ensure_type(each, cst.Assign).value for each in statements] or [value]


def _is_number(value: cst.BaseExpression) -> bool:
    if isinstance(value, cst.BinaryOperation):
        return _is_number(value.left)
    if isinstance(value, cst.Call):
        return last_name(value.func) in ("int", "get_rank")
    is_rank = dotted(value) and rules.RANK_NAME.fullmatch(last_name(value))
    return bool(is_rank) or isinstance(value, cst.Integer)


def _may_be_none(source: Source, value: cst.BaseExpression) -> bool:
    """Whether the program already passes None for other devices."""
    values = flow.values_of(source, value)
    choices = [each for each in values if isinstance(each, cst.IfExp)]
    arms = [arm for each in choices for arm in (each.body, each.orelse)]
    return "None" in map(last_name, [*values, *arms])


def _given_only_if(source: Source, argument: cst.Arg, condition: str) -> cst.Arg:
    value = argument.value
    value = in_parentheses(value) if isinstance(value, cst.IfExp) else value
    choice = cst.IfExp(expression(source, condition), value, cst.Name("None"))
    return argument.with_changes(value=choice)
