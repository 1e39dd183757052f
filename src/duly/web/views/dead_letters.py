"""Dead letters: their groups, and retrying or deleting them."""

import re
from collections.abc import Callable
from functools import partial

from duly.admin.dead_letters import browsing
from duly.admin.dead_letters.actions import Action, Changed, change_by_id
from duly.admin.dead_letters.browsing import Confirmation, GroupList, Scope
from duly.admin.dead_letters.groups import checked
from duly.client.core import Core
from duly.model.errors import Error, InvalidArguments
from duly.web.streaming import Gradual
from duly.web.views.common import Actions, Params, Views


class Reading(Gradual):
    """Groups that will take a while to count, so their page first says so."""

    unread: int
    read: Callable[[], GroupList]
    read_or_error: Callable[[], GroupList | str]

    def whole(self, is_wanted: Callable[[], bool]) -> GroupList:
        return self.read()


def _or_error(read: Callable[[], GroupList]) -> GroupList | str:
    """By now the page's status has been sent, so only its text can tell of a failure."""
    try:
        return read()
    except Error as error:
        return str(error)


def _list(core: Core, params: Params) -> GroupList | Reading:
    if not re.fullmatch(r"[0-9]{0,9}", after := params["after"]):
        raise InvalidArguments("after= must be the `next` of an earlier answer.")
    queue = params["queue"] or None
    read = partial(browsing.list_groups, core, queue, _key(params), int(after or 0))
    if (unread := browsing.unread(core, queue)) > browsing.READ_AT_ONCE:
        return Reading(unread, read, partial(_or_error, read))
    return read()


def _confirm(core: Core, params: Params) -> Confirmation:
    if params["id"]:
        return browsing.confirm_one(core, params["id"])
    return browsing.confirm(core, _scope(params))


def _change_many(action: Action, core: Core, params: Params) -> Changed:
    return browsing.change_confirmed(core, action, _scope(params), params["fingerprint"])


def _change_one(action: Action, core: Core, params: Params) -> Changed:
    if params["fingerprint"]:
        return browsing.change_one_confirmed(core, action, params["id"], params["fingerprint"])
    return change_by_id(core, action, [params["id"]])


def _scope(params: Params) -> Scope:
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]+)?", until := params["until"]):
        raise InvalidArguments(
            "Give until= from the list of dead letters, so that those you have not seen are spared."
        )
    return Scope(params["queue"] or None, _key(params), float(until))


def _key(params: Params) -> str | None:
    return checked(params["group"]) if params["group"] else None


VIEWS: Views = {"/dead": ("dead", _list), "/dead/confirm": ("confirm", _confirm)}
ACTIONS: Actions = {
    "/jobs/{id}/retry": partial(_change_one, "retry"),
    "/jobs/{id}/delete": partial(_change_one, "delete"),
    "/dead/retry": partial(_change_many, "retry"),
    "/dead/delete": partial(_change_many, "delete"),
}
