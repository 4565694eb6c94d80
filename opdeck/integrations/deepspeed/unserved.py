"""The builders that opdeck leaves to DeepSpeed, and a placeholder for those that a device lacks."""

import functools
import logging
from typing import ClassVar, NoReturn

from opdeck.accelerator import get_accelerator

_CUTLASS = "it is written on NVIDIA's CUTLASS"
_RAGGED = "it belongs to the ragged inference engine, which is tied to NVIDIA's libraries"
_TRAINING = "it is one BERT layer on cuBLAS, with a workspace and random numbers of CUDA's"
_REFLOW = "it is a scheduler of host threads, which DeepSpeed builds itself"

# DeepSpeed's name for the op, and why opdeck does not implement it.
UNSERVED = {
    "CCLCommBuilder": ("deepspeed_ccl_comm", "it binds Intel's oneCCL"),
    "CustomCollectiveBuilder": ("custom_collective", "it shares GPU memory through CUDA's IPC"),
    "DeepCompileBuilder": ("dc", "it calls NCCL on CUDA streams"),
    "EvoformerAttnBuilder": ("evoformer_attn", _CUTLASS),
    "FlashAttentionBuilder": ("flash_attn", "it binds Intel's own attention kernel"),
    "FusedGLUBuilder": (
        "fused_glu",
        "it is a CUDA decoding engine, with graphs and weight caches of its own",
    ),
    "GDSBuilder": ("gds", "it binds NVIDIA's GPUDirect Storage"),
    "InferenceCoreBuilder": ("inference_core_ops", _RAGGED),
    "InferenceCutlassBuilder": ("cutlass_ops", _CUTLASS),
    "RaggedOpsBuilder": ("ragged_device_ops", _RAGGED),
    "RaggedUtilsBuilder": ("ragged_ops", _RAGGED),
    "ReflowCPUAdamBuilder": ("reflow_cpu_adam", _REFLOW),
    "ReflowCPULionBuilder": ("reflow_cpu_lion", _REFLOW),
    "SparseAttnBuilder": ("sparse_attn", "it needs Triton 1 on CUDA"),
    "StochasticTransformerBuilder": ("stochastic_transformer", _TRAINING),
    "TransformerBuilder": ("transformer", _TRAINING),
}


class Incompatible:
    NAME: ClassVar[str]
    reason: ClassVar[str]

    def __init__(self, name: str | None = None) -> None:
        self.name = name or self.NAME
        self.error_log = f"{self.NAME} does not run on {get_accelerator().name}: {self.reason}"

    def absolute_name(self) -> str:
        return f"deepspeed.ops.{self.NAME}_op"

    def is_compatible(self, verbose: bool = False) -> bool:
        if verbose:
            logging.getLogger("opdeck").warning(self.error_log)
        return False

    def load(self, verbose: bool = False) -> NoReturn:
        raise ValueError(self.error_log)

    jit_load = load


@functools.cache
def incompatible(class_name: str) -> type[Incompatible]:
    name, reason = UNSERVED[class_name]
    return type(class_name, (Incompatible,), {"NAME": name, "reason": reason})
