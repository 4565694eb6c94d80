"""The part of verification that waits until the model runs."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from opdeck._utils.errors import is_interruption
from opdeck._utils.tensors import tensors_in
from opdeck._utils.torch_internals import Args, Kwargs, disable_dynamo
from opdeck.parallel.hooks import ParallelHook
from opdeck.parallel.planning.policy import Policy
from opdeck.parallel.planning.regions import make_region
from opdeck.parallel.planning.tracing.trace import Arguments, experiment

from .comparison import Comparison, WrongPolicy
from .simulation import Simulation


class FirstCall(ParallelHook, kind="first call"):
    """Verifies a region on the arguments of its first call, and then removes itself.

    `whole` is a meta copy of the region's module from before sharding. The hooks of one model share
    `passed`, which holds the class and row of each region that they have verified.
    """

    is_replayable = False

    def __init__(
        self,
        whole: nn.Module,
        policy: Policy,
        ranks: int,
        for_quantization: bool,
        passed: set[tuple[type, str]],
    ) -> None:
        self._whole, self._policy, self._row = whole, policy, policy.row
        self._ranks, self._for_quantization, self._passed = ranks, for_quantization, passed
        self._skipping: set[str] = set()  # the kinds of call that do not reach the row

    def _arguments(self) -> tuple[object, ...]:
        return self._whole, self._policy, self._ranks, self._for_quantization, self._passed

    @disable_dynamo
    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        values = [*enumerate(args), *kwargs.items()]
        kind = repr([(n, v if isinstance(v, bool | str) else type(v)) for n, v in values])
        if kind in self._skipping:
            return
        autocast = torch.autocast(
            "cpu", torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        )
        with experiment(), autocast:
            is_settled = self._verify(module, (args, kwargs))
        if not is_settled:
            self._skipping.add(kind)
            return
        self._passed.add((type(module), self._row))
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is self]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]

    def _verify(self, module: nn.Module, arguments: Arguments) -> bool:
        """False if the call does not reach the row."""
        floats = (t for t in tensors_in(arguments) if t.is_floating_point())
        first = next(floats, next(module.parameters()))
        like = torch.empty((), dtype=first.dtype, device=first.device)
        region = replace(make_region(self._whole, self._policy), is_trusted=False)
        simulation = Simulation(self._whole, [region])
        try:
            whole = simulation.run(arguments, like)
        except Exception as error:
            if is_interruption(error):
                raise
            if (type(module), self._row) in self._passed:
                return True  # an earlier layer has passed it values for only this rank's heads
            raise WrongPolicy(
                f"the policy of {type(module).__name__} cannot be verified, since the unsharded "
                f"module does not run on its arguments: {error}. If they hold only this rank's "
                "heads, give the Policy verify=False"
            ) from error
        comparison = Comparison(simulation, whole, "")
        comparison.check_values(
            arguments, like, self._ranks, for_quantization=self._for_quantization
        )
        unsummed, faults = comparison.gradients()
        for name in unsummed:
            reason = f"{name} acts on every head, and is not in `shared`"
            faults[self._row] = str(comparison.wrong(name, reason))
        for row, message in faults.items():
            module.get_submodule(row).register_forward_pre_hook(NoBackward(message))
        return self._row in whole.inputs


class NoBackward(ParallelHook, kind="no backward"):
    """A hook that makes backward raise, on the row of a region whose gradients would be wrong."""

    backward_only = True

    def __init__(self, message: str) -> None:
        self.message = message

    def _arguments(self) -> tuple[object, ...]:
        return (self.message,)

    def __call__(self, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args[0].requires_grad and torch.is_grad_enabled():
            self._watch(args[0])

    @disable_dynamo
    def _watch(self, x: Tensor) -> None:
        x.register_hook(self._refuse)

    def _refuse(self, grad: Tensor) -> None:
        raise WrongPolicy(self.message)
