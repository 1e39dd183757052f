"""Cuts each period for which Duly keeps something, so that a soak can see its store level off."""

import os

from duly.autoscale.controller import journal
from duly.brokers import delivered, job_records
from duly.features import statistics
from duly.features.steps import closing
from duly.features.workflows import keys
from duly.model import finalizers
from duly.worker import run_counts

_PERIODS = (
    (journal, "_DECISION_TTL"),
    (statistics, "KEPT"),
    (run_counts, "_RECOVERED_KEPT"),
    (finalizers, "CANCELLED_KEPT"),
    (keys, "_SHORTEST"),
    (closing, "_REDELIVERED_WITHIN"),
    (delivered, "_DISORDER"),
    (job_records, "_KEPT"),
)


def shorten(seconds):
    for module, name in _PERIODS:
        assert getattr(module, name) > seconds, name
        setattr(module, name, seconds)
    if os.environ["DULY_URL"].startswith("postgres"):
        from duly.stores.postgres.schema import _MACROS  # The others have no use for its driver.

        assert int(_MACROS["$KEPT"]) > 1000 * seconds
        _MACROS["$KEPT"] = str(1000 * seconds)
