"""Keeps a dashboard inside its test: it starts no thread, and reaches no broker."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from duly.brokers.combined import AllBackends
from duly.client.core import Core


@contextmanager
def contained() -> Iterator[None]:
    # Imported late, since pytest loads this package for every project that has Duly.
    from duly.autoscale.controller.recommender import Recommender

    with (
        patch.object(Core, "backends", property(_only_the_store)),
        # Their threads would outlive the test, and go on to read the app's real store.
        patch.object(Recommender, "decisions", Recommender.decide_once),
        patch.object(Recommender, "recommendations", Recommender.decide_once),
    ):
        yield


def _only_the_store(core: Core) -> AllBackends:
    return AllBackends(core.store, core.brokers, only=(), checks=core.health_checks)
