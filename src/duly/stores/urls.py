"""URLs that are safe to show."""

import re

# Wider than the options that exist, since a misspelt one holds a password all the same.
_SECRET_OPTION = re.compile(r"(?i)password[^=&]*=|[?&][^=&]*(pas|pw|auth|secret|token)[^=&]*=")
_HOSTS_WITH_PORTS = re.compile(r"([^/:,]*:\d{1,5},)*([^/:,]*|\[[^/]*):\d{1,5}(/|\?|$)")


def redact(url: str) -> str:
    """Hide credentials, even in a URL too malformed to parse."""
    scheme, rest = re.fullmatch(r"(?s)(\w[\w+.-]*:/+|)(.*)", url).groups()  # type: ignore[union-attr]
    option = _SECRET_OPTION.search(rest)
    if option and "@" in rest[option.start() :]:
        return f"{scheme}***"  # There is no telling which part is the password.
    if option:
        rest = rest[: option.end()] + "***"
    if "@" in rest:
        return f"{scheme}***@{rest.rpartition('@')[2]}"
    if _HOSTS_WITH_PORTS.match(rest):
        return scheme + rest
    # With the host left out, a password stands where the port should.
    return scheme + re.sub(r"(?s)^([^/:\[]*):.+", r"\1:***", rest)
