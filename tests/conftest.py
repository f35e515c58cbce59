import pytest
from hypothesis import HealthCheck, settings

from tests import targets

collect_ignore = ["gpu"]  # `make test-gpu` names that folder

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=5000)
# On a GPU each example compiles kernels of its own, for some seconds.
settings.register_profile("gpu", settings.get_profile("quick"), max_examples=12)
settings.load_profile("quick")


@pytest.fixture(scope="session", params=targets.required())
def target(request):
    """Each backend that this run must cover. One that cannot run is an error, never a skip."""
    return targets.open_target(request.param)
