"""Browsing and searching jobs."""

from duly.admin.search import search
from duly.web.views.common import Views

VIEWS: Views = {
    "/jobs": ("jobs", lambda core, p: search(core, p["q"], p["state"], p["queue"], p["after"])),
}
