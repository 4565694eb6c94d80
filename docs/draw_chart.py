"""Draws speed.svg from the README's table of speeds. Run it after changing that table."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent
ROW = re.compile(r"^\| (.+) \| (.+) \| (([\d.]+)–([\d.]+)×) \|$", re.MULTILINE)


def main() -> None:
    rows = ROW.findall((DOCS.parent / "README.md").read_text(encoding="utf-8"))
    figure = Figure((8.5, 0.8 + 0.4 * len(rows)), layout="tight")
    axes = figure.subplots()
    for work, peer, label, lowest, highest in rows:
        name = f"{work}\nagainst {peer}"
        whole_range = axes.barh(name, float(highest), color="#a9cbf0")
        axes.barh(name, float(lowest), color="#0b6bcb")
        axes.bar_label(whole_range, [label], padding=4)
    axes.axvline(1, color="#333333", linestyle="--", linewidth=1)
    axes.set_xlabel("Speed-up, from the lowest to the highest measured. The peer is at 1.")
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.margins(x=0.14, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, and the same table gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opdeck"}):
        figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
