"""What `opdeck deepspeed` runs in each rank: `install()`, then the user's script."""

import os
import runpy
import sys

from . import install


def main(arguments: list[str]) -> None:
    rank = [arguments.pop(0)] if arguments[0].startswith("--local_rank=") else []
    backend, kind, script, *rest = arguments
    if backend != "detected":
        os.environ["DS_ACCELERATOR"] = backend
    install()
    sys.argv = [script, *rank, *rest]
    if kind == "module":
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
        runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
