"""Certificates that can't be read or trusted, and what to do about each."""

import ssl
from typing import Any

from duly.model.errors import Error

_EXPIRED = (9, 10)  # OpenSSL's codes, with "not yet valid".
_WRONG_NAME = (62, 64)  # For a host name, and for an IP address.


def check_files(options: dict[str, Any]) -> None:
    """The driver would report these as a failure to connect, without naming the file."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority, certificate = options.get("ssl_ca_certs"), options.get("ssl_certfile")
    try:
        if authority:
            context.load_verify_locations(authority)
    except (OSError, ValueError):
        raise Error(
            f"Redis's CA certificate can't be read from {authority!r}: "
            "set ssl_ca_certs to the path of a PEM file."
        ) from None
    try:
        if certificate:
            context.load_cert_chain(
                certificate, options.get("ssl_keyfile"), options["ssl_password"]
            )
    except (OSError, ValueError):
        raise Error(
            f"The client certificate for Redis can't be read from {certificate!r}: set "
            "ssl_certfile and ssl_keyfile to a matching pair of PEM files, and ssl_password if "
            "the key is locked."
        ) from None


def objection(error: BaseException | None) -> str | None:
    """If a certificate caused the driver's error, the rest of a sentence about the server."""
    while error and not isinstance(error, ssl.SSLError):
        error = error.__context__
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in _EXPIRED:
            step = "renew it, or correct this machine's clock"
        elif error.verify_code in _WRONG_NAME:
            step = "use a name that it lists, or add ssl_check_hostname=false to the URL"
        else:
            step = (
                "add ssl_ca_certs=/path/to/ca.pem to the URL, "
                "or ssl_cert_reqs=none to go without the check"
            )
        return f"has a certificate that isn't trusted ({error.verify_message.rstrip('.')}): {step}."
    alert = str(getattr(error, "reason", "")).partition("_ALERT_")[2]
    if "CERTIFICATE" in alert or alert in ("UNKNOWN_CA", "DECRYPT_ERROR"):
        return (
            "wants a client certificate that it trusts: "
            "give one in the URL with ssl_certfile and ssl_keyfile."
        )
    return None
