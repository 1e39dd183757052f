"""What a user's program or script can depend on. A line of surface.txt is never taken back."""

from tests.support.surface import SNAPSHOT, surface


def test_nothing_public_is_gone_or_changed():
    assert set(SNAPSHOT.read_text().splitlines()) - set(surface()) == set()


def test_nothing_became_public_by_accident():
    """To add something on purpose, run `python -m tests.support.surface`."""
    assert set(surface()) - set(SNAPSHOT.read_text().splitlines()) == set()
