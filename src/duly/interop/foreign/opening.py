"""Builds the `Core` through which commands see another job system's queues."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress

from duly.client.core import Core, JobSystem
from duly.interop.foreign.layout import Layout
from duly.interop.foreign.metrics import ForeignMetrics
from duly.interop.foreign.system import System
from duly.model.errors import Error, InvalidArguments, InvalidJob, Unavailable
from duly.observe.alerts.channels import PagerDuty, Slack, Webhook
from duly.stores import resolve

_CHANNELS: dict[str, Callable[[str], Webhook]] = {
    "DULY_ALERT_WEBHOOK": Webhook,
    "DULY_ALERT_SLACK": Slack,
    "DULY_ALERT_PAGERDUTY": PagerDuty,
}


def open_foreign(system: System, broker: str, layout: Layout, *, lasting: bool) -> Core:
    """A `lasting` command keeps running: it sends alerts, and shares records via $DULY_URL."""
    hooks = [_hook(name) for name in _CHANNELS if lasting and os.environ.get(name, "").strip()]
    if not (url := os.environ.get("DULY_URL") if lasting else None):
        try:
            folder = tempfile.mkdtemp(prefix="duly-")
        except OSError as error:
            other_way = ", or DULY_URL to a store" if lasting else ""
            raise Error(
                f"Watching {system.name} needs a place for Duly's records: {error.strerror}. "
                f"Set TMPDIR to a folder that can be written to{other_way}."
            ) from None
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        url = f"sqlite:///{folder}/records.db"
    core = Core(resolve(url), system.name.lower(), None)
    core.store.must_be_durable = False  # It holds no job, and is often the watched system's Redis.
    core.store.migrate()
    core.system, core.catalog = JobSystem(system.name, has_jobs=False, url=broker), layout.catalog
    core.external_metrics = ForeignMetrics(system, layout, core.store)
    core.hooks["alert"] += hooks
    if lasting:
        with suppress(Unavailable):  # It is reported, and tried again, once the command runs.
            core.metrics.stats()  # Finds the queues, so that their pools' names are checked now.
    return core


def _hook(variable: str) -> Webhook:
    try:
        return _CHANNELS[variable](os.environ[variable].strip())
    except InvalidJob:
        raise InvalidArguments(
            f"${variable} must be an http:// or https:// URL, with no spaces, user or password."
        ) from None
