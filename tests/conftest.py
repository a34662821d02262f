"""Ray-free tests run first; the others share one Ray, which stays on loopback."""

import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "ray_cluster" in item.fixturenames)


@pytest.fixture(params=["auto", pytest.param("ray", marks=pytest.mark.slow)])
def transport(request):
    return request.param


@pytest.fixture
def interruptible():
    """Makes SIGINT raise KeyboardInterrupt. A shell's background jobs start with the signal ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


@pytest.fixture(scope="session")
def ray_cluster():
    import ray

    from headrace.cluster.embedded_ray import start_embedded

    start_embedded(num_cpus=16)
    yield
    ray.shutdown()
