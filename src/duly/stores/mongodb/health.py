"""What the server says of itself."""

from pymongo.errors import OperationFailure

from duly.stores.mongodb.link import Document, Link
from duly.stores.mongodb.server import Server
from duly.stores.protocol import Vitals

_SHORT_LIFETIME = 5


def warnings(server: Server, link: Link) -> list[str]:
    found = []
    hello = _ask(link, "hello")
    members = len(hello.get("hosts", ())) + len(hello.get("passives", ()))
    if (arbiters := len(hello.get("arbiters", ()))) and members - 1 <= (members + arbiters) // 2:
        found.append(
            f"{server.name} counts on an arbiter for its majority, so losing one member that holds "
            "data stops every job. Replace the arbiter with a member that holds data."
        )
    if not server.stalls.can_end(link):
        setting = "transactionLifetimeLimitSeconds"
        if _ask(link, "getParameter", **{setting: 1}).get(setting, 60) > _SHORT_LIFETIME:
            found.append(
                f"{server.name} won't let Duly end a dead client's transaction, which can then "
                f"hold a queue up. Allow $currentOp and killSessions, or set {setting} to "
                f"{_SHORT_LIFETIME}."
            )
    return found


def vitals(link: Link) -> Vitals:
    if not (connections := _ask(link, "serverStatus").get("connections")):
        return Vitals()
    clients = connections["current"]
    return Vitals(clients=clients, client_limit=clients + connections["available"])


def _ask(link: Link, command: str, **arguments: int) -> Document:
    """Empty if this user may not know."""
    try:
        with link.limit():
            return link.database.client.admin.command({command: 1, **arguments})
    except OperationFailure as error:
        if error.timeout:
            raise
        return {}
