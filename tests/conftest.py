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
    if request.param and DEVICE != "cpu":
        pytest.skip("The fast path is for the CPU.")
    return request.param
