"""Replaces attributes of other libraries that have no extension point.

`import opdeck` patches nothing. A patch is installed when the first object that needs it is made,
and passes other objects' calls on. If its target has moved, only its feature raises an error.
`opdeck/integrations/patches.py` lists them all.
"""

import enum
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import NamedTuple

from .errors import is_interruption
from .imports import is_being_imported, when_imported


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
    EARLIER_PICKLE = enum.auto()  # of a quantized or tensor-parallel model, by an earlier release


class Feature(enum.Enum):
    """What a user loses if a patch's target has moved."""

    MOVING_WEIGHTS = "Moving a compiled model's quantized weights"
    OTHER_SCHEMES = "Loading a distributed checkpoint whose weights have other schemes"
    DDP = "DistributedDataParallel over a tensor-parallel model"
    FSDP = "FSDP over a tensor-parallel model"
    FSDP1 = "Refusing a tensor-parallel model in FullyShardedDataParallel"
    ASSIGNING_DATA = "Assigning to the data of a tensor-parallel parameter"
    EARLIER_PICKLES = "Opening an earlier release's pickle of a tensor-parallel model"
    EARLIER_MESHES = "Opening a tensor-parallel model that an earlier torch pickled"
    STEPPING_TABLES = "Training embedding tables with an optimizer of their own"
    TABLES_WITH_SHARDED_SCALER = "Training embedding tables beside ShardedGradScaler"
    DISTRIBUTED_TABLE_STATE = "A distributed state dict of embedding tables"
    SIM_STORAGE = "Copying and loading the simulated device's tensors"
    SIM_ACCELERATOR = "torch.accelerator on the simulated device"
    SAVING = "save_pretrained"
    SAVING_CACHE_DTYPE = "Saving generation_config.kv_cache_dtype"
    RESIZING = "resize_token_embeddings"
    LOADING_ON_ADDED_DEVICE = "from_pretrained on an added device"
    KEEPING_FAST_PATHS = "Keeping a model's fast paths through train() and eval()"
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


class Patch(NamedTuple):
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
# Targets and replacements are imported outside it: another thread may hold an import's lock, and
# be waiting here. A replacement that installs itself may ask for further patches.
_lock = threading.RLock()


def register(patches: Iterable[Patch]) -> None:
    _patches.extend(patches)


def install_patches(need: Need) -> None:
    """Installs each patch now, or when its module is imported. A moved target does not raise."""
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
        if patch in _scheduled and sys.modules.get(patch.library) is not None:
            _install(patch)  # if the module itself has moved, no import has announced it
        if patch in _failures:
            version = getattr(sys.modules.get(patch.library), "__version__", "as installed")
            raise MovedTargetError(
                f"{feature.value} does not work with {patch.library} {version}: opdeck cannot "
                f"patch {patch.target.replace(':', '.')} ({_failures[patch]}). It was tested with "
                f"{patch.library} {patch.tested_with}"
            )


def installed_patches() -> list[Patch]:
    return [patch for patch in _patches if patch in _installed]


def _install(patch: Patch) -> None:
    if patch in _installed or patch in _failures:
        return
    *owner_path, name = patch.target.partition(":")[2].split(".")
    home, _, function = patch.replacement.partition(":")
    try:
        owner = functools.reduce(getattr, owner_path, _module(patch.module))
        getattr(owner, name)
        replacement = getattr(_module(home), function)
        with _lock:
            if patch in _installed:
                return
            if patch.installs_itself:
                replacement(owner, name)
            else:
                _replace(owner, name, replacement)
            _installed.add(patch)
    except Exception as error:
        if is_interruption(error):
            raise
        lacking = _module_lacking_a_name(error)
        if is_being_imported(lacking):  # as when a replacement's module imports its target
            when_imported(lacking, functools.partial(_install, patch))
        elif lacking.partition(".")[0] == "opdeck":
            raise  # this is opdeck's bug, and not a change in the library
        else:
            _failures[patch] = f"{type(error).__name__}: {error}"


def _module(name: str) -> object:
    __import__(name)  # `import_module` raises where two threads' imports wait for each other
    return sys.modules[name]


def _module_lacking_a_name(error: Exception) -> str:
    if isinstance(error, AttributeError) and isinstance(error.obj, ModuleType):
        return error.obj.__name__
    return (error.name or "") if isinstance(error, ImportError) else ""


def _replace(owner: object, name: str, replacement: Callable[..., object]) -> None:
    found = inspect.getattr_static(owner, name, None)
    # A plain function in the place of these would break every call, and not only opdeck's.
    if isinstance(found, staticmethod | classmethod | property) and name != "__new__":
        raise TypeError(f"it is now a {type(found).__name__}")
    wrap(owner, name, replacement)


def wrap(owner: object, name: str, replacement: Callable[..., object]) -> None:
    """`replacement(original, *args, **kwargs)` takes the calls of that function or method."""
    original = getattr(owner, name)
    if isinstance(owner, type) and name not in vars(owner) and inspect.isfunction(original):
        # An inherited method is looked up at each call, since its class may be patched later.
        @functools.wraps(original)
        def original(self: object, *args: object, **kwargs: object) -> object:
            return getattr(super(owner, self), name)(*args, **kwargs)

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, wrapper)
