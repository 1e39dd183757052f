"""The soak tells a leak from a size that has levelled off."""

import os
import subprocess
import sys

import pytest

from tests.chaos.fleet import SHORTEN_RETENTION
from tests.chaos.soak import SAMPLES, keeps_growing


@pytest.mark.parametrize(
    ("size_at", "is_leak"),
    [
        pytest.param(lambda part: 3.5 * part, True, id="steady"),
        pytest.param(lambda part: int(6 * part), True, id="in steps"),
        pytest.param(lambda part: 2.5 * part, False, id="within the allowance"),
        pytest.param(lambda part: 30 * min(part, 0.3), False, id="warming up"),
        pytest.param(lambda part: 5 * (part > 0.6), False, id="one burst"),
    ],
)
def test_only_growth_that_goes_on_is_a_leak(size_at, is_leak):
    sizes = [size_at(number / SAMPLES) for number in range(SAMPLES)]
    assert keeps_growing(sizes, allowed=1) is is_leak


def test_each_period_that_the_soak_shortens_exists():
    # The soak does this in sitecustomize, where Python prints an error and carries on.
    environment = os.environ | {"DULY_URL": "postgresql://"}
    subprocess.run([sys.executable, "-c", SHORTEN_RETENTION], env=environment, check=True)
