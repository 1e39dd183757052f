"""The dashboard and its API. Importing this loads no web library."""

import os
from collections.abc import Awaitable, Callable
from typing import Any

from duly.client.app import App
from duly.model.errors import InvalidArguments, needs_extra

PASSWORD = "DULY_WEB_PASSWORD"
METRICS_TOKEN = "DULY_METRICS_TOKEN"


def new_token() -> str:
    return os.urandom(24).hex()


def dashboard(
    app: App,
    *,
    auth: Callable[[Any], object] | None = None,
    read_only: bool = False,
    upkeep: bool = True,
) -> Callable[..., Awaitable[None]]:
    """An ASGI app, to mount under any prefix.

    `auth`, plain or async, is given each Starlette request and returns True to let it in. Without
    it, $DULY_WEB_PASSWORD is asked for. With neither, it serves only this machine, and only to
    whoever has the token in the link that it prints.

    Unless `upkeep` is false, it sends alerts and does the upkeep while no other process does.
    """
    if not isinstance(app, App) or not (auth is None or callable(auth)):
        raise InvalidArguments("dashboard takes a duly.App, and for auth= a function of a request.")
    with needs_extra("web", "The dashboard"):
        from duly.web.auth import Auth
        from duly.web.mounted import MountedWatcher
        from duly.web.site import Site
    core, guard = app._core, Auth(app._core, os.environ.get(PASSWORD), auth)
    if not upkeep:
        return Site(core, guard, read_only).asgi
    watcher = MountedWatcher(core, read_only)
    return watcher.around(Site(core, guard, read_only, watcher.take_charge).asgi)
