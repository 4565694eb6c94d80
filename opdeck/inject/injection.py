"""`inject_model`."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeVar

from torch import nn

from opdeck.nn.layers import is_adopted
from opdeck.parallel.parallelize import ParallelConfig, shard_model
from opdeck.parallel.runtime.placement import as_local_shards

from .batch_invariant.forward import remove_invariant_forwards
from .fast_paths import add_fast_paths
from .libraries import LIBRARIES
from .quantize.bags import quantize_bags
from .quantize.calibration import check_samples, in_passes, measure
from .quantize.encoders import round_per_token
from .quantize.head import refine_head
from .quantize.planning import check_mode, left_out, plan_quantization, warn_of_floats
from .quantize.quantizing import Quantizer
from .rollback import all_or_nothing
from .verification import Sample, output_on, require_agreement

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Model = TypeVar("Model", bound=nn.Module)


def inject_model(
    model: Model,
    *,
    injection_policy: Mapping[type, object] | None = None,
    tp_size: int = 1,
    quantize: str | None = None,
    exclude: str | Iterable[str] = (),
    verify: Sample | None = None,
    tolerance: float | None = None,
    calibration: Sample | Iterable[Sample] | None = None,
    device_mesh: "DeviceMesh | None" = None,
    sequence_parallel: bool = False,
    loss_parallel: bool = False,
) -> Model:
    """Put opdeck's kernels into `model`, in place, and return it. On any error it is unchanged.

    - `tp_size` shards it over that many ranks, or `device_mesh` over those of a `DeviceMesh`.
      `injection_policy` says which layers. In training, `sequence_parallel` also shards the
      positions between them, and `loss_parallel` leaves the logits sharded.
    - `quantize` is "int8" or "int4", for experts, token embeddings, bags and every matrix that only
      goes through `F.linear`, but for the modules whose names `exclude` matches.
    - `verify` is a sample input: a tensor, a tuple of arguments or a dict of keyword arguments.
      The output on it may change by `tolerance` times its norm.
    - `calibration` is a list of such samples. Weights are then rounded so that their errors cancel
      on inputs like these.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"inject_model takes a torch.nn.Module, not {type(model).__name__}")
    check_mode(quantize)
    if quantize and any(map(is_adopted, model.modules())):
        raise ValueError("this model is already quantized")
    excluded = left_out(model, exclude if quantize else ())
    takeovers = [takeover for library in LIBRARIES for takeover in library.takeovers(model)]
    samples = [] if calibration is None else check_samples(calibration, quantize)
    before = None if verify is None else output_on(model, verify)
    parallel = ParallelConfig(
        injection_policy, tp_size, device_mesh, sequence_parallel, loss_parallel
    )
    with contextlib.ExitStack() as stack:
        for library in LIBRARIES:
            stack.enter_context(library.while_injecting(model))
        stack.enter_context(all_or_nothing(model))
        remove_invariant_forwards(model)
        with as_local_shards(model):
            for takeover in takeovers:
                takeover.run()
            plan = plan_quantization(model, quantize, excluded) if quantize else {}
            bags = quantize_bags(model, quantize, excluded) if quantize else 0
            if quantize and not (plan or takeovers or bags):
                raise ValueError("the model has no linear layer left to quantize")
            passes = in_passes(model, plan) if samples and plan else []
            shard_model(model, parallel, for_quantization=bool(quantize))
            quantizer, rest = Quantizer(model, plan), dict(plan)
            for name, moments in measure(model, passes, samples):
                quantizer.quantize(name, moments)
                del rest[name]
            for name in rest:
                quantizer.quantize(name)
            finish(model, per_token=bool(quantize))
        if verify is not None and before is not None:
            mode = quantize or ("int8" if takeovers else None)  # inputs are rounded from now on
            require_agreement(before, output_on(model, verify), mode, tolerance)
        if quantize:
            warn_of_floats(model, excluded)
    for takeover in takeovers:
        takeover.commit()
    for library in LIBRARIES:
        library.after_injection(model)
    return model


def quantize_the_rest(
    model: nn.Module, quantize: str, exclude: str | Iterable[str], *, for_gguf: bool = False
) -> None:
    """The layers that another project's checkpoint has in float."""
    remove_invariant_forwards(model)
    with as_local_shards(model):
        excluded = left_out(model, exclude)
        plan = plan_quantization(model, quantize, excluded, for_gguf=for_gguf)
        quantizer = Quantizer(model, plan)
        for name in plan:
            quantizer.quantize(name)
        finish(model)
    warn_of_floats(model, excluded)


def finish(model: nn.Module, *, precise_head: bool = True, per_token: bool = True) -> None:
    """The steps that need no weights, and follow sharding and quantizing."""
    for library in LIBRARIES:
        library.follow_layers(model)
    if precise_head:
        refine_head(model)
    if per_token:
        round_per_token(model)
    add_fast_paths(model)
