"""How low layers learn a device's traits. backends/lazy_checks.py shows what each one does."""

import pytest
import torch

from opdeck._utils.devices import HOST_TRAITS, is_eager, traits_of
from opdeck.accelerator import (
    BackendUnavailableError,
    DeviceTraits,
    TorchAccelerator,
    selection,
    set_accelerator,
)
from opdeck.backends.cpu import CPUAccelerator
from opdeck.backends.cuda import CUDAAccelerator


class Acme(CPUAccelerator):
    name = device_type = "acme"
    traits = DeviceTraits(eager=True, known_to_libraries=True)
    started = 0

    def __init__(self):
        type(self).started += 1


@pytest.fixture(autouse=True)
def nothing_chosen(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setattr(selection, "_choice", None)
    monkeypatch.setattr(selection, "find_backends", lambda: {"acme": lambda: Acme})
    monkeypatch.setattr(Acme, "started", 0)


def test_the_hosts_traits_need_no_backend():
    assert traits_of("cpu") is traits_of("meta") is HOST_TRAITS
    assert selection._choice is None


def test_a_backend_that_is_not_chosen_is_started_once():
    assert traits_of("acme") is traits_of("acme") is Acme.traits
    assert (Acme.started, selection.get_accelerator().name) == (1, "cpu")


def test_a_device_with_no_backend_gets_the_cautious_traits():
    assert traits_of("unheard_of") == DeviceTraits() and not is_eager("unheard_of")


def test_only_a_backend_of_the_same_device_inherits_traits():
    assert type("Tuned", (CPUAccelerator,), {"name": "tuned"}).traits is HOST_TRAITS
    assert type("Other", (CPUAccelerator,), {"device_type": "other"}).traits == DeviceTraits()


def test_a_mixins_traits_are_kept():
    lazy = type("Lazy", (), {"traits": DeviceTraits(compiles_steps=True)})
    assert type("Other", (lazy, CPUAccelerator), {"device_type": "other"}).traits is lazy.traits


def test_a_plugin_that_declares_none_has_the_traits_of_our_backend_for_its_device():
    members = {"name": "mine", "device_type": "cuda"}
    set_accelerator(type("Mine", (TorchAccelerator,), members)())
    assert traits_of("cuda") is CUDAAccelerator.traits
    cautious = DeviceTraits(known_to_libraries=True)
    set_accelerator(type("Mine", (TorchAccelerator,), {**members, "traits": cautious})())
    assert traits_of("cuda") is cautious


def test_traits_of_another_type_are_refused_and_nothing_is_chosen():
    with pytest.raises(BackendUnavailableError, match="Loose's traits must be a DeviceTraits"):
        set_accelerator(type("Loose", (Acme,), {"traits": {"eager": True}})())
    assert selection._choice is None


def test_the_traits_follow_a_change_of_accelerator():
    assert is_eager("acme")
    set_accelerator(type("Lazy", (Acme,), {"traits": DeviceTraits(known_to_libraries=True)})())
    assert not is_eager("acme")


def test_a_compiled_function_may_be_the_first_to_ask():
    def function(x):
        return x + is_eager("acme") + 2 * is_eager("unheard_of")

    assert torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(())) == 1


@pytest.mark.parametrize("known", [False, True])
def test_a_device_that_libraries_know_asks_for_no_patch(monkeypatch, known):
    monkeypatch.setattr(selection, "install_patches", (asked := []).append)
    monkeypatch.setattr(Acme, "traits", DeviceTraits(known_to_libraries=known))
    traits_of("acme")
    assert bool(asked) != known


@pytest.mark.parametrize(
    "trait", [{"packages": "torch_acme"}, {"packages": ("acme.core",)}, {"packed_int4_dims": 3}]
)
def test_a_bad_trait_is_refused_by_name(trait):
    with pytest.raises(ValueError, match=next(iter(trait))):
        DeviceTraits(**trait)
