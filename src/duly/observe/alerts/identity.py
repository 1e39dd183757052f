"""Which app an alert is about: a name for people, and an id for its key."""

import hashlib
import os
import re
import socket
import tempfile
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

from duly.client.core import Core
from duly.model.ids import ID_LENGTH
from duly.runtime import logs
from duly.stores.identity import store_id
from duly.stores.urls import is_loopback, redact

_SERVER = re.compile(r"(\[.*\]|[^:]*)(:\d+)?")
_USUAL_PORTS = (":6379", ":26379", ":5432", ":3306", ":27017", ":5671", ":5672")
_LOCATING_OPTIONS = ("host", "port", "dbname", "db", "unix_socket", "virtual_host")


class Identity:
    def __init__(self, core: Core) -> None:
        watched = core.system.url
        self._store = core.store
        self.prefix = f"duly/{core.namespace}"
        self.name = f"{_title(core)} at {address_of(watched or core.url)}"
        # With no $DULY_URL each watcher has a temporary store, whose id no other would share.
        self._has_stored_id = not watched or bool(os.environ.get("DULY_URL"))
        self._id = _digest(address_of(watched or core.url))
        # For a process that starts while the store is down, and can't ask.
        self._cache_name = _digest(f"{os.getuid()} {core.namespace} {address_of(core.url)}")
        self._cached_id = self._read_cache() if self._has_stored_id else None
        self._id = self._cached_id or self._id

    def key(self, incident: str) -> str:
        return f"{self.prefix}/{self._id}/{incident}"

    def refresh(self) -> None:
        """Raises `Unavailable`, and then keeps the id that it had."""
        if self._has_stored_id:
            self._id = store_id(self._store)
            if self._id != self._cached_id:
                self._cached_id = self._id
                self._write_cache()

    @property
    def _cache(self) -> Path:
        """Raises OSError if no folder can be written to."""
        return Path(tempfile.gettempdir(), f"duly-store-{self._cache_name}")

    def _read_cache(self) -> str | None:
        try:
            # Anyone may write in that folder.
            text = self._cache.read_text() if self._cache.lstat().st_uid == os.getuid() else ""
        except (OSError, ValueError):  # No process on this machine has reached the store.
            return None
        return text if text.isalnum() and len(text) == ID_LENGTH else None

    def _write_cache(self) -> None:
        try:
            with tempfile.NamedTemporaryFile("w", dir=self._cache.parent, delete=False) as file:
                file.write(self._id)
            Path(file.name).replace(self._cache)
        except OSError as error:
            logs.info("the store's id was not saved on this machine", error=str(error))


def address_of(url: str) -> str:
    """Where a URL leads, with no credentials, and the same for its usual spellings."""
    # A password may hold a ? or a /, and a file's name an @.
    rest, *query = re.split(r"\?(?=[\w.-]+=)", url.strip().partition("://")[2], maxsplit=1)
    hosts, _, path = (rest if rest.startswith("/") else rest.rpartition("@")[2]).partition("/")
    servers = [_SERVER.fullmatch(it) for it in hosts.split(",")]
    if not all(servers):
        return redact(url)
    path = os.path.realpath(path) if not hosts and path.startswith("/") else unquote(path)
    place = ",".join(sorted({_server(*it.groups("")) for it in servers if it}))
    place += f"/{path.strip('/')}" if path.strip("/") not in ("", "0") else ""
    options = [it for it in "".join(query).split("&") if it.partition("=")[0] in _LOCATING_OPTIONS]
    return " ".join([place, *sorted(options)])


def _server(host: str, port: str) -> str:
    if not host or is_loopback(host):  # Each machine has its own files and its own localhost.
        host = socket.gethostname()
    return host.lower() + ("" if port in _USUAL_PORTS else port)


def _title(core: Core) -> str:
    if not core.system.has_jobs:
        return core.system.name
    packages = Counter(
        str(job.function.__module__).partition(".")[0] for job in core.definitions.values()
    )
    package = max(sorted(packages.keys() - {"duly"}), key=packages.__getitem__, default="duly")
    return package if core.namespace in ("default", package) else f"{package} ({core.namespace})"


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=ID_LENGTH // 2).hexdigest()
