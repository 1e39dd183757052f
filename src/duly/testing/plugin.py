"""The pytest plugin."""

from collections.abc import Iterator

import pytest

from duly.testing.jobs import Jobs


@pytest.fixture
def jobs() -> Iterator[Jobs]:
    """Gives every Duly app a fresh store in memory, and runs its jobs when you drain it."""
    with Jobs() as fresh:
        yield fresh
