"""`install()` in a fresh process, and DeepSpeed's own callers of what it serves."""

import sys
from pathlib import Path

import pytest
from support import run, run_python

from opdeck.cli.new import write_package

ONE_PROCESS = Path(__file__).with_name("one_process.py")


def _distribution(folder, name, version, entry_points=""):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)


def test_after_importing_deepspeed():
    assert "checked cpu" in run(sys.executable, ONE_PROCESS, "after", DS_ACCELERATOR=None).stdout


def test_a_plugin_that_deepspeed_alone_would_refuse(tmp_path):
    site = write_package("backend", "acme", tmp_path) / "src"
    module = site / "opdeck_acme/__init__.py"  # the checks expect the CPU's kernels
    module.write_text(module.read_text().replace('("reference",)', '("cpp", "reference")'))
    _distribution(site, "acme", "1", "[opdeck.backends]\nacme = opdeck_acme:AcmeAccelerator")
    code = "import sys, runpy; sys.path.append(sys.argv.pop(1)); runpy.run_path(sys.argv.pop(1))"
    done = run_python(code, site, ONE_PROCESS, "before", DS_ACCELERATOR="acme")
    assert "checked acme" in done.stdout


def test_a_device_that_deepspeed_has_never_heard_of():
    assert "checked sim" in run(sys.executable, ONE_PROCESS, "before", DS_ACCELERATOR="sim").stdout


def test_each_feature_whose_target_has_moved_is_refused_by_name():
    code = """
        import sys, deepspeed, pytest, torch
        from deepspeed.ops import op_builder

        del deepspeed.runtime.zero.partition_parameters._dist_allgather_fn
        del deepspeed.runtime.hybrid_engine.policy_to_ds_container
        del deepspeed.runtime.utils.torch_memory_reserved
        del deepspeed.runtime.zero.utils.ZERO_SUPPORTED_OPTIMIZERS
        del sys.modules["deepspeed.comm.torch"].TorchBackend.inference_all_reduce
        import opdeck

        opdeck.integrations.deepspeed.install()
        x, quantizer = torch.ones(8), op_builder.QuantizerBuilder().load()
        op_builder.ShareMemCommBuilder().load().initialize(1, 0)
        for feature, use in {
            "ZeRO++": lambda: quantizer.quantize(x, 1, 8, quantizer.Symmetric),
            "kernel injection": op_builder.InferenceBuilder().load,
            "inference_all_reduce": lambda: torch.ops.deepspeed.inference_all_reduce_(x),
        }.items():
            with pytest.raises(RuntimeError, match="tested with deepspeed") as refusal:
                use()
            assert f"{feature} does not work with deepspeed" in str(refusal.value)

        (x := torch.ones(8, requires_grad=True)).sum().backward()
        deepspeed.ops.adam.FusedAdam([x], lr=0.5).step()
        assert quantizer.ds_quantize_fp32(x, 1, 16).tolist() == pytest.approx([0.5] * 8, abs=1e-3)
    """
    run_python(code, DS_ACCELERATOR="cpu")


def test_the_import_survives_a_changed_registry_and_leaves_the_bridge_unloaded(tmp_path):
    _distribution(tmp_path, "deepspeed", "0.20.9")
    (tmp_path / "deepspeed").mkdir()
    for name in ("__init__.py", "accelerator.py"):
        (tmp_path / "deepspeed" / name).touch()
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        import deepspeed.accelerator, opdeck

        bridge = "opdeck.integrations.deepspeed."
        assert [name for name in sys.modules if bridge in name] == [bridge + "installation"]
    """
    run_python(code, tmp_path, DS_ACCELERATOR="sim")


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


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_deepspeeds_own_classes_give_the_right_values(backend, tmp_path):
    script = Path(__file__).with_name("own_classes.py")
    assert (
        f"checked {backend}" in run(sys.executable, script, tmp_path, DS_ACCELERATOR=backend).stdout
    )
