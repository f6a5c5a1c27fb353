import os

os.environ.setdefault("DS_ACCELERATOR", "cpu")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch
from helpers import leftovers
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _seeded_and_leaves_no_trace():
    torch.manual_seed(0)
    yield
    assert leftovers() == []


@pytest.fixture(autouse=True, scope="session")
def _no_progress_lines():
    """Progress lines follow the clock, so they would make stderr depend on the machine's speed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("patchprof.cli.progress._PATIENCE", 24 * 3600)
        yield
