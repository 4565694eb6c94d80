import warnings

import pytest
from serving import save_tiny, serving

from opdeck.inject.batching.requests import Limits


@pytest.fixture(autouse=True)
def plain_completions_do_not_warn():
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)  # by OpenAI, not by us


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture(scope="session")
def shared_server(llama):
    limits = Limits(max_batch=4, cache_tokens=4096)
    with serving(llama, limits=limits, max_queue=4, max_body_bytes=2**20) as running:
        assert running.model.path == "continuous batching, with a graph for each step"
        yield running


@pytest.fixture
def server(shared_server):
    """Every test must leave it empty."""
    yield shared_server
    shared_server.wait_for(status="ok", sequences=0, running=0, waiting=0, tokens_in_use=0)
