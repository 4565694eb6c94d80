"""Uses that are known by a dotted name: `torch.cuda.*`, however it was imported, and libraries."""

import inspect
from collections.abc import Iterator

import libcst as cst

from opdeck.accelerator import Accelerator

from . import flow, rules
from .rules import Kind
from .source import Source, keyword, last_name
from .use import Use, expression, in_parentheses, keyword_argument, with_keywords

_CUDA = "torch.cuda."
_ACTIVITY = "torch.profiler.ProfilerActivity"
_SCALERS = ("torch.GradScaler", "torch.amp.GradScaler", "torch.amp.grad_scaler.GradScaler")
_STORES = (cst.Return, cst.Assign, cst.AnnAssign, cst.DictElement)
_TRUE = cst.Name("True")
_CLASS_MEMBERS = ("Event", "Stream", *rules.TENSOR_TYPES)


def find(source: Source) -> Iterator[Use]:
    yield from _imports(source)
    for node in (*source.nodes(cst.Name), *source.nodes(cst.Attribute)):
        if _is_whole_name(source, node) and (use := _use_of(source, node)):
            if source.is_rebound(node):
                use.needs_review("the name is bound to something else too")
            use.name = node
            yield use


def _is_whole_name(source: Source, node: cst.CSTNode) -> bool:
    parent = source.parent(node)
    if isinstance(parent, cst.Arg):
        return parent.keyword is not node
    binders = (cst.Attribute, cst.ImportAlias, cst.ImportFrom, cst.AsName, cst.NameItem)
    is_bound = getattr(parent, "name", None) is node or isinstance(parent, binders)
    is_assigned = isinstance(parent, cst.AssignTarget) and isinstance(node, cst.Name)
    return not (is_bound or is_assigned)


def _imports(source: Source) -> Iterator[Use]:
    for alias, imported in source.imports:
        name, meaning = source.binding(alias, imported)
        if advice := _longest_match(rules.LIBRARIES, imported):
            yield Use(alias, advice, "this library needs CUDA")
        elif f"{meaning}.".startswith(_CUDA) and not _is_read(source, alias, name):
            yield Use(alias, "delete it", "it is unused here, but may be there for other files")
    for star in source.nodes(cst.ImportStar):
        statement = source.parent(star)
        if source.code(statement).split()[1].startswith(_CUDA.rstrip(".")):
            yield Use(statement, "import the names one by one", "its names cannot be followed")


def _is_read(source: Source, alias: cst.ImportAlias, name: str) -> bool:
    reads = (read for each in source.scope(alias)[name] for read in each.references)
    return any(isinstance(read.node, cst.Name) for read in reads)


def _longest_match(table: dict[str, str], name: str) -> str:
    starts = [start for start in table if f"{name}.".startswith(f"{start}.")]
    return table[max(starts, key=len)] if starts else ""


def _use_of(source: Source, node: cst.BaseExpression) -> Use | None:
    name = source.name_of(node)
    if not name.startswith("torch."):
        return None
    call = source.call_of(node)
    if call and name in _SCALERS:
        return _scaler_with_no_device(source, call)
    if call and name == "torch.random.fork_rng":
        return _fork_rng(source, call)
    if call and name.startswith("torch.optim."):
        return _capturable_optimizer(call)
    short = rules.SUBMODULES.sub("", name).removeprefix(_CUDA) if name.startswith(_CUDA) else ""
    if short in rules.CLASSES and (short not in rules.AMP or _is_type(source, node)):
        return Use(node, lambda _: expression(source, f"{source.torch}.{rules.CLASSES[short]}"))
    if short in rules.AMP:
        return _amp(source, node, short)
    if short in rules.MEMBERS:
        return _member(source, node, short)
    if call and name.endswith(".DataParallel"):
        return Use(node, "DistributedDataParallel", "it spreads a batch over CUDA's devices only")
    if name == f"{_ACTIVITY}.CUDA" and (activities := _both_activities(source, node)):
        supported = f"{source.torch}.profiler.supported_activities()"
        return Use(activities, lambda _: expression(source, supported))
    advice = _longest_match(rules.BY_HAND, name)
    if advice or name.startswith("torch._C._cuda"):
        return Use(node, advice or rules.NO_EQUIVALENT, "the accelerator has no equivalent")
    return None


def _both_activities(source: Source, node: cst.CSTNode) -> cst.List | None:
    """The `activities=[CPU, CUDA]` that `node` stands in."""
    items = source.parent(source.parent(node))
    if not isinstance(items, cst.List) or not source.call_taking(items):
        return None
    names = {source.name_of(each.value) for each in items.elements}
    is_both = names == {f"{_ACTIVITY}.CPU", f"{_ACTIVITY}.CUDA"}
    return items if is_both and flow.role(source, items) == "activities" else None


def _is_type(source: Source, node: cst.CSTNode) -> bool:
    """Whether `node` stands in an annotation, or is what `isinstance` tests for."""
    in_annotation = any(isinstance(each, cst.Annotation) for each in source.ancestors(node))
    return in_annotation or _is_tested_for(source, node)


def _is_tested_for(source: Source, node: cst.CSTNode) -> bool:
    call = source.call_taking(node)
    return call is not None and last_name(call.func) == "isinstance"


def _member(source: Source, node: cst.BaseExpression, short: str) -> Use:
    member, call = rules.MEMBERS[short], source.call_of(node)
    name, reason = member.name, ""
    if call is None:
        if short in ("Event", "Stream") and _is_type(source, node):
            if not _is_tested_for(source, node):
                return Use(node, f"torch.{short}", "not every device's class derives from that")
        else:
            reason = "it is not called here"
        return Use(node, lambda _: expression(source, f"{{acc}}.{name}"), reason)
    if short == "current_device":
        name, reason = _current_device(source, call)
    elif short == "device" and not isinstance(source.parent(call), cst.WithItem):
        reason = "use_device() works in one `with` only"
    elif short in ("Event", "Stream") and any(each.star for each in call.args):
        reason = "its arguments are unpacked or unknown"
    elif short not in _CLASS_MEMBERS and not _takes(name, call):
        reason = f"{name}() may not take these arguments"

    def rewrite(call: cst.Call) -> cst.Call:
        if name == "is_bf16_supported" and not call.args:  # torch's default, which is not ours
            call = call.with_changes(args=[keyword_argument("including_emulation", _TRUE)])
        return call.with_changes(func=expression(source, f"{{acc}}.{name}"))

    use = Use(call, rewrite, reason, member.kind, member.needs)
    if member.needs in rules.WITHOUT_CAPABILITY:
        # `use.needs` is read late, because a test around the call may ask for the capability.
        place = source.parent(call)
        use.replacement = lambda call: _if_supported(source, rewrite(call), use.needs, place)
    return use


def _if_supported(
    source: Source, call: cst.Call, capability: str | None, place: cst.CSTNode
) -> cst.BaseExpression:
    """The call, or on a device that cannot serve it, what torch gives where there is no CUDA."""
    if capability is None:
        return call
    name = last_name(call.func)
    if name == "memory_stats":
        otherwise = "{}"
    else:
        otherwise = "None" if name.startswith(("empty_", "reset_")) else "0"
    test = expression(source, f'{{acc}}.supports("{capability}")')
    choice = cst.IfExp(test, call.with_changes(lpar=(), rpar=()), cst.parse_expression(otherwise))
    stands_free = isinstance(place, (cst.Arg, cst.Assign, cst.Expr, cst.Return))
    return choice if stands_free else in_parentheses(choice)


def _takes(member: str, call: cst.Call) -> bool:
    positional = [each for each in call.args if not each.keyword]
    keywords = {each.keyword.value: each for each in call.args if each.keyword}
    try:
        inspect.signature(getattr(Accelerator, member)).bind(None, *positional, **keywords)
    except TypeError:
        return False
    return not any(each.star for each in positional)


def _current_device(source: Source, call: cst.Call) -> tuple[str, str]:
    """torch takes the index for a device, but not on a CPU. There it must become a name."""
    as_device = as_index = is_unseen = False
    for place in flow.destinations(source, call):
        taker, parent = source.call_taking(place), source.parent(place)
        function = source.name_of(taker.func) if taker else ""
        method = last_name(taker.func) if taker else ""
        if function.startswith(_CUDA) or method == "cuda":
            continue  # these take either
        is_torch = function.startswith("torch.") or method == "to" or method.startswith("new_")
        if is_torch and rules.DEVICE_NAME.fullmatch(flow.role(source, place)):
            as_device = True
        elif isinstance(parent, _STORES) or (
            taker and not is_torch and method not in rules.HARMLESS
        ):
            is_unseen = True
        else:
            as_index = True
    if is_unseen or (as_device and as_index):
        return "current_device", "use current_device_name() where it stands for a device"
    return "current_device_name" if as_device else "current_device", ""


def _amp(source: Source, node: cst.BaseExpression, short: str) -> Use:
    name, device_keyword, old_parameters = rules.AMP[short]
    call = source.call_of(node)
    is_bare_decorator = device_keyword and isinstance(source.parent(node), cst.Decorator)

    def rewrite(old: cst.BaseExpression) -> cst.Call:
        call = old if isinstance(old, cst.Call) else cst.Call(old)
        device, arguments = expression(source, "{acc}.device_type"), list(call.args)
        if device_keyword:
            arguments.append(keyword_argument(device_keyword, device))
        else:
            arguments = [cst.Arg(device), *with_keywords(arguments, old_parameters)]
        call = call.with_changes(func=expression(source, f"{source.torch}.{name}"), args=arguments)
        if name != "autocast" or keyword(call, "dtype"):
            return call
        if (enabled := keyword(call, "enabled")) and last_name(enabled.value) == "False":
            return call
        # The old default. The new one is the device's own, or that of an autocast further out.
        half = keyword_argument("dtype", expression(source, f"{source.torch}.float16"))
        return call.with_changes(args=[arguments[0], half, *arguments[1:]])

    reason = "" if call or is_bare_decorator else "it is not called here"
    if call and name == "autocast" and any(each.star for each in call.args):
        advice = "torch.autocast({acc}.device_type, ...)"
        return Use(call, advice, "its arguments are unpacked or unknown", Kind.PRECISION)
    return Use(call or node, rewrite, reason, Kind.PRECISION)


def _scaler_with_no_device(source: Source, call: cst.Call) -> Use | None:
    """Its default device is "cuda"."""
    if keyword(call, "device") or any(not each.keyword for each in call.args):
        return None

    def rewrite(call: cst.Call) -> cst.Call:
        device = cst.Arg(expression(source, "{acc}.device_type"))
        return call.with_changes(args=[device, *call.args])

    return Use(call, rewrite, kind=Kind.PRECISION)


def _fork_rng(source: Source, call: cst.Call) -> Use | None:
    """Its devices are CUDA's by default. For the CPU, which it always forks, it takes none."""
    if any(each.star for each in call.args) or any(not each.keyword for each in call.args[1:]):
        return None  # its arguments cannot be told apart
    named = call.with_changes(args=with_keywords(call.args, ["devices"]))
    devices, device_type = keyword(named, "devices"), keyword(named, "device_type")
    if device_type and source.code(device_type.value).strip("'\"") != "cuda":
        return None
    if not (devices or device_type) or (devices and source.code(devices.value) in ("[]", "()")):
        return None

    def rewrite(call: cst.Call) -> cst.Call:
        call = call.with_changes(args=with_keywords(call.args, ["devices"]))
        given = keyword(call, "devices")
        value = given.value if given else cst.Name("None")
        value = in_parentheses(value) if isinstance(value, cst.IfExp) else value
        new = {
            "devices": cst.IfExp(expression(source, rules.IS_NOT_CPU), value, cst.List([])),
            "device_type": expression(source, "{acc}.device_type"),
        }
        arguments = [
            each.with_changes(value=new.pop(last_name(each.keyword), each.value))
            for each in call.args
        ]
        arguments += [keyword_argument(*item) for item in new.items()]
        return call.with_changes(args=arguments)

    return Use(call, rewrite)


def _capturable_optimizer(call: cst.Call) -> Use | None:
    switched_on = {last_name(each.keyword) for each in call.args if last_name(each.value) == "True"}
    if "capturable" not in switched_on or "fused" in switched_on:
        return None
    advice = "the same with fused=True, or an optimizer of opdeck.optim"
    return Use(call, advice, "torch refuses capturable=True on a CPU")
