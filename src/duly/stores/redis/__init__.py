"""The store on Redis or Valkey."""

import re
from urllib.parse import urlsplit

from duly.model.errors import Error
from duly.stores.protocol import Store
from duly.stores.urls import redact


def resolve(url: str) -> str:
    try:
        parts = urlsplit(url)
        sound = parts.hostname and parts.port != 0 and re.fullmatch(r"/?\d*/?", parts.path)
    except ValueError:
        sound = False
    if not sound or "@" in parts.query + parts.fragment:
        raise Error(
            f"{redact(url)!r} is not a Redis URL. Write redis://user:password@host:6379/0, "
            "and percent-encode any / ? # or @ in the password."
        )
    return url


def open_store(url: str, namespace: str) -> Store:
    from duly.stores.redis.store import RedisStore

    return RedisStore(url, namespace)
