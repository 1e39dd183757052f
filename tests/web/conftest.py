import contextlib
import io
import re

import pytest
from playwright.sync_api import sync_playwright
from starlette.testclient import TestClient

import duly
from duly.admin import pagination
from duly.runtime import periodic
from tests.support.servers import find_program


class Visitor(TestClient):
    def __init__(self, app, host="localhost", address="127.0.0.1", signed_in=True):
        super().__init__(app, f"http://{host}", client=(address, 1), follow_redirects=False)
        if signed_in:
            self.open_printed_link()

    def open_printed_link(self):
        """A dashboard with no password and no auth= prints one when it turns somebody away."""
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            self.get("/")
        if token := re.search(r"token=(\w+)", printed.getvalue()):
            self.get("/", params={"token": token[1]})

    def data(self, path, **params):
        response = self.get(f"/api{path}", params=params)
        assert response.status_code == 200, response.text
        return response.json()

    def act(self, path, status=200, **body):
        headers = {"X-CSRF-Token": self.data("/csrf")["token"]}
        response = self.post(f"/api{path}", json=body, headers=headers)
        assert response.status_code == status, response.text
        return response.json()


@pytest.fixture(autouse=True)
def _no_password(monkeypatch):
    monkeypatch.delenv("DULY_WEB_PASSWORD", raising=False)


@pytest.fixture(autouse=True)
def _no_time_limit(monkeypatch):
    """Or a busy machine would cut a list short."""
    monkeypatch.setattr(pagination, "MOST_SECONDS", 600)


@pytest.fixture
def unhealthy_tasks(monkeypatch):
    names = []
    monkeypatch.setattr(periodic, "unhealthy", names.copy)
    return names


@pytest.fixture
def visit():
    return Visitor


@pytest.fixture
def visitor(desk):
    return Visitor(duly.dashboard(desk.app))


@pytest.fixture
def complaints():
    """A browser's errors, dialogs and requests to other hosts. Any that is left fails the test."""
    found = []
    yield found
    assert found == []


@pytest.fixture
def browse(complaints):
    """Starts a project's dashboard, and opens it in Chromium with these options for the page."""
    program = find_program("chromium", "chromium-browser", "google-chrome")

    def open_page(project, **options):
        link = project.start("web").wait_for("dashboard")["url"]
        url = link.partition("?")[0]
        page = browser.new_page(base_url=url, **options)
        page.on("console", lambda said: said.type == "error" and complaints.append(said.text))
        page.on("pageerror", complaints.append)
        page.on("dialog", complaints.append)
        page.on("request", lambda sent: sent.url.startswith(url) or complaints.append(sent.url))
        page.goto(link)
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield open_page
        browser.close()
