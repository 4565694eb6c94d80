"""Installs the patches that trainable tables need, and raises if a patch's target has moved.

`opdeck/integrations/patches.py` lists the patches of each `Feature`, and `interop/` has their code.
"""

import sys
import threading

from opdeck._utils.patching import Feature, Need, install_patches, require_feature

_lock = threading.Lock()  # no thread may get tables while another is still patching


def install_table_patches(*, tables_step: bool) -> None:
    with _lock:
        install_patches(Need.TRAINABLE_TABLES)
        if tables_step:
            install_patches(Need.SELF_STEPPING_TABLES)
            require_stepping_patches()


def require_stepping_patches() -> None:
    """Without one of these, tables would silently take a wrong step, or none."""
    require_feature(Feature.STEPPING_TABLES)
    if "torch.distributed.fsdp" in sys.modules:  # or asking would import it
        require_feature(Feature.TABLES_WITH_SHARDED_SCALER)


def require_distributed_state_patches() -> None:
    if "torch.distributed.checkpoint.state_dict" in sys.modules:
        require_feature(Feature.DISTRIBUTED_TABLE_STATE)
