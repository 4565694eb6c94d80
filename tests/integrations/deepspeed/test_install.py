"""`install()` in a fresh process, and DeepSpeed's own callers of what it serves."""

import sys
from pathlib import Path

import pytest
from support import ROOT, run, run_python

ONE_PROCESS = Path(__file__).with_name("one_process.py")


def _distribution(folder, name, version, entry_points=""):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)


def test_after_importing_deepspeed():
    assert "checked cpu" in run(sys.executable, ONE_PROCESS, "after", DS_ACCELERATOR=None).stdout


def test_a_plugin_that_deepspeed_alone_would_refuse(tmp_path):
    (tmp_path / "opdeck_acme.py").symlink_to(ROOT / "examples/backend_plugin/opdeck_acme.py")
    _distribution(tmp_path, "acme", "1", "[opdeck.backends]\nacme = opdeck_acme:AcmeAccelerator")
    code = "import sys, runpy; sys.path.append(sys.argv.pop(1)); runpy.run_path(sys.argv.pop(1))"
    done = run_python(code, tmp_path, ONE_PROCESS, "before", DS_ACCELERATOR="acme")
    assert "checked acme" in done.stdout


def test_a_device_that_deepspeed_has_never_heard_of():
    assert "checked sim" in run(sys.executable, ONE_PROCESS, "before", DS_ACCELERATOR="sim").stdout


def test_unsupported_and_missing_versions(tmp_path):
    for version in ("0.12.6", "1.0.0+abc"):
        (tmp_path / version).mkdir()
        _distribution(tmp_path / version, "deepspeed", version)
    code = """
        import sys, types, pathlib, pytest, opdeck
        adapter = opdeck.integrations.deepspeed
        for folder in pathlib.Path(sys.argv[1]).iterdir():
            sys.path.insert(0, str(folder))
            with pytest.raises(adapter.UnsupportedVersionError) as refusal:
                adapter.install()
            assert f"0.18 to 0.20, and version {folder.name} is" in str(refusal.value)
            assert "deepspeed" not in sys.modules
        sys.modules["deepspeed"] = types.SimpleNamespace(__version__="0.21.0")
        with pytest.raises(adapter.UnsupportedVersionError, match="version 0.21.0"):
            adapter.install()
        sys.modules["deepspeed"] = None
        with pytest.raises(ModuleNotFoundError, match="'deepspeed' extra"):
            adapter.install()
    """
    run_python(code, tmp_path)


@pytest.mark.parametrize(
    "statement", ["import deepspeed", "from deepspeed", "opdeck.integrations.deepspeed"]
)
def test_the_rest_of_opdeck_does_not_use_the_adapter(statement):
    clients = {"integrations", "bench", "cli"}  # the second races DeepSpeed, the third launches it
    package = ROOT / "opdeck"
    sources = (p for p in package.rglob("*.py") if p.relative_to(package).parts[0] not in clients)
    hook = ROOT / "opdeck" / "__init__.py"  # it waits until something else imports DeepSpeed
    users = [path for path in sources if statement in path.read_text()]
    assert users == [hook] * statement.startswith("opdeck")


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_deepspeeds_own_classes_give_the_right_values(backend, tmp_path):
    script = Path(__file__).with_name("own_classes.py")
    assert (
        f"checked {backend}" in run(sys.executable, script, tmp_path, DS_ACCELERATOR=backend).stdout
    )
