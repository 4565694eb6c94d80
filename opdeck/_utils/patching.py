"""Replaces attributes of other libraries that have no extension point, once an object needs it.

`opdeck/integrations/patches.py` lists them all.
"""

import enum
import functools
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .errors import is_interruption
from .imports import when_imported


class Need(enum.Enum):
    """The kinds of object that need patches."""

    QUANTIZED_WEIGHT = enum.auto()
    QUANTIZED_ENCODER = enum.auto()
    FAST_PATH = enum.auto()  # a model that has our `generate` or `forward`
    LOADED_MODEL = enum.auto()  # one that opdeck's quantizer loads, even if it stays in float
    TENSOR_PARALLEL_MODEL = enum.auto()
    TRAINABLE_TABLES = enum.auto()
    SELF_STEPPING_TABLES = enum.auto()
    ADDED_DEVICE = enum.auto()  # the accelerator of a device type that other libraries do not know
    SIMULATED_DEVICE = enum.auto()
    DEEPSPEED_BRIDGE = enum.auto()
    EARLIER_PICKLE = enum.auto()  # of a tensor-parallel model, by an earlier release


class Feature(enum.Enum):
    """What a user loses if a patch's target has moved."""

    MOVING_WEIGHTS = "Moving a compiled model's quantized weights"
    DDP = "DistributedDataParallel over a tensor-parallel model"
    FSDP = "FSDP over a tensor-parallel model"
    ASSIGNING_DATA = "Assigning to the data of a tensor-parallel parameter"
    EARLIER_PICKLES = "Opening an earlier release's pickle of a tensor-parallel model"
    STEPPING_TABLES = "Training embedding tables with an optimizer of their own"
    TABLES_WITH_SHARDED_SCALER = "Training embedding tables beside ShardedGradScaler"
    DISTRIBUTED_TABLE_STATE = "A distributed state dict of embedding tables"
    SIM_STORAGE = "Copying and loading the simulated device's tensors"
    SIM_ACCELERATOR = "torch.accelerator on the simulated device"
    SAVING = "save_pretrained"
    RESIZING = "resize_token_embeddings"
    LOADING_ON_ADDED_DEVICE = "from_pretrained on an added device"
    SHALLOW_COPIES = "copy.copy of an injected model"
    TRAINER_ON_SHARDS = "Trainer with a tensor-parallel model"
    TRAINER_ON_QUANTIZED = "Trainer with a quantized model"
    SKIPPING_PADDING = "Skipping padding in SentenceTransformer.encode"
    ACCELERATE = "Accelerate with a tensor-parallel model"
    MERGING = "Merging an adapter into a quantized weight"
    INITIALIZING_ADAPTERS = "An adapter's initialization that changes a quantized weight"
    MODULES_TO_SAVE = "modules_to_save on a quantized model"
    LORA_ON_SHARDS = "LoRA on a tensor-parallel model"
    DEEPSPEED_ON_SHARDS = "Refusing a tensor-parallel model in DeepSpeed"
    TABLES_WITH_ENGINE_SCALE = "Training embedding tables beside DeepSpeedEngine.scale"
    DEEPSPEED_BUILDERS = "DeepSpeed's op builders"
    DEEPSPEED_MEMORY_LOG = "DeepSpeed's memory log"
    ZERO_OPTIMIZERS = "ZeRO on opdeck's optimizers"
    ZERO_PLUS_PLUS = "ZeRO++"
    INFERENCE_ALL_REDUCE = "DeepSpeed's inference_all_reduce"
    KERNEL_INJECTION = "DeepSpeed's kernel injection"


@dataclass(frozen=True)
class Patch:
    """`target` and `replacement` are names such as "package.module:Class.method".

    The replacement is called in the target's place, with the target as its first argument. If
    `installs_itself`, it is called once instead, with the target's owner and name.
    """

    feature: Feature
    needs: tuple[Need, ...]
    target: str
    replacement: str
    tested_with: str  # the library's releases
    installs_itself: bool = False

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]


class MovedTargetError(RuntimeError):
    """The installed release of a library lacks something that a feature must patch."""


_patches: list[Patch] = []
_needs: set[Need] = set()
_scheduled: set[Patch] = set()
_installed: set[Patch] = set()
_failures: dict[Patch, str] = {}
# It is never held during an import, whose own lock another thread may hold while it waits here.
_lock = threading.Lock()


def register(patches: Iterable[Patch]) -> None:
    _patches.extend(patches)


def install_patches(need: Need) -> None:
    """Each is installed now, or when its module is imported. A moved target raises no error."""
    if need in _needs:
        return
    for patch in _patches:
        if need in patch.needs:
            _scheduled.add(patch)
            when_imported(patch.module, functools.partial(_install, patch))
    _needs.add(need)


def require_feature(feature: Feature) -> None:
    """Raises `MovedTargetError` unless its patches are in place, in the libraries in use."""
    for patch in _patches:
        if patch.feature is not feature:
            continue
        if patch in _scheduled and patch.library in sys.modules:
            _install(patch)  # if the module itself has moved, no import has announced it
        if patch in _failures:
            version = getattr(sys.modules.get(patch.library), "__version__", "as installed")
            raise MovedTargetError(
                f"{feature.value} does not work with {patch.library} {version}: opdeck cannot "
                f"patch {patch.target.replace(':', '.')} ({_failures[patch]}). It was tested with "
                f"{patch.library} {patch.tested_with}"
            )


def installed_patches() -> list[Patch]:
    return [patch for patch in _patches if patch in _installed and patch not in _failures]


def _install(patch: Patch) -> None:
    if patch in _installed or patch in _failures:
        return
    module, _, path = patch.target.partition(":")
    owner_path, _, name = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{owner_path}")
        getattr(owner, name)
        replacement = pkgutil.resolve_name(patch.replacement)
        with _lock:
            if patch in _installed:
                return
            _installed.add(patch)
            if not patch.installs_itself:
                wrap(owner, name, replacement)
        if patch.installs_itself:
            replacement(owner, name)
    except (ImportError, AttributeError) as error:
        if is_interruption(error):
            raise
        _failures[patch] = str(error)


def wrap(owner: object, name: str, replacement: Callable[..., object]) -> None:
    """`replacement(original, *args, **kwargs)` takes the calls of that function or method."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, wrapper)
