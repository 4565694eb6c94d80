"""Prints the manual's table of DeepSpeed's builders."""

import importlib.util
import re
from pathlib import Path

from opdeck.integrations.deepspeed.builders import SERVED
from opdeck.integrations.deepspeed.unserved import UNSERVED

FOLDER = Path(importlib.util.find_spec("deepspeed").origin).parent / "ops" / "op_builder"
# Each backend's folder of builders in DeepSpeed. A device that it does not know gets the CPU's.
BACKENDS = {
    "cpu": "cpu",
    "cuda": ".",
    "xpu": "xpu",
    "hpu": "hpu",
    "mps": "mps",
    "xla, sim, plugins": "cpu",
}
NOT_OPS = {
    "AsyncIOBuilder": "`opdeck.io`",
    "InferenceBuilder": "the `norm`, `activation`, `rotary` and `attention` ops",
    "PinMemoryBuilder": "`opdeck.io`",
    "RandomLTDBuilder": "torch's sort, gather and scatter",
    "ShareMemCommBuilder": "the `all_reduce` op, between CPU ranks",
    "UtilsBuilder": "torch's views",
}


def builders_in(pattern):
    sources = (path.read_text() for path in FOLDER.glob(pattern))
    names = {name for text in sources for name in re.findall(r"^class (\w+Builder)\b", text, re.M)}
    return {name for name in names if not name.endswith(("OpBuilder", "NotImplementedBuilder"))}


def table():
    own = {backend: builders_in(f"{folder}/*.py") for backend, folder in BACKENDS.items()}
    own["cuda"] |= {name for name in own["cpu"] if name.startswith("Reflow")}  # it borrows them
    rows = [["Builder", *BACKENDS, "Runs on, or why not"], ["---"] * (len(BACKENDS) + 2)]
    for name in (*sorted(SERVED), *sorted(UNSERVED)):
        if name in SERVED:
            is_for_cpu = name == "ShareMemCommBuilder"
            cells = ["no" if is_for_cpu and backend != "cpu" else "opdeck" for backend in BACKENDS]
            note = NOT_OPS.get(name) or f"the `{SERVED[name].op}` op"
        else:
            cells = ["own" if name in own[backend] else "no" for backend in BACKENDS]
            note = UNSERVED[name][1]
        rows.append([f"`{name}`", *cells, note])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
