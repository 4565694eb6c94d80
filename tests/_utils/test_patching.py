"""The mechanism, on a made-up library. tests/integrations/test_patches.py has the real list."""

import importlib
import sys
import threading
import types

import pytest
from support import run_python

from opdeck._utils import imports, patching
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
PARTING = GREETING._replace(feature=Feature.MERGING, target="made_up.people:Host.part")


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
    monkeypatch.setattr(imports, "_waiting", {})
    yield
    for name in ("made_up", "made_up.people", "made_up_patches", "made_up_helper"):
        sys.modules.pop(name, None)


def host():
    return importlib.import_module("made_up.people").Host()


def test_a_patch_waits_for_its_need_and_is_installed_once():
    patching.register([GREETING._replace(needs=(NEED, Need.LOADED_MODEL))])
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
    patching.register([PARTING._replace(target=target), GREETING])
    install_patches(NEED)
    assert host().greet("you") == "you!"
    require_feature(Feature.SAVING)
    message = (
        r"Merging .* does not work with made_up 2\.0: .*\.part .* tested with made_up 1\.0 and 1\.1"
    )
    with pytest.raises(MovedTargetError, match=message):
        require_feature(Feature.MERGING)


def prepend(path, code):
    path.write_text(f"{code}\n{path.read_text()}")


def test_a_need_may_arise_while_the_target_is_being_imported(tmp_path):
    prepend(
        tmp_path / "made_up/people.py",
        "from opdeck._utils.patching import *\ninstall_patches(Need.QUANTIZED_WEIGHT)",
    )
    patching.register([GREETING])
    assert host().greet("you") == "you!"
    assert type(sys.modules["made_up.people"].__spec__) is importlib.machinery.ModuleSpec


@pytest.mark.parametrize("first", ["made_up_patches", "made_up_helper"])
def test_a_replacement_may_be_what_imports_its_target(tmp_path, first):
    (tmp_path / "made_up_helper.py").write_text("import made_up.people\nHELP = 1")
    prepend(tmp_path / "made_up_patches.py", "from made_up_helper import HELP")
    patching.register([GREETING])
    install_patches(NEED)
    importlib.import_module(first)
    assert host().greet("you") == "you!"
    require_feature(Feature.SAVING)


@pytest.mark.parametrize("kind", ["staticmethod", "classmethod", "property"])
def test_a_target_of_another_kind_is_left_alone(tmp_path, kind):
    (tmp_path / "made_up/people.py").write_text(f"class Host:\n  greet = {kind}(print)")
    patching.register([GREETING])
    install_patches(NEED)
    assert type(vars(type(host()))["greet"]).__name__ == kind
    with pytest.raises(MovedTargetError, match=f"now a {kind}"):
        require_feature(Feature.SAVING)


def test_a_replacement_that_fails_does_not_fail_the_librarys_import(tmp_path):
    (tmp_path / "made_up_patches.py").write_text("def greet(owner, name): raise KeyError(name)")
    patching.register([GREETING._replace(installs_itself=True)])
    install_patches(NEED)
    assert host().greet("you") == "you" and not patching.installed_patches()
    with pytest.raises(MovedTargetError, match="KeyError: 'greet'"):
        require_feature(Feature.SAVING)


@pytest.mark.parametrize("ours", ["opdeck._utils.bits:gone", "opdeck._utils.gone:greet"])
def test_a_name_that_opdeck_lacks_is_not_blamed_on_the_library(ours):
    host()
    patching.register([GREETING._replace(replacement=ours)])
    with pytest.raises((AttributeError, ImportError), match="gone"):
        install_patches(NEED)


def test_an_interrupted_import_is_patched_at_the_next_attempt(tmp_path):
    code = (path := tmp_path / "made_up_patches.py").read_text()
    path.write_text("raise KeyboardInterrupt")
    patching.register([GREETING])
    install_patches(NEED)
    with pytest.raises(KeyboardInterrupt):
        host()
    path.write_text(code)
    assert host().greet("you") == "you!"


def test_an_inherited_target_sees_a_later_patch_of_its_base(tmp_path):
    path = tmp_path / "made_up/people.py"
    path.write_text(f"{path.read_text()}\nclass Heir(Host): pass")
    heir = GREETING._replace(target="made_up.people:Heir.greet")
    patching.register([heir, GREETING._replace(needs=(Need.LOADED_MODEL,))])
    people = importlib.import_module("made_up.people")
    install_patches(NEED)
    install_patches(Need.LOADED_MODEL)
    assert people.Heir().greet("you") == "you!!"


def test_a_second_thread_waits_for_a_replacement_that_installs_itself(monkeypatch):
    seen = []
    second = threading.Thread(target=lambda: (install_patches(NEED), seen.append(host().greet(""))))

    def slowly(owner, name):
        second.start()
        second.join(0.1)
        setattr(owner, name, lambda *args: "patched")

    monkeypatch.setitem(sys.modules, "made_up_patches", types.SimpleNamespace(greet=slowly))
    patching.register([GREETING._replace(installs_itself=True)])
    host()
    install_patches(NEED)
    second.join()
    assert seen == ["patched"]


def test_two_threads_may_import_a_package_and_its_module(tmp_path):
    (tmp_path / "made_up/__init__.py").write_text(
        "import __main__, time\n__main__.second.start()\ntime.sleep(0.2)\nimport colorsys"
    )
    code = """
        import faulthandler, runpy, sys, threading

        faulthandler.dump_traceback_later(20, exit=True)
        when_imported, called = runpy.run_path(sys.argv[1])["when_imported"], []
        when_imported("made_up.people", lambda: called.append(True))
        second = threading.Thread(target=__import__, args=["made_up.people"])
        import made_up
        second.join()
        assert called == [True]
    """
    run_python(code, imports.__file__, cwd=tmp_path)
