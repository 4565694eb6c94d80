"""A real model on the wheel under Wine, against this checkout on Linux. Run it on Linux."""

import pytest
from windows.decoders import MODES, check_same_tokens, on_both_systems


@pytest.fixture(scope="module")
def decoders(tmp_path_factory):
    with on_both_systems(tmp_path_factory.mktemp("model")) as pair:
        yield pair


@pytest.mark.parametrize("mode", MODES)
def test_windows_decodes_linuxs_tokens_on_native_kernels_in_a_graph(decoders, mode):
    check_same_tokens(*decoders, mode, 64)
