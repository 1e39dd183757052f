"""What every view and action is given."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from duly.admin.results import Result
from duly.client.core import Core
from duly.model.units import positive_seconds

Params = Mapping[str, str]  # One that was not given reads as "".
View = Callable[[Core, Params], Struct]
Change = Callable[[Core, Params], Result]
Views = dict[str, tuple[str, View]]  # By path, the page's template and its data.
Actions = dict[str, Change]
CANCEL_REASON = "cancelled from the dashboard"


def span(params: Params) -> float:
    return positive_seconds(params["since"] or "1h", "since")
