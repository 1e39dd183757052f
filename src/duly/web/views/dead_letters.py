"""Dead letters: their groups, and retrying or deleting them."""

import re

from duly.admin.dead_letters.actions import Action, Filter, change_by_id
from duly.admin.dead_letters.confirmations import change_confirmed, confirm, list_groups
from duly.model.errors import InvalidArguments
from duly.web.views.common import Actions, Change, Params, Views


def _change(action: Action) -> Change:
    return lambda core, p: change_confirmed(core, action, _filter(p), p["fingerprint"])


def _filter(params: Params) -> Filter:
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]+)?", until := params["until"]):
        raise InvalidArguments(
            "Give until= from the list of dead letters, so that those you have not seen are spared."
        )
    return Filter(params["queue"] or None, group=params["group"] or None, until=float(until))


VIEWS: Views = {
    "/dead": ("dead", lambda core, p: list_groups(core, p["queue"] or None)),
    "/dead/confirm": ("confirm", lambda core, p: confirm(core, _filter(p))),
}
ACTIONS: Actions = {
    "/jobs/{id}/retry": lambda core, p: change_by_id(core, "retry", [p["id"]]),
    "/jobs/{id}/delete": lambda core, p: change_by_id(core, "delete", [p["id"]]),
    "/dead/retry": _change("retry"),
    "/dead/delete": _change("delete"),
}
