"""From a URL to what PyMySQL needs to connect."""

import ssl
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from duly.model.errors import Error
from duly.stores.urls import redact

# Other clients' options, which a shared URL may carry and which Duly settles for itself.
_IGNORED = {
    *("charset", "encoding", "collation", "use_unicode", "binary_prefix", "autocommit"),
    *("reconnect", "pool", "connect_timeout", "read_timeout", "write_timeout"),
}
_SWITCHES = {"ssl_check_hostname", "ssl_verify_cert", "ssl_verify_identity"}
_KNOWN = {"unix_socket", "ssl_mode", "ssl_ca", "ssl_cert", "ssl_key", "user", "password"}
_MODES = ("disabled", "preferred", "required", "verify_ca", "verify_identity")


def read_url(url: str) -> dict[str, Any]:
    def mistake(advice: str) -> Error:
        return Error(f"{redact(url)!r} can't be read. {advice}")

    try:
        parts = urlsplit(url)
        port = parts.port or 3306
    except ValueError:
        parts = urlsplit("")
    if len(parts.path) < 2 or "@" in parts.path + parts.fragment:
        raise mistake(
            "Write mysql://user:password@host:3306/database, "
            "and escape any /, ? or # in the password."
        )
    query = {name.lower().replace("-", "_"): value for name, value in parse_qsl(parts.query)}
    if query.keys() - _IGNORED - _SWITCHES - _KNOWN:
        raise mistake(f"The options that Duly knows are {', '.join(sorted(_KNOWN))}.")
    if (mode := _tls_mode(query)) not in _MODES:
        raise mistake(f"ssl_mode is one of {', '.join(_MODES)}.")
    try:
        tls = None if mode in ("disabled", "preferred") else _tls(mode, query)
    except OSError as error:
        raise mistake(f"Check its certificate files: {error}.") from None
    return {
        "host": parts.hostname or "localhost",
        "port": port,
        "user": query.get("user") or unquote(parts.username or "") or None,
        "password": (query.get("password") or unquote(parts.password or "")).encode(),
        "database": unquote(parts.path[1:]),
        "unix_socket": query.get("unix_socket"),
        "ssl": tls,
        "ssl_disabled": mode == "disabled",
    }


def _tls_mode(query: dict[str, str]) -> str:
    if "ssl_mode" in query:
        return query["ssl_mode"].lower().replace("-", "_")
    off = {name for name in _SWITCHES if query.get(name, "").lower() in ("false", "0", "no", "off")}
    if off:
        return "required" if "ssl_verify_cert" in off else "verify_ca"
    return "verify_identity" if any(name.startswith("ssl_") for name in query) else "preferred"


def _tls(mode: str, query: dict[str, str]) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=query.get("ssl_ca"))
    context.check_hostname = mode == "verify_identity"
    if mode == "required":
        context.verify_mode = ssl.CERT_NONE
    if "ssl_cert" in query:
        context.load_cert_chain(query["ssl_cert"], query.get("ssl_key"))
    return context
