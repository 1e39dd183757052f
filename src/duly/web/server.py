"""Serving the dashboard from a thread of one of Duly's own commands."""

import os
import threading
from collections.abc import Callable

from duly.client.core import Core
from duly.model.errors import Error, InvalidArguments, needs_extra
from duly.runtime import logs
from duly.runtime.listening import listen
from duly.stores.urls import is_loopback
from duly.web import PASSWORD, new_token


def serve(
    core: Core,
    host: str,
    port: int,
    read_only: bool = False,
    token: str | None = None,
    on_scale: Callable[[], None] = lambda: None,
) -> None:
    with needs_extra("web", "The dashboard"):
        import uvicorn

        from duly.web.access import print_link, url_host
        from duly.web.auth import Auth
        from duly.web.site import Site

    host, password = host.strip("[]"), os.environ.get(PASSWORD)
    if not password and not is_loopback(host):
        raise InvalidArguments(
            f"On {host or 'every address'}, others could see and delete your jobs. "
            f"Set {PASSWORD}, or leave out --host."
        )
    shown = url_host(host)
    try:
        listener = listen(host, port)
    except (OSError, TypeError) as error:
        raise Error(
            f"The dashboard can't listen on {shown}:{port}: {error}. Choose another --port."
        ) from None
    token = token or new_token()
    site = Site(core, Auth(core, password, access_token=token), read_only, on_scale)
    config = uvicorn.Config(
        site.asgi,
        interface="asgi3",
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
    )
    run = uvicorn.Server(config).run
    threading.Thread(target=run, args=([listener],), name="duly-web", daemon=True).start()
    url = f"http://{shown}:{listener.getsockname()[1]}/"
    if password:
        logs.info("dashboard", url=url)
    else:
        print_link(f"{url}?token={token}")
