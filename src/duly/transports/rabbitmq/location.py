"""What an AMQP URL says. The driver's own parser knows only one host."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from duly.model.errors import Error
from duly.stores.urls import redact

Address = tuple[str, int]

_URL = re.compile(
    r"amqp(?P<tls>s)?://((?P<user>[^:/?#]*)(:(?P<password>[^/?#]*))?@)?(?P<hosts>[^/?#@]+)"
    r"(/(?P<vhost>/|[^/?#@]*))?(\?(?P<query>[^#@]*))?"
)
# The names that a Redis URL uses.
_CHOICES = {"ssl_cert_reqs": ("required", "none"), "ssl_check_hostname": ("true", "false")}
_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_password", *_CHOICES)


@dataclass(frozen=True)
class Location:
    shown: str
    hosts: list[Address]
    vhost: str
    user: str
    password: str = field(repr=False)
    tls: dict[str, str] | None = field(repr=False)


def parse(url: str) -> Location:
    parts = _URL.fullmatch(url) if url.isprintable() else None
    hosts = parts and _addresses(parts["hosts"], 5671 if parts["tls"] else 5672)
    vhost = unquote((parts and parts["vhost"]) or "/")
    if not parts or not hosts or len(vhost.encode()) > 255:
        raise Error(
            f"{redact(url)!r} is not a RabbitMQ URL. Write amqp://user:password@host:5672/vhost, "
            "and percent-encode any / ? # & or @ in a password or vhost."
        )
    pairs = (pair.partition("=") for pair in (parts["query"] or "").split("&") if pair)
    options = {name: unquote(value) for name, _, value in pairs}
    if fault := _fault(options, tls=bool(parts["tls"])):
        raise Error(f"{redact(url)!r} has an option that can't be used: {fault}.")
    anonymous = parts["user"] is None
    return Location(
        shown=redact(url.partition("?")[0]),
        hosts=hosts,
        vhost=vhost,
        user="guest" if anonymous else unquote(parts["user"]),
        password="guest" if anonymous else unquote(parts["password"] or ""),
        tls=options if parts["tls"] else None,
    )


def _addresses(text: str, default_port: int) -> list[Address]:
    addresses = []
    for piece in text.split(","):
        try:
            parts = urlsplit(f"//{piece}")
            if not parts.hostname or parts.port == 0:
                return []
            addresses.append((parts.hostname.encode("idna").decode(), parts.port or default_port))
        except ValueError:
            return []
    return addresses


def _fault(options: dict[str, str], *, tls: bool) -> str | None:
    # The stray name isn't repeated: it may be the second half of a password that holds an &.
    if options.keys() - _OPTIONS:
        return f"the options are {', '.join(_OPTIONS)}"
    if options and not tls:
        return "those for TLS need a URL that starts with amqps"
    if "ssl_keyfile" in options and "ssl_certfile" not in options:
        return "ssl_keyfile needs ssl_certfile beside it"
    for name, choices in _CHOICES.items():
        if options.get(name, choices[0]) not in choices:
            return f"{name} is {' or '.join(choices)}"
    return None
