"""Every tuned variant under the thread sanitizer."""

import pytest

from pacx.kernels.cupy_raw.plan.choice import VARIANTS
from tests.cupy_raw.test_sanitizers import sanitized

pytestmark = pytest.mark.linux

MODULE = "tests.cupy_raw.sanitized_variant"


def case(variant, number):
    """Building a variant for the sanitizer is slow, so one stands for the rest."""
    usual = (variant.name, number) == ("pool_few_channels", 0)
    marks = () if usual else pytest.mark.exhaustive
    return pytest.param(variant.name, str(number), marks=marks, id=f"{variant.name}-{number}")


@pytest.mark.parametrize(
    ("name", "number"), [case(v, number) for v in VARIANTS for number in range(len(v.samples))]
)
def test_a_sample_has_no_race(name, number):
    result = sanitized("thread", name, number, module=MODULE)
    assert result.returncode == 0, result.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [variant.name for variant in VARIANTS])
def test_missing_barriers_are_caught(name):
    result = sanitized("thread", name, "0", "__syncthreads();", ";", module=MODULE)
    assert "data race" in result.stderr
