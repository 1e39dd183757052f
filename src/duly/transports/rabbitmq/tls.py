"""The TLS settings that a URL asks for."""

import ssl

from duly.model.errors import Error


def context_for(options: dict[str, str]) -> ssl.SSLContext:
    """Reads the files anew, so that a renewed certificate is used without a restart."""
    authority, certificate = options.get("ssl_ca_certs"), options.get("ssl_certfile")
    try:
        context = ssl.create_default_context(cafile=authority or None)
    except (OSError, ValueError):
        raise Error(
            f"RabbitMQ's CA certificate can't be read from {authority!r}: "
            "set ssl_ca_certs to the path of a PEM file."
        ) from None
    try:
        if certificate:
            # With no password at all, OpenSSL would prompt on the terminal for a locked key's.
            key, password = options.get("ssl_keyfile") or None, options.get("ssl_password", "")
            context.load_cert_chain(certificate, key, password)
    except (OSError, ValueError):
        raise Error(
            f"The client certificate for RabbitMQ can't be read from {certificate!r}: set "
            "ssl_certfile and ssl_keyfile to a matching pair of PEM files, and ssl_password if "
            "the key is locked."
        ) from None
    context.check_hostname = options.get("ssl_check_hostname") != "false"
    if options.get("ssl_cert_reqs") == "none":
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
