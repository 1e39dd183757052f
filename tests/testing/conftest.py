import pytest

import duly


@pytest.fixture
def app(tmp_path):
    yield duly.App(f"sqlite:///{tmp_path}/real.db")
    assert not (tmp_path / "real.db").exists()


@pytest.fixture
def ran():
    return []


@pytest.fixture
def job(app):
    def declare(function, **options):
        return app.job(**{"within": "5s", "keep": "1h", "name": function.__name__} | options)(
            function
        )

    return declare


@pytest.fixture
def define(job, ran):
    def note(key: str = "", loud: bool = False) -> str:
        ran.append(key)
        return key

    return lambda **options: job(note, **{"within": "5m", "keep": None} | options)


@pytest.fixture
def note(define):
    return define()
