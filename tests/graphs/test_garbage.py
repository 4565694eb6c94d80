"""The collector is off during traces and captures, and whatever happens it comes on again."""

import gc
import os
import threading
from contextlib import contextmanager
from unittest import mock

import pytest

from opdeck.graphs.garbage import collecting_no_garbage


@pytest.fixture(autouse=True)
def collector():
    gc.enable()
    yield
    gc.enable()


@contextmanager
def another_threads_pause():
    has_begun, may_end = threading.Event(), threading.Event()

    def pause():
        with collecting_no_garbage():
            has_begun.set()
            may_end.wait()

    thread = threading.Thread(target=pause)
    with collecting_no_garbage():  # the first to begin is not the last to end
        thread.start()
        has_begun.wait()
    try:
        yield
    finally:
        may_end.set()
        thread.join()


def states_in_and_after_a_pause():
    with collecting_no_garbage():
        within = gc.isenabled()
    return within, gc.isenabled()


@pytest.mark.parametrize("is_on", [True, False])
def test_it_stays_off_until_the_last_thread_has_done(is_on):
    (gc.enable if is_on else gc.disable)()
    with another_threads_pause():
        assert not gc.isenabled()
    assert gc.isenabled() == is_on


def test_an_inner_pause_holds_though_the_program_has_turned_it_on():
    with collecting_no_garbage():
        gc.enable()
        assert states_in_and_after_a_pause() == (False, False)
    assert gc.isenabled()


def test_an_interruption_as_a_pause_begins_leaves_it_on():
    def interrupted(disable=gc.disable):
        disable()
        raise KeyboardInterrupt

    with mock.patch.object(gc, "disable", interrupted), pytest.raises(KeyboardInterrupt):
        states_in_and_after_a_pause()
    assert gc.isenabled()
    assert states_in_and_after_a_pause() == (False, True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_on", [True, False])
@pytest.mark.parametrize("pause", [another_threads_pause, collecting_no_garbage])
def test_a_forked_child_does_not_inherit_a_pause(pause, is_on):
    (gc.enable if is_on else gc.disable)()
    with pause():
        if (child := os.fork()) == 0:
            states = None
            try:
                states = (gc.isenabled(), *states_in_and_after_a_pause())
            finally:
                os._exit(states != (is_on, False, is_on))
        assert not gc.isenabled()
    assert os.waitpid(child, 0)[1] == 0
