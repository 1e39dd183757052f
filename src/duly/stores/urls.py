"""URLs that are safe to show."""

import re


def redact(url: str) -> str:
    """Hide credentials, even in a URL too malformed to parse."""
    scheme, rest = re.fullmatch(r"(?s)(\w[\w+.-]*:/+|)(.*)", url).groups()  # type: ignore[union-attr]
    option = re.search(r"(?i)password[^=&]*=", rest)
    if option and "@" in rest[option.start() :]:
        return f"{scheme}***"  # There is no telling which part is the password.
    if option:
        rest = rest[: option.end()] + "***"
    if "@" in rest:
        return f"{scheme}***@{rest.rpartition('@')[2]}"
    # With the host left out, a password stands where the port should.
    return scheme + re.sub(r"(?s)^([^/:\[]*):(?!\d{1,5}(/|\?|$)).+", r"\1:***", rest)
