"""Jobs for particular workers. Each address has a queue of its own, named like mail@tag:eu."""

import re

from duly.model.errors import InvalidArguments

PROCESS = "process:"  # The address of one child, which a broadcast sends each copy to.
_NAME = re.compile(r"(?a)\w[\w.-]{0,99}")


def routed(queue: str, address: str) -> str:
    return f"{queue}@{address}" if address else queue


def split(name: str) -> tuple[str, str]:
    """The queue and the address that `routed` was given."""
    queue, _, address = name.partition("@")
    return queue, address


def read_address(text: object) -> str:
    kind, _, name = (part.strip() for part in str(text).lower().partition(":"))
    if not isinstance(text, str) or kind not in ("host", "tag") or not _NAME.fullmatch(name):
        raise InvalidArguments(
            f"to={text!r:.60} must be like 'host:web-1' or 'tag:eu', with a name of up to 100 "
            "letters, digits, underscores, dots and hyphens."
        )
    return f"{kind}:{name}"


def read_tag(text: str) -> str:
    if not _NAME.fullmatch(tag := text.strip().lower()):
        raise InvalidArguments(
            f"{text!r:.60} can't be a tag. Use up to 100 letters, digits, underscores, dots and "
            "hyphens."
        )
    return tag


def addresses(host: str, worker: str, tags: list[str]) -> list[str]:
    hosts = dict.fromkeys(name.lower() for name in (host, worker) if _NAME.fullmatch(name))
    return [*(f"host:{name}" for name in hosts), *(f"tag:{tag}" for tag in tags)]


def process_address(owner: str) -> str:
    return PROCESS + owner.rpartition("/")[2]
