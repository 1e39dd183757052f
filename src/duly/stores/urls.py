"""URLs that are safe to show."""

import re


def redact(url: str) -> str:
    """Hide credentials, even in a URL too malformed to parse."""
    url = re.sub(r"(?is)(password[^=&]*=).*", r"\1***", url)
    return re.sub(r"(?s)^(\w[\w+.-]*:/+)?.*@", r"\1***@", url)
