import gc

import pytest
import torch as th
from hypothesis import HealthCheck, settings

from tests.support import ALGORITHMS, DEVICE

th.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(params=ALGORITHMS, ids=lambda cls: cls.__name__)
def cls(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["fast", "general"])
def fast_path(request):
    return request.param


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk all that torch and pandas have imported.


def pytest_runtest_setup(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if DEVICE != "cpu" and (parameters.get("fast_path") or item.get_closest_marker("fast_path")):
        pytest.skip("The fast path is for the CPU.")
