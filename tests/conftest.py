import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from torch_jit_ops.runtime import _torch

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


@pytest.fixture(autouse=True)
def _warm_path():
    """A test that compiles a dual level must not take the warm path from the tests after it."""
    plain = set(_torch.PLAIN_CUDA)
    yield
    _torch.PLAIN_CUDA.update(plain)


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request):
    with request.param.active() as active:
        yield active
