"""The pytest plugin."""

import inspect
from collections.abc import Generator, Iterator
from functools import wraps
from typing import Any

import pytest

from duly.testing.jobs import Jobs

_JOBS = pytest.StashKey[Jobs]()
_DATABASE_FIXTURES = {"db", "transactional_db", "live_server"}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "duly_eager", "Run Duly's jobs as they are enqueued, in every test", "bool", default=False
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "duly(eager): whether Duly's jobs run as they are enqueued, in this test"
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_fixture_setup(request: pytest.FixtureRequest) -> Generator[None, None, None]:
    """A fixture may have made an app, whose hooks must come before the next one's mocks."""
    yield
    if jobs := request.node.stash.get(_JOBS, None):
        jobs._start()


@pytest.fixture
def jobs(_duly_jobs: Jobs) -> Jobs:
    """Gives every Duly app a fresh store in memory, and runs its jobs when you drain it."""
    return _duly_jobs


@pytest.fixture(autouse=True)
def _duly_comes_first(request: pytest.FixtureRequest) -> None:
    """A plugin's automatic fixtures are set up before the project's, and so before its mocks."""
    is_asked = "_duly_jobs" in request.fixturenames or request.node.get_closest_marker("duly")
    if not (is_asked or request.config.getini("duly_eager")):
        return
    if request.config.pluginmanager.hasplugin("django") and (
        _DATABASE_FIXTURES.intersection(request.fixturenames)
        or request.node.get_closest_marker("django_db")
    ):
        request.getfixturevalue("db")  # A hook may read it.
    request.getfixturevalue("_duly_jobs")


@pytest.fixture
def _duly_jobs(request: pytest.FixtureRequest) -> Iterator[Jobs]:
    node, fresh = request.node, Jobs(eager=_is_eager(request))
    test = getattr(node, "obj", None)
    # unittest runs an async test by itself, and looks for the method on its instance.
    is_async = inspect.iscoroutinefunction(test) and not hasattr(request.instance, "assertEqual")
    fresh._awaits_loop = is_async
    with fresh:
        node.stash[_JOBS] = fresh
        if is_async:
            node.obj = _on_its_loop(fresh, test)
        yield fresh
        if is_async:
            node.obj = test
        del node.stash[_JOBS]


def _is_eager(request: pytest.FixtureRequest) -> bool:
    if not (marker := request.node.get_closest_marker("duly")):
        return bool(request.config.getini("duly_eager"))
    if marker.args or [*marker.kwargs] != ["eager"]:
        pytest.fail("Write @pytest.mark.duly(eager=True), or eager=False.", pytrace=False)
    return bool(marker.kwargs["eager"])


def _on_its_loop(jobs: Jobs, test: Any) -> Any:
    @wraps(test)
    async def run(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        async with jobs._on_this_loop():
            return await test(*args, **kwargs)

    return run
