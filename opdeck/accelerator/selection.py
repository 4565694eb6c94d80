"""Which backend serves this process: `set_accelerator()`, DS_ACCELERATOR, or the best probe."""

import os
import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from opdeck import op_builder
from opdeck._utils.devices import (
    HOST_TYPES,
    UNDECLARED_TRAITS,
    DeviceTraits,
    add_drivers,
    target_resolvers,
    traits_resolvers,
)
from opdeck._utils.patching import Need, install_patches
from opdeck._utils.settings import clean, setting
from opdeck._utils.text import nearest

from .abstract import Accelerator
from .discovery import Loader, check_interface, find_backends, import_extension, own_backends
from .errors import BackendUnavailableError, UnusableDeviceError, describe

VARIABLE = "DS_ACCELERATOR"

T = TypeVar("T")


class BackendStatus(NamedTuple):
    """One backend's entry in `backend_report()`.

    Attributes:
        available: Whether it can run on this machine.
        chosen: Whether it is this process's accelerator.
        reason: What its probe found, and why it was or was not chosen.
    """

    available: bool
    chosen: bool
    reason: str


class _Choice:
    def __init__(self, accelerator: Accelerator, how: str) -> None:
        self.accelerator = accelerator
        self.how = how
        # The backends of the other device types that have been asked for.
        self.others: dict[str, Accelerator | None] = {}


_choice: _Choice | None = None
_failures: dict[str, str] = {}  # why detection skipped each backend
_choosing = False
_lock = threading.RLock()


def get_accelerator() -> Accelerator:
    """This process's `Accelerator`, which the first call chooses.

    It is the one given to `set_accelerator()`, or else the one named by `DS_ACCELERATOR`, or else
    the available backend with the highest priority. Case, spaces and quotes in the variable are
    ignored. Detection is thread-safe, and warns only about a GPU that is present but unusable.

    Detection creates no device context, so the process can still fork. The exception is a machine
    without the vendor's management library (NVML, amdsmi or Level Zero Sysman), where torch starts
    the driver to count the devices.

    Raises:
        BackendUnavailableError: If `DS_ACCELERATOR` names a backend that is unknown or cannot run.
    """
    return (_choice or _choose_once()).accelerator


def set_accelerator(accelerator: Accelerator | str) -> None:
    """Choose the process's accelerator. This overrides `DS_ACCELERATOR`.

    Args:
        accelerator: A backend's name, or an instance, which needs no entry point.

    Raises:
        BackendUnavailableError: If the named backend is unknown or cannot run.
    """
    from opdeck.op_builder.selection.dispatch import reset_kernels  # slow to import

    global _choice
    with _lock:
        if isinstance(accelerator, str):
            accelerator = _start_named(accelerator, f"set_accelerator({accelerator!r})")
        if not isinstance(accelerator, Accelerator):
            raise TypeError(
                f"set_accelerator takes an Accelerator instance or a name, not {accelerator!r}"
            )
        check_interface(accelerator)
        _choice = _Choice(accelerator, "chosen by set_accelerator()")
    _apply_traits(accelerator)
    reset_kernels()


def backend_report() -> dict[str, BackendStatus]:
    """Every backend's `BackendStatus`, by name, as `opdeck report` shows it.

    If `DS_ACCELERATOR` names a backend that cannot run, none is marked as chosen.
    """
    with _lock:
        try:
            choice = _choose_once()
            chosen, how = choice.accelerator, choice.how
            winner, why_not = chosen.name.lower(), f"{chosen.name} was {how}"
        except BackendUnavailableError:
            winner, why_not = None, f"{VARIABLE} asks for {setting(VARIABLE)!r}"
        report = {name: _status(name, load, why_not) for name, load in find_backends().items()}
        if winner is not None:
            try:
                how = f"{how}: {_guarded(chosen.probe)}"
            except BackendUnavailableError as error:
                how = f"{how}, although {error}"
            report[winner] = BackendStatus(chosen.is_available(), True, how)
        return report


def _status(name: str, load: Loader, why_not: str) -> BackendStatus:
    if name in _failures:
        return BackendStatus(False, False, _failures[name])
    try:
        backend = _guarded(load)
        found = _guarded(backend.probe)
    except BackendUnavailableError as error:
        return BackendStatus(False, False, str(error))
    if backend.priority is None:
        why_not = f"used only when asked for: {VARIABLE}={name}"
    return BackendStatus(True, False, f"{found}; {why_not}")


def _choose_once() -> _Choice:
    global _choice, _choosing
    with _lock:
        if _choice is None:
            if _choosing:
                raise BackendUnavailableError("get_accelerator() was called while a backend loaded")
            _choosing = True
            try:
                _choice = _choose()
            finally:
                _choosing = False
        return _choice


def _choose() -> _Choice:
    wanted = os.environ.get(VARIABLE, "")
    if clean(wanted):
        return _Choice(_start_named(wanted, f"{VARIABLE}={wanted!r}"), f"chosen by {VARIABLE}")
    ranked = []
    for name, load in find_backends().items():
        try:
            priority = _guarded(load).priority
        except BackendUnavailableError as error:
            _failures[name] = str(error)
            continue
        if priority is not None:
            ranked.append((priority, name, load))
    for _, name, load in sorted(ranked, key=lambda entry: -entry[0]):
        try:
            return _Choice(_start(load), "detected as the best available")
        except BackendUnavailableError as error:
            _failures[name] = str(error)
            if isinstance(error.__cause__, UnusableDeviceError):
                message = f"opdeck does not use the {name} device: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=4)
    raise BackendUnavailableError(f"no backend is available: {_failures}")


def _start_named(wanted: str, source: str) -> Accelerator:
    name = clean(wanted)
    load = own_backends().get(name) or find_backends().get(name)
    try:
        load = load or _guarded(lambda: import_extension(name))
        if load is None:
            raise BackendUnavailableError(_no_such_backend(name))
        return _start(load)
    except BackendUnavailableError as error:
        choices = ", ".join(sorted(filter(str.isidentifier, find_backends())))
        raise BackendUnavailableError(
            f"{source}: {error}. The choices are {choices}; leave {VARIABLE} unset to detect one."
        ) from error.__cause__


def _no_such_backend(name: str) -> str:
    if ":" in name:
        return "a backend's name has no device index (set_device() picks the device)"
    meant = nearest(name, find_backends(), cutoff=0.7)
    return "there is no such backend" + (f" (did you mean {meant}?)" if meant else "")


def _start(load: Loader) -> Accelerator:
    def start() -> Accelerator:
        backend = load()
        backend.probe()
        accelerator = backend()
        if not accelerator.is_available():
            raise BackendUnavailableError("its is_available() is false")
        return accelerator

    accelerator = _guarded(start)
    _apply_traits(accelerator)
    return accelerator


def _apply_traits(accelerator: Accelerator) -> None:
    # Traits describe a device, so those of opdeck's own backend hold for a plugin of it too.
    is_undeclared = accelerator.traits is UNDECLARED_TRAITS
    if is_undeclared and (load := own_backends().get(accelerator.device_type)):
        accelerator.traits = load().traits
    add_drivers(accelerator.traits.packages)
    # Other libraries may fail on a device type that they have not heard of.
    if not (accelerator.device_type in HOST_TYPES or accelerator.traits.known_to_libraries):
        install_patches(Need.ADDED_DEVICE)


def _guarded(step: Callable[[], T]) -> T:
    """Runs a vendor's code. Its error and warnings become one `BackendUnavailableError`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return step()
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            notes = dict.fromkeys(" ".join(str(note.message).split()) for note in caught)
            raise BackendUnavailableError("; ".join([describe(error), *notes])) from error


def accelerator_for(device_type: str | None) -> Accelerator | None:
    """The backend for a tensor on `device_type`, which need not be the chosen one."""
    choice = _choice or _choose_once()
    if device_type is None or device_type == choice.accelerator.device_type:
        return choice.accelerator
    if device_type not in choice.others:
        with _lock:
            if device_type not in choice.others:
                choice.others[device_type] = _start_for(device_type)
    return choice.others[device_type]


def _start_for(device_type: str) -> Accelerator | None:
    own = own_backends()
    candidates = [own[device_type]] if device_type in own else find_backends().values()
    for load in candidates:
        try:
            if getattr(_guarded(load), "device_type", None) == device_type:
                return _start(load)
        except BackendUnavailableError:
            continue
    return None


def mark_step(device: torch.device) -> None:
    """Ends a step on a tensor's device, if that is a lazy one."""
    if device.type not in HOST_TYPES and (accelerator := accelerator_for(device.type)):
        accelerator.mark_step()


def _target_for(device_type: str | None) -> "op_builder.Target":
    if accelerator := accelerator_for(device_type):
        return accelerator.op_target()
    name = str(device_type)
    return op_builder.Target(name=name, device_type=name, technologies=("reference",))


def _traits_for(device_type: str) -> DeviceTraits:
    accelerator = accelerator_for(device_type)
    return accelerator.traits if accelerator else UNDECLARED_TRAITS


def _after_fork() -> None:
    """The thread that held the lock does not exist in the child."""
    global _lock, _choosing
    _lock, _choosing = threading.RLock(), False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
target_resolvers[:] = [_target_for]
traits_resolvers[:] = [_traits_for]
