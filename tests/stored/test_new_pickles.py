"""A new pickle names only documented classes, so the source can move without a migration."""

import io
import pickle
import pickletools
import pkgutil
import runpy
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from surface import recorded

import opdeck
from opdeck._migrations.table import PICKLED_NAMES
from opdeck.testing import run_on_ranks

STORED = Path(__file__).parent
# What the releases pickled is a sample of every kind of object.
WHOLE = sorted(
    [
        *STORED.glob("*/whole.pt"),
        *STORED.glob("47f9230/[Fm]*.pt"),
        *STORED.glob("47f9230/tables-*.pt"),
    ]
)


def private_names_in(value):
    torch.save(value, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        (data,) = (archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
    names = {
        argument.replace(" ", ".")
        for opcode, argument, _ in pickletools.genops(data)
        if opcode.code == pickle.GLOBAL.decode()
    }
    ours = {name for name in names if name.startswith("opdeck.")}
    assert ours, "it holds nothing of opdeck's"
    return ours - recorded().keys()


@pytest.mark.parametrize("path", WHOLE, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_an_opened_pickle_is_written_again_under_public_names(path):
    assert private_names_in(torch.load(path, weights_only=False)) == set()


def test_models_that_were_just_made_and_have_run(tmp_path):
    models = {}
    runpy.run_path(str(STORED / "record_training.py"))["record_models"](tmp_path, models, {})
    for name in ("mixtral", "loaded", "lora"):
        models[name].generate(torch.tensor([[3, 9]]), max_new_tokens=3)
    assert private_names_in(models) == set()


def check_tensor_parallel_models():
    for path in sorted(STORED.glob(f"*/split*-{dist.get_rank()}.pt")):
        model = torch.load(path, weights_only=False)
        model.generate(torch.tensor([[3, 9]]), max_new_tokens=3)
        assert private_names_in(model) == set(), path


def test_tensor_parallel_models():
    run_on_ranks(check_tensor_parallel_models, 2)


def test_each_old_name_leads_somewhere():
    for old, new in PICKLED_NAMES.items():
        assert pkgutil.resolve_name(old) is pkgutil.resolve_name(new), old


def test_the_formats_of_release_0_2_0():
    model, logits, optimizer, config = torch.load(STORED / "formats-0.2.0.pt", weights_only=False)
    with torch.no_grad():
        # Another processor's last bit can move one activation code.
        torch.testing.assert_close(model(torch.tensor([[3, 9]])).logits, logits, atol=2e-3, rtol=0)
    assert config.to_dict() == opdeck.QuantizationConfig("int4", exclude=["lm_head"]).to_dict()
    (parameter,) = optimizer.param_groups[0]["params"]
    parameter.grad = torch.ones(3)
    optimizer.step()
    torch.testing.assert_close(parameter.detach(), torch.full((3,), (0.999 - 0.1) * 0.999 - 0.1))
    assert optimizer.state[parameter]["step"] == 2
