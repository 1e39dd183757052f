"""The embedded store: one file, shared by the processes of one machine."""

from pathlib import Path

from duly.model.errors import Error
from duly.stores.protocol import Store
from duly.stores.urls import redact

_PREFIX = "sqlite:///"


def resolve(url: str) -> str:
    path = url.removeprefix(_PREFIX)
    if not url.startswith(_PREFIX) or path in ("", ":memory:") or "?" in path:
        raise Error(
            f"{redact(url)!r} does not name a file that workers can share. "
            "Write sqlite:///relative.db or sqlite:////absolute.db, with no options."
        )
    # Fixed now, so that a job which changes directory still finds the same file.
    return f"{_PREFIX}{Path(path).expanduser().absolute()}"


def open_store(url: str, namespace: str) -> Store:
    from duly.stores.sqlite.store import SqliteStore

    return SqliteStore(url.removeprefix(_PREFIX), namespace)
