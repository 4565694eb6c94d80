"""Whatever a C++ kernel throws reaches Python as an error that torch itself has raised.

tests/machines/test_other_runtime.py runs this again on libraries with a C++ runtime of their own.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from op_builder.failing_op import FailingBuilder, boxed_by_hand, copy_positive, fail
from support import native_only

import opdeck
from opdeck._utils.torch_internals import has_kernel
from opdeck.op_builder import KernelError
from opdeck.op_builder.checks import ArgumentError

uses_native_kernels = native_only("replay")

ERRORS = {
    1: (ArgumentError, "opdeck: größe 1 is refused"),
    2: (RuntimeError, "opdeck failed: no fault of yours"),
    3: (RuntimeError, "torch's own macro, way 3"),
    4: (RuntimeError, "x" * 100_000),
    5: (RuntimeError, "opdeck failed: a kernel threw something that is not a std::exception"),
    6: (RuntimeError, "opdeck failed: there is not enough memory"),
}


@pytest.fixture(autouse=True)
def native_on_two_threads():
    assert set(FailingBuilder().kernel().operators.values()) == {"cpp"}
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def error_of(function, *args):
    with pytest.raises(RuntimeError) as caught:
        function(*args)
    return type(caught.value), str(caught.value)


@pytest.mark.parametrize("way", ERRORS)
def test_each_way_to_fail_keeps_its_words_and_lets_go_of_the_arguments(way, capfd):
    x = torch.rand(100)
    kind, message = error_of(fail, x, x, [x, x], way)
    assert kind is ERRORS[way][0]
    assert message.endswith(ERRORS[way][1]) if way == 3 else message == ERRORS[way][1]
    assert x._use_count() == 1
    assert capfd.readouterr() == ("", "")
    assert torch.equal(fail(x, x, [x], 0), x)


@pytest.mark.parametrize("call", [lambda x: copy_positive(x, 0), boxed_by_hand])
@pytest.mark.parametrize("position", [0, 999])
def test_a_worker_thread_may_refuse(call, position):
    x = torch.rand(1000)
    x[position] = -1
    assert error_of(call, x) == (ArgumentError, f"opdeck: value {position} is negative")


def test_threads_that_fail_at_once_each_get_their_own_error():
    def refusal_at(position):
        x = torch.zeros(200).index_fill_(0, torch.tensor(position), -1)
        return error_of(copy_positive, x, 0)[1]

    with ThreadPoolExecutor(4) as pool:
        messages = list(pool.map(refusal_at, range(200)))
    assert messages == [f"opdeck: value {position} is negative" for position in range(200)]


@pytest.mark.parametrize(("size", "position"), [(5, 3), (1000, 0), (1000, 999)])
def test_a_task_of_another_library_fails_in_a_graph(size, position):
    """The larger task is shared among the replay's threads."""
    cpu, x, total = opdeck.get_accelerator(), torch.ones(size), torch.zeros(size)
    graph = cpu.create_graph()
    with cpu.capture_to_graph(graph):
        total.add_(copy_positive(x, 0))
    x[position] = -1
    assert error_of(cpu.replay_graph, graph) == (
        ArgumentError,
        f"opdeck: value {position} is negative",
    )
    before = total.clone()
    x.fill_(2)
    cpu.replay_graph(graph)
    assert torch.equal(total, before + 2)
    assert before.min() >= 0  # the step after the one that failed did not run


def test_if_torch_refuses_one_kernel_none_is_registered():
    kernel = FailingBuilder().kernel()
    space = torch.library.Library("refused", "FRAGMENT")
    space.define(FailingBuilder.schemas[0])
    kernel.library.set_bad_name(1)
    try:
        with pytest.raises(KernelError, match="could not be registered"):
            kernel.register("refused")
    finally:
        kernel.library.set_bad_name(0)
    assert not has_kernel("refused::fail", "CPU")
    unregister = kernel.register("refused")
    assert has_kernel("refused::fail", "CPU")
    unregister()
