"""Decides which tests for CUDA are rewritten.

A rewritten test is true on every device, the CPU too. So it is rewritten only if all that it
guards is known to run anywhere, and nothing that the other branch set up is lost.
"""

import sys
from collections.abc import Iterable

import libcst as cst

from . import flow, rules
from .guards import Branches, Guard, guard_of, statements
from .rules import Kind
from .source import Source, dotted, inside, last_name, text_of
from .use import Rewrite, Use, by_ancestor, expression, in_parentheses

_PORTABLE_PACKAGES = {"torch", "torchvision", "numpy", "opdeck", *sys.stdlib_module_names}
_FUNCTIONS_OF_DEVICES = ("torch.device", "torch.set_default_device")


def decide(source: Source, uses: list[Use]) -> None:
    """Gives a reason to each test that must stay, and to the uses that it guards."""
    _Conditions(source, uses).decide()


class _Conditions:
    def __init__(self, source: Source, uses: list[Use]) -> None:
        self.source = source
        self.uses = uses
        self.use_at = {use.node: use for use in uses}
        self.uses_under = by_ancestor(source, uses)
        # What the tests that stay decide, and so happens only with CUDA.
        self.is_placement_held = False
        self.held_names: set[str] = set()
        self.guards = {
            use: guard_of(source, use.node, is_count=self._asks(use, "device_count"))
            for use in uses
            if use.kind is Kind.TEST
        }

    def _asks(self, use: Use, function: str) -> bool:
        return use.name is not None and self.source.name_of(use.name) == f"torch.cuda.{function}"

    def _uses_in(self, nodes: Iterable[cst.CSTNode]) -> list[Use]:
        return [use for node in nodes for use in self.uses_under.get(node, ())]

    def _guarded(self, test: Use) -> list[cst.CSTNode]:
        return [node for each in self.guards[test].branches for node in each.with_cuda]

    def decide(self) -> None:
        held: set[Use] = set()
        while True:  # a test that stays holds its branch, which may make another one stay
            for test, guard in self.guards.items():
                if test.is_safe:
                    test.leave(self._objection(test, guard))
            staying = [test for test in self.guards if not test.is_safe and test not in held]
            if not staying:
                break
            for test in staying:
                self._hold(test)
            held.update(staying)
        for test in self.guards:
            if test.is_safe:
                self._choose_wording(test)

    def _hold(self, test: Use) -> None:
        guarded = self._guarded(test)
        for use in self._uses_in(guarded):
            use.leave("the test for CUDA that guards it stays")
            use.is_listed &= test.is_listed
        self.is_placement_held |= self._places(guarded)
        self.held_names |= self._set_by(guarded)

    # Whether a test can be rewritten

    def _objection(self, test: Use, guard: Guard) -> str:
        if guard.escapes and not self._asks_for_pinning(test):
            return "it would be true on a CPU too, and the answer is used out of sight"
        if not all(self._runs_anywhere(each) for each in guard.branches):
            return "it would be true on a CPU too, and what it guards may need CUDA"
        if not all(self._needs_no_cuda(test, rest) for rest in guard.refusals):
            return "the code after it may need CUDA"
        guarded = self._guarded(test)
        if self._needs(test) and (self._places(guarded) or not self._can_add_condition(test)):
            return f'what it guards needs supports("{self._needs(test)[0]}")'
        if self.is_placement_held and self._places(guarded):
            return "another test that decides where tensors live stays"
        if not self.held_names.isdisjoint(_names_in(guarded)):
            return "it reads what is set under another test, which stays"
        return ""

    def _set_by(self, branch: list[cst.CSTNode]) -> set[str]:
        """What its statements assign to, or what takes its value if it is an expression."""
        values = (flow.outermost(self.source, node) for node in branch)
        targets = (target for value in values for target in flow.targets_of(self.source, value))
        return _assigned(branch) | set(filter(None, map(dotted, targets)))

    def _asks_for_pinning(self, test: Use) -> bool:
        return (
            self._asks(test, "is_available") and flow.role(self.source, test.node) == "pin_memory"
        )

    def _needs(self, test: Use) -> list[str]:
        return sorted({use.needs for use in self._uses_in(self._guarded(test)) if use.needs})

    def _can_add_condition(self, test: Use) -> bool:
        """Whether `test and supports(...)` reads as the test did."""
        node = test.node
        is_equal = not isinstance(node, cst.Comparison) or isinstance(
            node.comparisons[0].operator, (cst.Equal, cst.In)
        )
        is_other_question = test.name is not None and not self._asks(test, "is_available")
        return self.guards[test].is_direct and is_equal and not is_other_question

    def _places(self, nodes: list[cst.CSTNode]) -> bool:
        moves = (
            call
            for node in nodes
            for call in inside(node, cst.Call)
            if last_name(call.func) == "to"
        )
        return any(use.kind is Kind.PLACEMENT for use in self._uses_in(nodes)) or any(moves)

    def _runs_anywhere(self, branches: Branches) -> bool:
        both = [*branches.with_cuda, *branches.without]
        if any(not use.is_safe or use.kind is Kind.PRECISION for use in self._uses_in(both)):
            return False
        if not any(self._is_about_the_device(node) for node in both):
            return False
        assigned = _assigned(branches.with_cuda)
        return all(self._is_plumbing(node) for node in branches.with_cuda) and all(
            self._is_fallback(node, assigned) for node in branches.without
        )

    def _is_about_the_device(self, node: cst.CSTNode) -> bool:
        if isinstance(node, cst.Tuple):
            return all(self._is_about_the_device(each.value) for each in node.elements)
        return node in self.uses_under or any(
            self._is_device_call(call) for call in inside(node, cst.Call)
        )

    def _is_device_call(self, call: cst.Call) -> bool:
        name, source = last_name(call.func), self.source
        if name == "to":  # to a device alone: a dtype under the test is a choice made for CUDA
            values = [each.value for each in call.args if last_name(each.keyword) != "non_blocking"]
            return len(values) == 1 and (
                values[0] in self.uses_under
                or bool(rules.DEVICE_NAME.fullmatch(last_name(values[0])))
            )
        is_member = isinstance(call.func, cst.Attribute) and flow.is_accelerator(
            source, call.func.value
        )
        is_known = name == "cpu" or name in rules.STREAM_METHODS
        return is_member or (is_known and not source.name_of(call.func))

    def _calls_are_known(self, node: cst.CSTNode) -> bool:
        return all(
            call in self.use_at
            or self._is_device_call(call)
            or flow.is_accelerator(self.source, call)
            or last_name(call.func) in rules.HARMLESS
            or self.source.name_of(call.func) in _FUNCTIONS_OF_DEVICES
            for call in inside(node, cst.Call)
        )

    def _is_plumbing(self, node: cst.CSTNode) -> bool:
        """Whether it only moves, waits, seeds, measures or prints."""
        if isinstance(node, (cst.If, cst.For, cst.With)):
            heads = node.items if isinstance(node, cst.With) else [_head(node)]
            body = [*statements(node.body), *statements(getattr(node, "orelse", None))]
            return all(map(self._calls_are_known, heads)) and all(map(self._is_plumbing, body))
        if isinstance(node, (cst.Expr, cst.Pass)):
            return self._calls_are_known(node)
        if isinstance(node, (cst.Assign, cst.AnnAssign, cst.AugAssign, cst.Return)):
            is_switch = any(name.startswith("torch.backends.") for name in self._targets(node))
            return is_switch or node.value is None or self._is_plumbing(node.value)
        if isinstance(node, cst.BaseExpression):
            return self._calls_are_known(node) and self._is_about_the_device(node)
        return False

    def _targets(self, node: cst.CSTNode) -> list[str]:
        targets = node.targets if isinstance(node, cst.Assign) else []
        return [self.source.name_of(each.target) for each in targets]

    def _is_fallback(self, node: cst.CSTNode, assigned: set[str]) -> bool:
        """Whether nothing is lost when the branch for CUDA runs in its place."""
        if isinstance(node, cst.If):
            body = [*statements(node.body), *statements(node.orelse)]
            return all(self._is_fallback(each, assigned) for each in body)
        if isinstance(node, (cst.Assign, cst.AnnAssign)) and node not in self.uses_under:
            return self._calls_are_known(node) and _assigned([node]) <= assigned
        kinds = (cst.Assign, cst.AnnAssign, cst.Expr, cst.Pass, cst.Return, cst.BaseExpression)
        return isinstance(node, kinds) and self._calls_are_known(node)

    def _needs_no_cuda(self, test: Use, rest: list[cst.CSTNode]) -> bool:
        """Whether a refusal to go on without CUDA protects nothing."""
        source = self.source
        around = {type(each) for each in source.ancestors(test.node)}
        if cst.Try in around:
            return False
        guarded = set(self._uses_in(node for each in self.guards for node in self._guarded(each)))
        unguarded = {use for use in self.uses if use.kind is not Kind.TEST} - guarded
        if cst.FunctionDef in around and unguarded.isdisjoint(self._uses_in(rest)):
            return False  # it refuses on behalf of the function's callers
        if not all(use.is_safe or isinstance(use.node, cst.BaseString) for use in unguarded):
            return False
        if any(rules.KERNEL_IMPORT.search(name) for _, name in source.imports):
            return False
        if test.name is not None:  # asked of the machine, and not of one tensor
            return True
        return not any(
            self._may_be_kernel(call) for node in rest for call in inside(node, cst.Call)
        )

    def _may_be_kernel(self, call: cst.Call) -> bool:
        name = self.source.name_of(call.func)
        if name:
            return name.startswith("torch.ops.") or name.partition(".")[0] not in _PORTABLE_PACKAGES
        if call in self.use_at or isinstance(call.func, cst.Name) or self._is_device_call(call):
            return False
        method = last_name(call.func)
        takes_variable = any(dotted(each.value) for each in call.args)
        return method == "data_ptr" or (takes_variable and method not in rules.HARMLESS)

    # How it is rewritten

    def _choose_wording(self, test: Use) -> None:
        source, rewrite = self.source, test.replacement
        assert callable(rewrite)
        choice, is_available = source.parent(test.node), self._asks(test, "is_available")
        if self._asks_for_pinning(test):
            test.replacement = lambda _: expression(source, rules.CAN_PIN)
        elif needs := self._needs(test):
            test.replacement = self._with_capabilities(test, rewrite, needs)
        elif is_available and isinstance(choice, cst.IfExp) and self._falls_to_cpu(choice):
            # The accelerator is the CPU where there is nothing else, so no choice is left.
            test.node, test.replacement = choice, lambda choice: choice.body
            self.use_at[choice.body].is_listed = False

    def _with_capabilities(self, test: Use, rewrite: Rewrite, needs: list[str]) -> Rewrite:
        source, is_implied = self.source, self._asks(test, "is_available")
        is_whole = isinstance(source.parent(test.node), (cst.If, cst.IfExp))

        def rewrite_with_capabilities(node: cst.BaseExpression) -> cst.CSTNode:
            terms = [expression(source, f'{{acc}}.supports("{name}")') for name in needs]
            whole = terms.pop(0) if is_implied else rewrite(node)
            assert isinstance(whole, cst.BaseExpression)
            for term in terms:
                whole = cst.BooleanOperation(whole, cst.And(), term)
            return whole if is_whole or not terms else in_parentheses(whole)

        return rewrite_with_capabilities

    def _falls_to_cpu(self, choice: cst.IfExp) -> bool:
        # A program that hides the GPUs after the accelerator was chosen still needs the choice.
        hides_devices = any(text_of(use.node) == "CUDA_VISIBLE_DEVICES" for use in self.uses)
        is_fallback = text_of(self._bare_name(choice.orelse)) in ("cpu", "gloo")
        is_name = isinstance(self._bare_name(choice.body), cst.BaseString)
        is_needed = hides_devices or inside(choice, cst.Comment)
        return is_fallback and is_name and choice.body in self.use_at and not is_needed

    def _bare_name(self, node: cst.BaseExpression) -> cst.BaseExpression:
        """`name` for `torch.device(name)`."""
        if isinstance(node, cst.Call) and self.source.name_of(node.func) == "torch.device":
            return node.args[0].value if node.args else node
        return node


def _head(statement: cst.If | cst.For) -> cst.BaseExpression:
    return statement.test if isinstance(statement, cst.If) else statement.iter


def _names_in(nodes: list[cst.CSTNode]) -> set[str]:
    names = (
        name for node in nodes for kind in (cst.Name, cst.Attribute) for name in inside(node, kind)
    )
    return set(map(dotted, names))


def _assigned(nodes: list[cst.CSTNode]) -> set[str]:
    """The variables, attributes and items that the code assigns to."""
    pending: list[cst.BaseExpression] = []
    for node in nodes:
        pending += [each.target for each in inside(node, cst.AssignTarget)]
        pending += [each.target for each in inside(node, cst.AnnAssign)]
    names = set()
    while pending:
        target = pending.pop()
        if isinstance(target, (cst.Tuple, cst.List)):
            pending += [each.value for each in target.elements]
        else:
            names.add(cst.Module([]).code_for_node(target))
    return names
