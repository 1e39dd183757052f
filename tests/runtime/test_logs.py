"""A worker's lines survive whatever an app does to `logging`, and go through its handlers."""

import itertools
import json
import re
import textwrap

import pytest

import duly
from tests.support.project import json_lines
from tests.support.waiting import wait_until

JOBS = """
import logging, logging.config, io, sys

@app.job(within="5s", keep="1h")
def talk(password: str = "") -> None:
    in_job()
    logging.getLogger("shop.talk").warning("talking %s", password)

@app.job(within="5s", retry=once)
def boom(password: str = "") -> None:
    raise OSError(f"no luck with {password}")

def in_job(): ...
"""
PLAIN = "APP %(levelname)s %(message)s"
CONFIGS = {
    "basicConfig": f"logging.basicConfig(format={PLAIN!r})",
    "dictConfig": f"""logging.config.dictConfig({{
        "version": 1,
        "formatters": {{"plain": {{"format": {PLAIN!r}}}}},
        "handlers": {{"console": {{"class": "logging.StreamHandler", "formatter": "plain"}}}},
        "root": {{"handlers": ["console"]}},
    }})""",
    "fileConfig": f"""logging.config.fileConfig(io.StringIO('''
        [loggers]\\nkeys=root\\n[handlers]\\nkeys=console\\n[formatters]\\nkeys=plain
        \\n[logger_root]\\nhandlers=console
        \\n[handler_console]\\nclass=StreamHandler\\nformatter=plain
        \\n[formatter_plain]\\nformat={PLAIN}'''))""",
    "addHandler": f"""handler = logging.StreamHandler(); \
        handler.setFormatter(logging.Formatter({PLAIN!r})); logging.root.addHandler(handler)""",
}
MOMENTS = {
    "import": "{}",
    "worker_start": "@app.on('worker_start')\ndef set_up():\n    {}",
    "job": "def in_job():\n    {}",
}
SECRET = "Zq7Xj-hunter"


def run(project, set_up, *flags):
    """A worker's lines for a job that logs and for one that dies, and the first one's id."""
    shop = project.deploy(
        JOBS
        + "if __spec__.name in sys.modules:  # Only in the worker.\n"
        + textwrap.indent(textwrap.dedent(set_up), "    ")
    )
    with duly.log_context(request_id="f3a9", name="clash"):
        done, dead = shop.talk.enqueue(SECRET), shop.boom.enqueue(SECRET)
    worker = project.start("worker", "-c", "1", *flags)
    project.wait_state(done, "done"), project.wait_state(dead, "dead")
    assert worker.stop() == 0
    text = worker.log.read_text()
    worker.log.write_text(text.replace("\nTraceback", "\n Traceback"))  # It is the job's.
    assert SECRET not in text
    assert "Logging error" not in text
    return text.splitlines(), done.id


def only(lines, text):
    [line] = [it for it in lines if text in it]
    return line


QUICK = {("dictConfig", "import"), ("basicConfig", "worker_start"), ("fileConfig", "job")}
SET_UPS = [
    pytest.param(*it, marks=() if it in QUICK else pytest.mark.slow)
    for it in itertools.product(CONFIGS, MOMENTS)
]


@pytest.mark.parametrize(("config", "moment"), SET_UPS)
def test_each_line_goes_once_through_the_apps_handlers_with_its_details(local, config, moment):
    lines, job_id = run(local, MOMENTS[moment].format(CONFIGS[config]))
    done = f"APP INFO job done request_id=f3a9 name=clash job=shop.talk id={job_id} queue="
    assert only(lines, "job done").startswith(done)
    dead = r"APP ERROR job dead .*job=shop.boom .*error='OSError: no luck with \*\*\*'"
    assert re.fullmatch(dead, only(lines, "job dead"))
    assert only(lines, "in boom").startswith("  File")
    assert only(lines, "talking") == "APP WARNING talking ***"


@pytest.mark.parametrize(
    "set_up",
    [
        "logging.config.dictConfig({'version': 1})",
        MOMENTS["job"].format("logging.config.dictConfig({'version': 1, 'root': {'level': 40}})"),
        MOMENTS["job"].format("logging.config.dictConfig({'version': 1, 'loggers': {'duly': {}}})"),
        MOMENTS["job"].format("logging.info('This would call basicConfig.')"),
        "logging.root.addHandler(logging.NullHandler())",
        "logging.basicConfig(filename='errors'); logging.root.handlers[0].setLevel('ERROR')",
        "logging.basicConfig(); logging.getLogger('duly').propagate = False",
    ],
)
def test_lines_that_no_handler_of_the_apps_takes_over_stay_json(local, set_up):
    lines, job_id = run(local, set_up)
    assert json.loads(only(lines, "job done"))["id"] == job_id
    assert "in boom" in json.loads(only(lines, "job dead"))["traceback"]


def test_a_logger_with_its_own_console_handler_is_not_written_twice(local):
    lines, _ = run(local, "logging.getLogger('shop').addHandler(logging.StreamHandler())")
    assert only(lines, "talking") == "talking ***"


def test_a_handler_on_the_duly_logger_takes_its_lines_and_leaves_the_jobs_own(local):
    set_up = """
        class Own(logging.Handler):
            def emit(self, record):
                note(record.getMessage(), record.fields.get("id"), job=record.job)
        logging.getLogger("duly").addHandler(Own())
    """
    lines, job_id = run(local, set_up)
    assert [it["job"] for it in local.events("job done", job_id)] == ["shop.talk"]
    assert not [it for it in lines if "job done" in it]
    assert json.loads(only(lines, "talking"))["id"] == job_id


@pytest.mark.parametrize(
    "config",
    [
        "format='%(message)s|%(job)s|%(id)s|%(attempt)d|%(request_id)s|%(name)s'",
        "format='{message}|{job}|{id}|{attempt:d}|{request_id}|{name}', style='{'",
    ],
)
def test_a_format_may_name_job_fields_on_any_line_and_extra_wins(local, config):
    set_up = f"""
        logging.basicConfig({config})
        app.on("worker_start")(lambda: logging.warning("outside"))
        def in_job():
            logging.warning("mine", extra={{"job": "baker", "id": 7}})
    """
    lines, job_id = run(local, set_up)
    assert only(lines, "outside") == "outside|-|-|0|-|root"
    assert only(lines, "mine") == "mine|baker|7|1|f3a9|root"
    assert only(lines, "talking") == f"talking ***|shop.talk|{job_id}|1|f3a9|shop.talk"
    assert only(lines, "job done") == f"job done name=clash|shop.talk|{job_id}|1|f3a9|duly"
    assert "error='OSError" in only(lines, "job dead")


@pytest.mark.parametrize(
    ("level", "flags", "shown"),
    [
        ("WARNING", (), ["job dead"]),
        ("WARNING", ("--log-level", "info"), ["job dead", "job done"]),
        ("NOTSET", ("--log-level", "error"), ["job dead"]),
        ("DEBUG", (), ["job dead", "job done", "job started"]),
    ],
)
def test_the_flag_sets_the_level_and_without_it_the_duly_logger_does(local, level, flags, shown):
    set_up = f"logging.basicConfig(); logging.getLogger('duly').setLevel({level!r})"
    lines, _ = run(local, MOMENTS["worker_start"].format(set_up), *flags)
    assert sorted(set(re.findall(r":duly:(job \w+)", "\n".join(lines)))) == shown


JSON_FORMATTERS = {
    "pythonjsonlogger": """
        from pythonjsonlogger.json import JsonFormatter
        formatter = JsonFormatter()
    """,
    "structlog": """
        from structlog import processors, stdlib
        steps = [stdlib.ExtraAdder(), stdlib.ProcessorFormatter.remove_processors_meta]
        steps += [processors.EventRenamer("message"), processors.JSONRenderer()]
        formatter = stdlib.ProcessorFormatter(processors=steps)
    """,
}


@pytest.mark.parametrize("library", JSON_FORMATTERS)
def test_a_json_formatter_gets_a_bare_message_and_the_fields(local, library):
    pytest.importorskip(library)
    set_up = """
        logging.basicConfig(filename="own.log")
        logging.root.handlers[0].setFormatter(formatter)
    """
    _, job_id = run(local, JSON_FORMATTERS[library] + set_up)
    lines = {it["message"]: it for it in json_lines(local.folder / "own.log")}
    fields = {"job": "shop.talk", "id": job_id, "attempt": 1, "request_id": "f3a9"}
    assert lines["job done"].items() >= fields.items() <= lines["talking ***"].items()
    assert lines["job dead"]["error"] == "OSError: no luck with ***"


def test_loguru_gets_the_details_though_it_takes_only_the_message(local):
    pytest.importorskip("loguru")
    set_up = """
        from loguru import logger
        class Intercept(logging.Handler):
            def emit(self, record):
                logger.opt(exception=record.exc_info).log(record.levelname, record.getMessage())
        logging.basicConfig(handlers=[Intercept()], level=0, force=True)
    """
    lines, job_id = run(local, set_up)
    assert re.search(f"INFO .* job done .*id={job_id}", only(lines, "job done"))
    assert "error='OSError" in only(lines, "job dead")
    assert only(lines, "in boom")


def test_the_autoscaler_uses_the_apps_handlers_unless_it_prints_json(local):
    local.deploy(f"""
        import logging, sys
        if __spec__.name in sys.modules:
            logging.basicConfig(format={PLAIN!r}, stream=sys.stdout)
    """)
    plain, as_json = (local.start("autoscale", "--dry-run", *it) for it in ([], ["--json"]))
    wait_until(lambda: "APP INFO running store=" in plain.log.read_text(), "the app's format")
    wait_until(lambda: '"message":"running"' in as_json.log.read_text(), "Duly's format")


def test_extra_wins_in_dulys_own_format_too(local):
    lines, _ = run(local, "def in_job(): logging.getLogger('shop').info('mine', extra={'id': 7})")
    line = json.loads(only(lines, "mine"))
    assert (line["id"], line["job"], line["name"]) == (7, "shop.talk", "clash")
