"""What is CUDA-only, and what takes its place. `{acc}` stands for `get_accelerator()`."""

import re
from enum import Enum, auto
from typing import NamedTuple


class Kind(Enum):
    """What a use does, which decides whether a CUDA check around it can be rewritten."""

    PLUMBING = auto()  # streams, seeds, statistics: the results are the same without it
    PLACEMENT = auto()  # decides where tensors live
    PRECISION = auto()  # changes the numbers
    TEST = auto()  # asks for CUDA, and runs without it


class Member(NamedTuple):
    """The accelerator's member for a function of `torch.cuda`."""

    name: str
    needs: str | None = None
    """The capability without which it raises."""
    kind: Kind = Kind.PLUMBING


TENSOR_TYPES = tuple(
    f"{name}Tensor" for name in ("BFloat16", "Byte", "Double", "Float", "Half", "Int", "Long")
)

_SAME_NAME = {
    None: (
        *("Event", "Stream", "current_stream", "default_stream", "set_stream", "stream"),
        *("current_device", "set_device", "synchronize", "is_current_stream_capturing"),
        *("get_device_capability", "get_device_properties", "memory_summary"),
        *("get_rng_state", "get_rng_state_all", "set_rng_state", "set_rng_state_all"),
        *("initial_seed", "manual_seed", "manual_seed_all", "get_device_name", "mem_get_info"),
    ),
    "empty_cache": ("empty_cache",),
    "graph_pools": ("graph_pool_handle",),
    "memory_stats": ("memory_allocated", "memory_cached", "memory_reserved", "memory_stats"),
    "peak_memory": (
        *("max_memory_allocated", "max_memory_cached", "max_memory_reserved"),
        *("reset_max_memory_allocated", "reset_max_memory_cached", "reset_peak_memory_stats"),
    ),
}
_TESTS = ("device_count", "is_available", "is_bf16_supported", "is_initialized")

MEMBERS = {
    **{name: Member(name, needs) for needs, names in _SAME_NAME.items() for name in names},
    **{name: Member(name, kind=Kind.PLACEMENT) for name in TENSOR_TYPES},
    **{name: Member(name, kind=Kind.TEST) for name in _TESTS},
    "device": Member("use_device"),
    "CUDAGraph": Member("create_graph", "graphs"),
    "graph": Member("capture_to_graph", "graphs"),
    "nvtx.range": Member("profiler_range"),
    "nvtx.range_push": Member("range_push"),
    "nvtx.range_pop": Member("range_pop"),
}

# Without CUDA, the functions that need these do nothing, or give 0. A program that ran there must
# not begin to raise on a device that lacks one.
WITHOUT_CAPABILITY = ("empty_cache", "memory_stats", "peak_memory")

# torch.cuda holds each of these in a submodule too.
SUBMODULES = re.compile(r"\.(autocast_mode|grad_scaler|graphs|memory|random|streams)(?=\.)")

# Functions of torch.cuda.amp that torch.amp has for any device: the new name, the keyword for the
# device type (None: it comes first), and the old positional parameters.
AMP = {
    "amp.autocast": ("autocast", None, ("enabled", "dtype", "cache_enabled")),
    "amp.GradScaler": ("amp.GradScaler", None, ()),
    "amp.custom_fwd": ("amp.custom_fwd", "device_type", ()),
    "amp.custom_bwd": ("amp.custom_bwd", "device_type", ()),
}

# Classes of torch.cuda, and what an annotation or an `except` can name instead.
CLASSES = {"OutOfMemoryError": "OutOfMemoryError", "amp.GradScaler": "amp.GradScaler"}

NO_EQUIVALENT = 'the same, under `if {acc}.device_type == "cuda":`'
IS_CPU = '{acc}.device_type == "cpu"'
IS_NOT_CPU = '{acc}.device_type != "cpu"'
CAN_PIN = '{acc}.supports("pinned_memory")'

# Dotted names that only a person can replace. The longest that matches a name's start applies.
BY_HAND = {
    "torch.cuda": NO_EQUIVALENT,
    "torch.cuda.default_generators": "{acc}.default_generator(index)",
    "torch.cuda.device_of": "{acc}.use_device(tensor.device)",
    "torch.cuda.make_graphed_callables": "{acc}.create_graph() and capture_to_graph()",
    "torch.cuda.nccl": "torch.distributed's collectives",
    "torch.cuda.nvtx": "{acc}.range_push(name) and range_pop()",
    "torch.backends.cuda.is_built": "{acc}.supports(capability)",
    "torch.backends.cuda.sdp_kernel": "torch.nn.attention.sdpa_kernel(backends)",
    "torch.distributed.is_nccl_available": '{acc}.supports("collectives")',
    "torch.distributed.ProcessGroupNCCL": NO_EQUIVALENT,
    "torch.profiler.ProfilerActivity.CUDA": "torch.profiler.supported_activities()",
    "torch.utils.cpp_extension.CUDAExtension": "an OpBuilder with a reference in plain torch",
}

# Attributes that only CUDA's objects have.
ATTRIBUTES = {
    "capture_begin": "with {acc}.capture_to_graph(graph):",
    "capture_end": "with {acc}.capture_to_graph(graph):",
    "cuda_event": NO_EQUIVALENT,
    "cuda_stream": NO_EQUIVALENT,
}

LIBRARIES = {
    "apex": "opdeck.optim and opdeck.nn",
    "cupy": "torch's functions",
    "flash_attn": "torch.nn.functional.scaled_dot_product_attention",
    "numba.cuda": "an OpBuilder with a reference in plain torch",
    "nvtx": "{acc}.range_push(name) and range_pop()",
    "pycuda": "an OpBuilder with a reference in plain torch",
    "pynvml": "{acc}.total_memory() and available_memory()",
    "transformer_engine": "opdeck.nn",
}

# Strings that are never rewritten.
STRINGS = {
    r"CUDA_VISIBLE_DEVICES": "each variable of {acc}.visible_devices_envs()",
    r"torch\.cuda\.\w*Tensor": "a dtype, and {acc}.device()",
    r"(\w+:\w+,)*cuda:nccl(,\w+:\w+)*": "opdeck.init_distributed()",
    r"cuda:": "{acc}.device_name(index)",
}

# What the first argument of a function is. A keyword or a variable says so by its own name.
FIRST_ARGUMENT = {
    "torch.Generator": "device",
    "torch.device": "device",
    "torch.set_default_device": "device",
    "torch.GradScaler": "device_type",
    "torch.amp.GradScaler": "device_type",
    "torch.amp.grad_scaler.GradScaler": "device_type",
    "torch.amp.autocast": "device_type",
    "torch.amp.autocast_mode.autocast": "device_type",
    "torch.autocast": "device_type",
    "torch.get_autocast_dtype": "device_type",
    "torch.is_autocast_enabled": "device_type",
    "torch.distributed.device_mesh.DeviceMesh": "device_type",
    "torch.distributed.device_mesh.init_device_mesh": "device_type",
    "torch.distributed.init_device_mesh": "device_type",
    "torch.distributed.init_process_group": "backend",
}
DEVICE_NAME = re.compile(r"(.*_)?(dev|device(_map|_name|_str|_type)?|map_location)")
BACKEND_NAME = re.compile(r"(.*_)?backend")
OTHER_DEVICE = re.compile(r"(?<![a-z])(hpu|mps|npu|xla|xpu)(?![a-z])")
OWN_TEST = re.compile(r"\w*cuda_(is_)?available|(has|is)_cuda")
RANK_NAME = re.compile(r"(.*_)?rank", re.IGNORECASE)
INDEX_NAME = re.compile(r"(.*_)?(gpu|(gpu|device)_(id|idx|index))", re.IGNORECASE)

# Keywords that torch refuses for some devices: the function, and when they may be given.
DEVICE_KEYWORDS = {
    ("DistributedDataParallel", "device_ids"): IS_NOT_CPU,
    ("DistributedDataParallel", "output_device"): IS_NOT_CPU,
    ("init_process_group", "device_id"): '{acc}.communication_backend_name() != "gloo"',
}

# An import that suggests that the file launches kernels of its own.
KERNEL_IMPORT = re.compile(r"cpp_extension|cutlass|kernel|op_builder|triton|_cuda\b")

# Calls that do the same on every device, and so may stand under a test that is rewritten.
PRINTING = frozenset(
    ("print", "print0", "debug", "info", "log", "warn", "warning", "error", "write")
)
HARMLESS = PRINTING | {
    *("float", "format", "int", "len", "max", "min", "range", "round", "str", "sum", "append"),
    *("getenv", "get_rank", "manual_seed", "detach", "item", "numpy", "tolist"),
}
PORTABLE_FUNCTIONS = (
    "contextlib.nullcontext",
    "torch.amp.GradScaler",
    "torch.amp.autocast",
    "torch.autocast",
    "torch.backends.mps.is_available",
    "torch.device",
    "torch.set_default_device",
)
STREAM_METHODS = frozenset(
    ("elapsed_time", "record", "record_event", "synchronize", "wait_event", "wait_stream")
)

# Choices that suit any accelerator, but not a CPU.
HALF_TYPES = ("torch.bfloat16", "torch.float16", "torch.half")
LOADER_OPTIONS = frozenset(
    ("batch_size", "num_workers", "persistent_workers", "pin_memory", "prefetch_factor", "shuffle")
)

# A file in which this finds nothing has no use.
HINT = re.compile(
    r"(?<![a-zA-Z_])(cuda|nccl)(?![\w])|s_cuda\b|cuda_(is_)?available"
    r"|CUDA_VISIBLE_DEVICES|\.CUDA\b|CUDAExtension|\bDataParallel\b"
    r"|is_nccl_available|Backend\.NCCL|GroupNCCL|_C\._cuda|GradScaler|pin_memory|record_stream"
    r"|device_ids?\s*=|output_device\s*=|device_map\s*=\s*\{|fork_rng|capturable\s*="
    r"|(device\s*=|\.to\(|\.device\()\s*(\d|[\w.]*(?i:rank|gpu|(gpu|device)_(id|idx|index))\b)"
    rf"|\.({'|'.join(ATTRIBUTES)})\b|(import|from)\s[\w\s,]*?\b({'|'.join(LIBRARIES)})\b"
)
