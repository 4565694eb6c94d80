"""Every op builder of DeepSpeed's is accounted for, in the code and in the manual."""

import importlib.util
import re
from pathlib import Path

from support import ROOT

from opdeck.integrations.deepspeed.builders import SERVED
from opdeck.integrations.deepspeed.unserved import UNSERVED


def test_every_builder_of_deepspeeds_is_served_or_has_a_reason():
    folder = Path(importlib.util.find_spec("deepspeed").origin).parent / "ops" / "op_builder"
    sources = "\n".join(path.read_text() for path in folder.glob("**/*.py"))
    names = re.findall(r"^class (\w+Builder)\b", sources, re.MULTILINE)
    theirs = {name for name in names if not name.endswith(("OpBuilder", "NotImplementedBuilder"))}
    assert len(theirs) > 25
    assert not theirs - SERVED.keys() - UNSERVED.keys()


def test_the_manual_lists_the_served_builders():
    page = (ROOT / "docs/accelerator/deepspeed.md").read_text("utf-8")
    assert set(re.findall(r"`(\w+Builder)`", page)) == SERVED.keys()
