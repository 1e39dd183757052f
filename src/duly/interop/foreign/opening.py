"""An app for a system that has none."""

import atexit
import os
import shutil
import tempfile
from typing import cast

from duly.api.core import Core
from duly.interop.foreign.layout import Layout
from duly.interop.foreign.system import System
from duly.interop.foreign.watch import Watch
from duly.observe.channels import PagerDuty, Slack, Webhook
from duly.stores import resolve
from duly.stores.protocol import Store

_CHANNELS = {
    "DULY_ALERT_WEBHOOK": Webhook,
    "DULY_ALERT_SLACK": Slack,
    "DULY_ALERT_PAGERDUTY": PagerDuty,
}


def open_foreign(system: System, layout: Layout, *, lasting: bool) -> Core:
    """Only a `lasting` command has records that are worth sharing through $DULY_URL."""
    if not (url := os.environ.get("DULY_URL") if lasting else None):
        folder = tempfile.mkdtemp(prefix="duly-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        url = f"sqlite:///{folder}/records.db"
    core = Core(resolve(url), system.name.lower(), None)
    core.store.migrate()
    core.foreign, core.catalog = system.name, layout.catalog
    core.store = cast(Store, Watch(system, layout, core.store))
    core.hooks["alert"] = [
        channel(value) for name, channel in _CHANNELS.items() if (value := os.environ.get(name))
    ]
    return core
