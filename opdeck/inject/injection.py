"""`inject_model`, and the steps of it that loading a checkpoint shares."""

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
from .quantize.input_rounding import refine_head, round_per_token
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
    """Put opdeck's kernels into `model`, in place, and return it.

    Hooks and references to its modules stay valid. On any error, a failed `verify` included, the
    model is left as it was.

    A deep copy or a pickle of the result holds no graph or fused code, and makes its own at first
    use. `copy.copy` of a transformers model shares its layers, and has a `generate` and graphs of
    its own. A shallow copy of a tensor-parallel model still calls the original.

    With `quantize`, these are quantized: linear layers, token embeddings, experts that use
    transformers' `ExpertsInterface` (also Llama 4's and JetMoE's), and `nn.EmbeddingBag` outside
    transformers' models. So is any other module whose matrices only go through `F.linear`, `x @
    weight.T` or `F.embedding`. To find out, a copy of it is called with one fake tensor, in
    training and in evaluation mode. A module stays in float if it:

    - has a replaced `forward`, is scripted, or has an attribute that cannot be copied;
    - computes anything else from its matrices, or writes to them;
    - needs more arguments, or branches on a tensor's values;
    - picks among its outputs, as a router does;
    - is an adapter: one of peft's, or a module with trainable matrices beside a frozen linear
      layer.

    That check runs no hooks and sees one code path in each mode. Other code that reads a weight
    gets its dequantized values, and a write raises, so name such a module in `exclude`. A model
    that transformers loaded through compressed-tensors keeps its codes, with or without `quantize`.

    Args:
        model: Any `torch.nn.Module`.
        injection_policy: Says which layers tensor parallelism shards. See `opdeck.parallel.Policy`.
        tp_size: The number of ranks to shard the model over.
        quantize: `"int8"`, `"int4"`, or None to keep the weights in float.
        exclude: Modules to leave in float. A pattern matches any run of whole parts of a dotted
            name, and may have wildcards: `"lm_head"`, `"layers.0.mlp"`, `"*_proj"`. In int4 it
            changes the byte budget, and so may change other layers' bits.
        verify: A sample input: a tensor, a tuple of arguments or a dict of keyword arguments. The
            model runs on it before and after, in evaluation mode and without gradients.
        tolerance: How far the output on that sample may move, as a fraction of its norm. The
            default is 0.1 for int8 and 0.5 for int4. In float it is 1e-4 for fp32, and 8 times the
            machine epsilon for half precision.
        calibration: A list of such samples, for GPTQ rounding. Tokens that an `attention_mask`
            hides do not count. It has no effect on the output head, experts, the 8-bit layers of an
            int4 model, or layers that no sample reaches. Give every rank the same samples.
        device_mesh: A `DeviceMesh` of the ranks to shard over, in place of `tp_size`.
        sequence_parallel: In training, also shard the activations between layers by position.
        loss_parallel: In training, leave the logits sharded by vocabulary.

    Raises:
        ValueError: If `quantize` is given and the model is quantized already or has nothing to
            quantize, or if a pattern in `exclude` matches no module.
        VerificationError: If the output on `verify` moved by more than `tolerance`.

    Warns:
        UserWarning: If over a tenth of the weights stay in float and `exclude` did not name them.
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
    """Quantize the layers that another project's checkpoint left in float."""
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
    """The last steps of injection, after sharding and quantizing. They read no weight's values."""
    for library in LIBRARIES:
        library.follow_layers(model)
    if precise_head:
        refine_head(model)
    if per_token:
        round_per_token(model)
    add_fast_paths(model)
