import pytest
import torch
from hypothesis import HealthCheck, settings
from models import logits, tiny  # noqa: F401

settings.register_profile(
    "opdeck",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("opdeck")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
