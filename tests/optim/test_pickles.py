import pickle
import pickletools

import pytest
import torch
from torch.testing import assert_close

from opdeck import optim


def step(optimizer):
    (group,) = optimizer.param_groups
    for param in group["params"]:
        param.grad = torch.linspace(-1, 1, 5)
    optimizer.step()
    return group["params"]


@pytest.mark.parametrize("name", optim.__all__)
def test_a_pickle_names_only_the_public_class_and_resumes(name):
    params = [torch.ones(5, requires_grad=True) for _ in range(8)]  # enough to be packed
    step(optimizer := getattr(optim, name)(params, lr=0.1))
    pickled = pickle.dumps(optimizer, protocol=2)
    names = {argument for code, argument, _ in pickletools.genops(pickled) if code.name == "GLOBAL"}
    assert {each for each in names if each.startswith("opdeck")} == {f"opdeck.optim {name}"}
    assert_close(step(pickle.loads(pickled)), step(optimizer), rtol=0, atol=0)


def test_a_later_version_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(optim.FusedLion, "_PICKLE_VERSION", 2)
        pickled = pickle.dumps(optim.FusedLion([torch.ones(5)]))
    with pytest.raises(ValueError, match="FusedLion has version 2"):
        pickle.loads(pickled)
