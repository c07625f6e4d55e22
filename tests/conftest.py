import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from .support.backends import BACKENDS

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "sanitize: small cases that touch every kind of kernel, for compute-sanitizer")
    if not os.environ.get("DGJIT_CACHE_DIR"):
        os.environ["DGJIT_CACHE_DIR"] = str(config.rootpath / ".pytest_cache" / "kernels")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request):
    with request.param.active() as active:
        yield active
