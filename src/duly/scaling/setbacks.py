"""Refusals and failures that the steward answers in a way of their own."""

from duly.scaling.platform import Capped, PlatformError


class Undone(PlatformError):
    """A change that the platform had accepted has failed since, so any count may be left."""


class Crowded(Capped):
    """The limit is shared with other pools, so it moves whenever they do."""
