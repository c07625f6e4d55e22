import pytest
import torch
from hypothesis import HealthCheck, settings

from .support.backends import BACKENDS

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request):
    with request.param.active() as active:
        yield active
