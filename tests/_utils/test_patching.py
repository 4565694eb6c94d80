"""The mechanism, on a made-up library. tests/integrations/test_patches.py has the real list."""

import importlib
import sys
from dataclasses import replace

import pytest

from opdeck._utils import patching
from opdeck._utils.patching import (
    Feature,
    MovedTargetError,
    Need,
    Patch,
    install_patches,
    require_feature,
)

NEED = Need.QUANTIZED_WEIGHT
GREETING = Patch(
    Feature.SAVING, (NEED,), "made_up.people:Host.greet", "made_up_patches:greet", "1.0 and 1.1"
)
PARTING = replace(GREETING, feature=Feature.MERGING, target="made_up.people:Host.part")


@pytest.fixture(autouse=True)
def library(tmp_path, monkeypatch):
    (tmp_path / "made_up").mkdir()
    (tmp_path / "made_up/__init__.py").write_text("__version__ = '2.0'")
    (tmp_path / "made_up/people.py").write_text("class Host:\n  def greet(self, name): return name")
    (tmp_path / "made_up_patches.py").write_text(
        "def greet(stock, *args): return stock(*args) + '!'"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("_patches", "_needs", "_scheduled", "_installed", "_failures"):
        monkeypatch.setattr(patching, name, type(getattr(patching, name))())
    yield
    for name in ("made_up", "made_up.people", "made_up_patches"):
        sys.modules.pop(name, None)


def host():
    return importlib.import_module("made_up.people").Host()


def test_a_patch_waits_for_its_need_and_is_installed_once():
    patching.register([replace(GREETING, needs=(NEED, Need.LOADED_MODEL))])
    earlier = host()
    install_patches(Need.TRAINABLE_TABLES)
    assert earlier.greet("you") == "you"
    for need in (NEED, NEED, Need.LOADED_MODEL):
        install_patches(need)
        assert earlier.greet("you") == "you!"


def test_a_patch_waits_for_its_library():
    patching.register([GREETING])
    install_patches(NEED)
    require_feature(Feature.SAVING)
    assert not {"made_up", "made_up_patches"} & sys.modules.keys()
    assert host().greet("you") == "you!"


@pytest.mark.parametrize(
    "target", ["made_up.people:Host.part", "made_up.people:Guest.part", "made_up.guests:Guest.part"]
)
def test_a_moved_target_stops_only_its_feature(target):
    patching.register([replace(PARTING, target=target), GREETING])
    install_patches(NEED)
    assert host().greet("you") == "you!"
    require_feature(Feature.SAVING)
    message = (
        r"Merging .* does not work with made_up 2\.0: .*\.part .* tested with made_up 1\.0 and 1\.1"
    )
    with pytest.raises(MovedTargetError, match=message):
        require_feature(Feature.MERGING)
