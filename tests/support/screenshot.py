"""Rewrites docs/dashboard.png: the real overview page, showing example data."""

import math
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright
from starlette.testclient import TestClient

import duly
from duly.admin.overview import Point, QueueReport
from duly.web.views import VIEWS
from duly.web.views.queues import Overview
from tests.support.servers import find_program

PICTURE = Path(__file__).parents[2] / "docs" / "dashboard.png"
AT_MAX = "At max: its pool may have no more than 4 workers."
LATE = (
    "within_30_seconds is late: the oldest of 1,284 waiting jobs has waited 40 s, "
    f"and its target is 30 s. {AT_MAX}"
)


def queue(name, within, latency_at, **figures):
    """`latency_at` gives the latency in each minute of the last hour."""
    history = [Point(60 * minute, latency_at(minute), 0, 0) for minute in range(61)]
    usual = dict.fromkeys(("ready", "scheduled", "blocked", "dead"), 0)
    usual |= dict.fromkeys(("paused", "drill", "estimated"), False)
    usual |= {"declared": True, "held": [], "trouble": "", "pool": name, "desired_workers": None}
    usual |= {"health": "on time", "causes": [], "on_time": 1, "latency": history[-1].latency}
    return QueueReport(name=name, within=within, history=history, **usual | figures)


def overview(*_):
    now = time.time()
    late = {"health": "late", "causes": [AT_MAX], "on_time": 0.911, "ready": 1284, "running": 40}
    queues = [
        queue(
            "within_30_seconds",
            30,
            lambda n: max(3 + n % 3, 40 * 0.85 ** (60 - n)),
            workers=4,
            **late,
        ),
        queue("within_5_seconds", 5, lambda n: 0.3 + n % 4 / 10, workers=2, running=7, dead=4),
        queue(
            "within_5_minutes",
            300,
            lambda n: 14 + 90 * abs(math.sin(n * math.pi / 20)),
            workers=1,
            ready=9,
            running=10,
            scheduled=41,
        ),
        queue("within_1_hour", 3600, lambda n: 60 * (n % 38), workers=1, ready=218, running=10),
    ]
    alert = duly.Alert("late", "late", "firing", "critical", LATE, "within_30_seconds", now - 95)
    return Overview(now, queues, [alert], [], watched=True)


def main(folder):
    VIEWS["/overview"] = "overview", overview
    app = duly.App(f"sqlite:///{folder}/jobs.db")
    client = TestClient(duly.dashboard(app, auth=lambda _: True), "http://localhost")

    def answer(route):
        found = client.get(route.request.url)
        route.fulfill(status=found.status_code, headers=dict(found.headers), body=found.content)

    with sync_playwright() as playwright:
        program = find_program("chromium", "chromium-browser", "google-chrome")
        browser = playwright.chromium.launch(executable_path=program)
        page = browser.new_page(viewport={"width": 1240, "height": 900}, device_scale_factor=1.5)
        page.route("**/*", answer)
        page.goto("http://localhost/")
        last = page.locator(".queue").last.bounding_box()
        size = {"width": 1240, "height": last["y"] + last["height"] + 12}
        page.screenshot(path=PICTURE, clip={"x": 0, "y": 0, **size})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
