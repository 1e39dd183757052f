"""Cuts each period for which Duly keeps something, so that a soak can see its store level off."""

from duly.autoscale.controller import journal
from duly.brokers import delivered, job_records
from duly.features import statistics
from duly.features.steps import closing
from duly.features.workflows import keys

_PERIODS = (
    (journal, "_DECISION_TTL"),
    (statistics, "KEPT"),
    (keys, "_SHORTEST"),
    (closing, "_REDELIVERED_WITHIN"),
    (delivered, "_DISORDER"),
    (job_records, "_KEPT"),
)


def shorten(seconds):
    for module, name in _PERIODS:
        assert getattr(module, name) > seconds, name
        setattr(module, name, seconds)
