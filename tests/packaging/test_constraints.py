"""The pins must suit torch's CPU wheel and its ordinary Linux one, which brings CUDA and Triton.

torch-cuda.metadata has the name, version and requirements from the latter's METADATA.
"""

import email
import importlib.metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from support import ROOT

LINES = (ROOT / "constraints.txt").read_text().splitlines()
PINS = dict(line.split("==") for line in LINES if not line.startswith("#"))
LINUX = {"platform_system": "Linux", "sys_platform": "linux", "platform_machine": "x86_64"}
WHEELS = {
    "installed": importlib.metadata.metadata("torch"),
    "cuda": email.message_from_string(Path(__file__).with_name("torch-cuda.metadata").read_text()),
}


@pytest.mark.parametrize("wheel", WHEELS.values(), ids=WHEELS)
def test_the_pins_meet_torchs_requirements(wheel):
    assert Version(wheel["Version"]).public == PINS["torch"]
    for wanted in map(Requirement, wheel.get_all("Requires-Dist")):
        applies = not wanted.marker or wanted.marker.evaluate({**LINUX, "extra": ""})
        if applies and wanted.name in PINS:
            assert PINS[wanted.name] in wanted.specifier
