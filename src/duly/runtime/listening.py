"""The socket that the dashboard or the probes listen on."""

import socket


def listen(host: str, port: int) -> socket.socket:
    """`::` is every address: IPv6 and IPv4 alike, or only IPv4 on a machine with no IPv6."""
    if host != "::":
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    if socket.has_dualstack_ipv6():
        return socket.create_server((host, port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))
