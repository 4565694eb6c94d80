"""Decides which CUDA checks (called tests here) are rewritten, and how.

A test is rewritten only if all the code that it guards is known to run on other devices, and
nothing that the other branch set up is lost. The new test is true on every device, or on every
device but the CPU.
"""

import sys
from collections.abc import Iterable

import libcst as cst

from . import flow, rules
from .branches import Reach, assigned, is_ddp, is_device_call, prints, reach
from .guards import Guard, guard_of
from .rules import Kind
from .source import Source, dotted, inside, last_name, text_of
from .use import Rewrite, Use, by_ancestor, expression, in_parentheses

_LOGIC = (cst.BooleanOperation, cst.UnaryOperation)
_PORTABLE_PACKAGES = {"torch", "torchvision", "numpy", "opdeck", *sys.stdlib_module_names}


def decide(source: Source, uses: list[Use]) -> None:
    """Gives a reason to each test that must stay, and to the uses that it guards."""
    _Conditions(source, uses).decide()


class _Conditions:
    def __init__(self, source: Source, uses: list[Use]) -> None:
        self.source = source
        self.uses = uses
        self.use_at = {use.node: use for use in uses}
        self.uses_under = by_ancestor(source, uses)
        # A program that hides the GPUs after the accelerator was chosen must still ask for them.
        self.hides_devices = any(text_of(use.node) == "CUDA_VISIBLE_DEVICES" for use in uses)
        # The unchanged tests that decide where tensors live, and under which each name is set.
        self.placing_test: Use | None = None
        self.tests_by_name: dict[str, Use] = {}
        # The tests that will be false on a CPU, and the names that are set under them.
        self.not_for_cpu: set[Use] = set()
        self.names_not_for_cpu: set[str] = set()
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

    def _line(self, use: Use) -> int:
        return self.source.span(use.node).start.line

    def decide(self) -> None:
        for test, guard in self.guards.items():
            if test.is_safe and self._is_only_printed(test, guard):
                test.ignore("it reports on CUDA, and is correct on any device")
        kept = {test for test in self.guards if not test.is_safe}
        for test in sorted(kept, key=self._line):
            self._keep_guarded_uses(test)
        while True:  # what is decided of one test may change what another one can become
            before = self._progress()
            for test, guard in self.guards.items():
                if test.is_safe:
                    test.needs_review(self._reason_to_keep(test, guard))
            for test in self.guards:
                if not test.is_safe and test not in kept:
                    self._keep_guarded_uses(test)
                    kept.add(test)
            self._keep_precision_whole()
            if self._progress() == before:
                break
        for test in self.guards:
            if test.is_safe:
                self._choose_replacement(test)

    def _progress(self) -> tuple[int, int]:
        return sum(not use.is_safe for use in self.uses), len(self.not_for_cpu)

    def _is_only_printed(self, test: Use, guard: Guard) -> bool:
        if guard.branches or guard.after_exits or not self._asks(test, "is_available"):
            return False
        return bool(guard.escapes) and all(self._is_printed(each) for each in guard.escapes)

    def _is_printed(self, answer: cst.CSTNode) -> bool:
        if isinstance(field := self.source.parent(answer), cst.FormattedStringExpression):
            answer = self.source.parent(field)
        call = self.source.call_taking(answer)
        if call and last_name(call.func) == "format":
            call = self.source.call_taking(call)
        # What `write` and `log` are given may be read back by a program.
        return call is not None and last_name(call.func) in rules.PRINTING - {"write", "log"}

    def _keep_guarded_uses(self, test: Use) -> None:
        guarded = self._guarded(test)
        for use in self._uses_in(guarded):
            use.needs_review(f"the check on line {self._line(test)} guards it: start there")
            use.is_listed &= test.is_listed
        if self._places(guarded):
            self.placing_test = self.placing_test or test
        self.tests_by_name |= dict.fromkeys(self._set_by(guarded), test)

    def _keep_precision_whole(self) -> None:
        """Autocast and loss scaling are ported together, or training would silently go wrong."""
        mixed = [use for use in self.uses if use.kind is Kind.PRECISION]
        staying = [use for use in mixed if not use.is_safe and use.is_listed]
        staying += [use for use in self.uses if not use.is_safe and self._decides_scaling(use)]
        if staying:
            line = min(map(self._line, staying))
            for use in mixed:
                use.needs_review(f"mixed precision is ported as a whole: start on line {line}")

    def _decides_scaling(self, use: Use) -> bool:
        """Whether it is a scaler, or a test that enables one or guards its step."""
        calls = [use.node, self.source.call_taking(use.node)]
        if use in self.guards:
            calls += map(self.source.call_taking, self.guards[use].escapes)
            calls += [call for node in self._guarded(use) for call in inside(node, cst.Call)]
        functions = [call.func for call in calls if isinstance(call, cst.Call)]
        names = {self.source.name_of(each) or last_name(each) for each in functions}
        return any(name.endswith(".GradScaler") or name in ("scale", "unscale_") for name in names)

    # Whether a test can be rewritten

    def _reason_to_keep(self, test: Use, guard: Guard) -> str:
        """Why it must stay, or "". Notes a test that has to stay false on a CPU."""
        if self._asks_for_pinning(test):
            return ""
        if unseen := [each for each in guard.escapes if not self._is_harmless_option(each)]:
            line = min(self.source.span(each).start.line for each in unseen)
            if all(flow.targets_of(self.source, each) for each in unseen):
                return f"other files may read what line {line} stores, and need CUDA for it"
            return f"line {line} passes the result to code that may need CUDA"
        guarded = self._guarded(test)
        reaches = [reach(self.source, self.uses_under, each) for each in guard.branches]
        if guard.escapes or not self.names_not_for_cpu.isdisjoint(_names_in(guarded)):
            reaches.append(Reach.ACCELERATORS)
        narrowest = min(reaches, default=Reach.ANY)
        if narrowest is Reach.CUDA or (
            narrowest is Reach.ACCELERATORS and not self._can_exclude_cpu(test)
        ):
            return "what it guards may need CUDA"
        if not all(self._needs_no_cuda(test, rest) for rest in guard.after_exits):
            return "the code after it may need CUDA"
        essential = [name for name in self._needs(test) if name not in rules.WITHOUT_CAPABILITY]
        if essential and not self._can_ask_for_needs(test):
            return f'what it guards needs supports("{essential[0]}")'
        if self.placing_test and self._places(guarded):
            line = self._line(self.placing_test)
            return f"the check on line {line} also decides where tensors live: start there"
        if names := sorted(self.tests_by_name.keys() & _names_in(guarded)):
            line = self._line(self.tests_by_name[names[0]])
            return f"`{names[0]}` is set under the check on line {line}: start there"
        if narrowest is Reach.ACCELERATORS:
            self.not_for_cpu.add(test)
            self.names_not_for_cpu |= self._set_by(guarded)
        return ""

    def _is_harmless_option(self, answer: cst.CSTNode) -> bool:
        """Whether the result goes to an option that any accelerator may turn on."""
        call, role = self.source.call_taking(answer), flow.role(self.source, answer)
        if call is None:
            return self._is_printed(answer)
        function = self.source.name_of(call.func)
        if function.startswith("torch.") and function.endswith((".GradScaler", ".autocast")):
            return True
        is_loader_option = last_name(call.func).endswith("Loader") and role in rules.LOADER_OPTIONS
        return is_loader_option or role == "non_blocking" or self._is_printed(answer)

    def _set_by(self, branch: list[cst.CSTNode]) -> set[str]:
        """What its statements assign to, or what takes its value if it is an expression."""
        values = (flow.outermost(self.source, node) for node in branch)
        targets = (target for value in values for target in flow.targets_of(self.source, value))
        return assigned(branch) | set(filter(None, map(dotted, targets)))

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
        return is_equal and not is_other_question

    def _can_exclude_cpu(self, test: Use) -> bool:
        """Not if the program would then exit on a CPU, or train there without DDP."""
        calls = (call for node in self._guarded(test) for call in inside(node, cst.Call))
        if self.guards[test].after_exits or any(is_ddp(self.source, call) for call in calls):
            return False
        around = (each for each in self.source.ancestors(test.node) if isinstance(each, _LOGIC))
        if any(rules.OTHER_DEVICE.search(self.source.code(each)) for each in around):
            return False  # as in `cuda or xpu`, which says which devices it means
        return self._can_add_condition(test)

    def _can_ask_for_needs(self, test: Use) -> bool:
        """Whether the whole branch can be skipped on a device that lacks what it needs."""
        guarded = self._guarded(test)
        if not (self.guards[test].is_direct and self._can_add_condition(test)):
            return False
        around = self.source.ancestors(test.node)
        operators = {type(each.operator) for each in around if isinstance(each, _LOGIC)}
        if not (operators <= {cst.And} or operators == {cst.Not}):
            return False  # the branch can be reached past the test, as in `verbose or test`
        if assigned(guarded) or self._places(guarded):
            return False
        return all(prints(node) or any(u.needs for u in self._uses_in([node])) for node in guarded)

    def _places(self, nodes: list[cst.CSTNode]) -> bool:
        moves = (
            call
            for node in nodes
            for call in inside(node, cst.Call)
            if last_name(call.func) == "to"
        )
        return any(use.kind is Kind.PLACEMENT for use in self._uses_in(nodes)) or any(moves)

    def _needs_no_cuda(self, test: Use, rest: list[cst.CSTNode]) -> bool:
        """Whether the code after an exit for lack of CUDA would in fact run without it."""
        source = self.source
        around = {type(each) for each in source.ancestors(test.node)}
        if cst.Try in around:
            return False
        guarded = set(self._uses_in(node for each in self.guards for node in self._guarded(each)))
        unguarded = {use for use in self.uses if use.kind is not Kind.TEST} - guarded
        if cst.FunctionDef in around and unguarded.isdisjoint(self._uses_in(rest)):
            return False  # the exit may protect the function's callers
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
        is_known = call in self.use_at or is_device_call(self.source, call, self.uses_under)
        if is_known or isinstance(call.func, cst.Name):
            return False
        method = last_name(call.func)
        takes_variable = any(dotted(each.value) for each in call.args)
        return method == "data_ptr" or (takes_variable and method not in rules.HARMLESS)

    # How it is rewritten

    def _choose_replacement(self, test: Use) -> None:
        source, choice = self.source, self.source.parent(test.node)
        if self._asks_for_pinning(test):
            test.replacement = lambda _: expression(source, rules.CAN_PIN)
            return
        terms = [rules.IS_NOT_CPU] if test in self.not_for_cpu else []
        if self._can_ask_for_needs(test):
            terms += [f'{{acc}}.supports("{name}")' for name in self._needs(test)]
            for use in self._uses_in(self._guarded(test)):
                use.needs = None
        is_negated = isinstance(getattr(choice, "operator", None), cst.Not)
        if terms == [rules.IS_NOT_CPU] and is_negated and self._is_implied_by_terms(test):
            test.node, test.replacement = choice, lambda _: expression(source, rules.IS_CPU)
        elif terms:
            test.replacement = self._with_terms(test, terms)
        elif self._asks(test, "is_available") and self._falls_to_cpu(choice):
            # The accelerator is the CPU where there is nothing else, so no choice is left.
            assert isinstance(choice, cst.IfExp)
            test.node, test.replacement = choice, lambda choice: choice.body
            self.use_at[choice.body].is_listed = False

    def _is_implied_by_terms(self, test: Use) -> bool:
        return self._asks(test, "is_available") and not self.hides_devices

    def _with_terms(self, test: Use, templates: list[str]) -> Rewrite:
        source, rewrite, parent = self.source, test.replacement, self.source.parent(test.node)
        assert callable(rewrite)
        is_implied = self._is_implied_by_terms(test)
        is_in_conjunction = isinstance(getattr(parent, "operator", None), cst.And)
        stands_free = is_in_conjunction or isinstance(
            parent, (cst.If, cst.IfExp, cst.Assign, cst.Arg)
        )

        def rewrite_with_terms(node: cst.BaseExpression) -> cst.CSTNode:
            terms = [expression(source, template) for template in templates]
            whole = terms.pop(0) if is_implied else rewrite(node)
            assert isinstance(whole, cst.BaseExpression)
            for term in terms:
                whole = cst.BooleanOperation(whole.with_changes(lpar=(), rpar=()), cst.And(), term)
            return whole if stands_free or isinstance(whole, cst.Call) else in_parentheses(whole)

        return rewrite_with_terms

    def _falls_to_cpu(self, choice: cst.CSTNode) -> bool:
        if not isinstance(choice, cst.IfExp) or self.hides_devices or inside(choice, cst.Comment):
            return False
        is_fallback = text_of(self._bare_name(choice.orelse)) in ("cpu", "gloo")
        is_name = isinstance(self._bare_name(choice.body), cst.BaseString)
        return is_fallback and is_name and choice.body in self.use_at

    def _bare_name(self, node: cst.BaseExpression) -> cst.BaseExpression:
        """`name` for `torch.device(name)`."""
        if isinstance(node, cst.Call) and self.source.name_of(node.func) == "torch.device":
            return node.args[0].value if node.args else node
        return node


def _names_in(nodes: list[cst.CSTNode]) -> set[str]:
    names = (
        name for node in nodes for kind in (cst.Name, cst.Attribute) for name in inside(node, kind)
    )
    return set(map(dotted, names))
