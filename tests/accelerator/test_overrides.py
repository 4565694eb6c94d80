"""A plugin that knows only DeepSpeed's parameters takes torch.cuda's too."""

import copy
import functools
import inspect
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from opdeck.accelerator import DeviceProperties
from opdeck.accelerator.events import with_all_options
from opdeck.backends.cpu import CPUAccelerator


class TimingEvent:
    def __init__(self, enable_timing=True):
        self.enable_timing = enable_timing


class Mixin:
    def memory_stats(self, device_index=None):
        return {"allocated_bytes.all.current": 100 + (device_index or 0)}


class Plugin(Mixin, CPUAccelerator):
    """Each override returns what it was given."""

    def synchronize(self, device_index=None):
        return device_index

    def set_device(self, device_index):
        return device_index

    def current_stream(self, device=None):
        return device

    def default_stream(self, *args, **options):
        return super().default_stream(*args, **options)

    def set_rng_state(self, new_state, index=None):
        return new_state, index

    def memory_summary(self, device_index=None, abbreviated=False):
        return device_index, abbreviated

    def is_bf16_supported(self):
        return "asked"

    def get_device_properties(self, device_index=None):
        return SimpleNamespace(name="nova", total_memory=device_index, tiles=4)

    @property
    def Event(self):
        return TimingEvent


class Child(Plugin):
    def synchronize(self, device_index=None):
        return "child", super().synchronize(device_index)


@pytest.mark.parametrize("device", [3, np.int64(3), "3", "cpu:3", torch.device("cpu", 3)], ids=repr)
def test_an_override_gets_an_integer(device):
    plugin = Plugin()
    for member in (plugin.synchronize, plugin.set_device, plugin.current_stream):
        found = [member(device), member(device=device), member(device_index=device)]
        assert found == [3] * 3 and {*map(type, found)} == {int}
    assert plugin.memory_allocated(device=device) == plugin.memory_allocated(device) == 103
    assert plugin.set_rng_state("state", device=device) == ("state", 3)
    assert plugin.set_rng_state(new_state="state", device=device) == ("state", 3)
    assert plugin.memory_summary(device, True) == (3, True)
    assert plugin.memory_summary(abbreviated=True, device=device) == (3, True)
    assert plugin.default_stream(device=device) is plugin.default_stream()
    assert Child().synchronize(device=device) == ("child", 3)


def test_no_device_means_the_current_one():
    plugin = Plugin()
    plugin._selected = 2
    assert plugin.synchronize() is plugin.synchronize(device=None) is None
    assert plugin.synchronize(-1) == plugin.synchronize("cpu") == plugin.set_device(None) == 2


def test_both_keywords_or_another_kind_of_device_are_refused():
    for call in (Plugin().synchronize, Plugin().current_stream, Plugin().memory_allocated):
        with pytest.raises(TypeError, match="device or device_index, not both"):
            call(0, device=0)
        with pytest.raises(TypeError, match="device or device_index, not both"):
            call(device_index=0, device=0)
        with pytest.raises(ValueError, match="expected a cpu device, not cuda:0"):
            call(device="cuda:0")


def test_its_signatures_show_what_they_take():
    shown = inspect.signature(Plugin().memory_summary).parameters
    assert list(shown) == ["device_index", "abbreviated", "device"]
    assert list(inspect.signature(Plugin().current_stream).parameters) == ["device_index", "device"]
    assert list(inspect.signature(Plugin().is_bf16_supported).parameters) == ["including_emulation"]
    assert Plugin().is_bf16_supported(including_emulation=False) == "asked"


def test_an_override_keeps_its_own_keyword_decorator_and_cache():
    def logged(method):
        return lambda *args, **options: method(*args, **options)

    class Decorated(CPUAccelerator):
        def set_device(self, ordinal):
            return ordinal

        def device_name(self, device_index=None):
            return device_index

        @logged
        def synchronize(self, device_index=None):
            return device_index

        @functools.cache  # noqa: B019
        def get_device_properties(self, device_index=None):
            return SimpleNamespace(**vars(super().get_device_properties()), tiles=device_index)

    plugin = Decorated()
    assert plugin.set_device(ordinal=2) == plugin.synchronize(device="cpu:2") == 2
    assert plugin.device_name("2") == 2  # as ZeRO passes LOCAL_RANK
    found = [plugin.get_device_properties(device=3), plugin.get_device_properties("cpu:3")]
    assert {type(each) for each in found} == {DeviceProperties} and found[0].tiles == 3
    assert plugin.get_device_properties.cache_info().hits == 1


def test_a_mixin_keeps_its_place_in_the_order_of_bases():
    class Doubling(Mixin, CPUAccelerator):
        def memory_stats(self, device_index=None):
            return {key: 2 * value for key, value in super().memory_stats(device_index).items()}

    class Both(Plugin, Doubling):
        pass

    assert Both().memory_allocated(device=1) == 202


def test_its_own_event_class_is_left_alone():
    assert Plugin().Event is TimingEvent

    class Unlike:
        def __init__(self, stream=None, enable_timing=False): ...

    class Open:
        def __init__(self, **options): ...

    assert [*map(with_all_options, (Unlike, Open, int))] == [Unlike, Open, int]


def test_a_modules_events_take_cudas_options_and_stay_its_own():
    kind = with_all_options(TimingEvent)
    assert [*inspect.signature(kind).parameters] == [
        *inspect.signature(torch.cuda.Event).parameters
    ]
    event = kind(False, blocking=True, external=True)
    assert type(event) is TimingEvent and not event.enable_timing and isinstance(event, kind)
    assert kind().enable_timing  # its own default
    assert kind is with_all_options(TimingEvent) and not isinstance(object(), kind)

    class Derived(kind):
        pass

    assert type(Derived()) is Derived and not isinstance(event, Derived)


def test_its_properties_gain_every_field_and_keep_their_own():
    found = Plugin().get_device_properties(device="cpu:7")
    for each in (found, copy.deepcopy(found), pickle.loads(pickle.dumps(found))):
        assert type(each) is DeviceProperties and each in {found}
        assert (each.name, each.total_memory, each.major, each.tiles) == ("nova", 7, 0, 4)
    with pytest.raises(AttributeError, match="no field 'tile'"):
        _ = found.tile


@pytest.mark.parametrize(("backend", "expected"), [(CPUAccelerator, 1), (Plugin, 2), (Child, 4)])
def test_only_an_override_costs_a_call(backend, expected):
    synchronize, events = backend().synchronize, []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        synchronize()
    finally:
        sys.setprofile(None)
    assert events.count("call") == expected
