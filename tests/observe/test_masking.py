"""A secret inside an argument, followed along every way out."""

import base64
import json
import logging

import pytest

import duly
from duly.admin.dead_letters.groups import Groups
from duly.admin.job_details import preview
from duly.model.changes import Insert, Move
from duly.model.jobs import Failure, Metadata, State
from duly.runtime import log_masking
from tests.support.waiting import wait_until
from tests.web.conftest import Visitor

SECRETS = [f"Zq{n}Xj" for n in range(7)]
CALL = {
    "url": f"https://x/send?user=bob&password={SECRETS[0]}",
    "databases": [f"postgres://bob@corp.com:{SECRETS[1]}@db/x", f"host=db password={SECRETS[2]}"],
    "body": json.dumps({"inner": json.dumps({"client_secret": SECRETS[3]})}),
    "headers": [["Authorization", f"Bearer {SECRETS[4]}"]],
    "env": [{"name": "API_KEY", "value": SECRETS[5]}],
    "pass_id": "P-1042",
}
APP = f"""
    import logging
    from contextlib import contextmanager
    from pathlib import Path

    BARE = {" ".join(SECRETS)!r}
    own = logging.FileHandler(Path(__file__).with_name("own.log"))
    own.setFormatter(logging.Formatter("%(message)s %(detail)s"))
    logging.getLogger("own").addHandler(own)

    class Signing(duly.Middleware):
        @contextmanager
        def enqueue(self, outgoing):
            outgoing.headers["X-Api-Key"] = outgoing.headers["log.api_key"] = {SECRETS[6]!r}
            yield

    app.use(Signing())

    @app.on("dead")
    async def report(event):
        logging.getLogger("own").error("hook %s", event.exception, extra={{"detail": 1}})

    @app.job(within="5s", keep="1h", retry=once)
    def send(call: dict, fail: bool) -> str:
        duly.current().progress(1, 2, "x" * 497 + BARE + "y" * 1000)
        try:
            raise OSError(BARE)
        except OSError:
            logging.getLogger("own").exception("sent %s", BARE, extra={{"detail": [BARE]}})
        with duly.log_context(sent=BARE):
            quick.enqueue()
        if fail:
            raise ValueError(BARE.rpartition(" ")[0])
        wait_until_seen = Path(__file__).with_name("seen")
        while not wait_until_seen.exists():
            time.sleep(0.02)
        return BARE
"""


def leaks(texts):
    return {name: text for name, text in texts.items() if any(f"Zq{n}" in text for n in range(7))}


def test_no_way_out_shows_a_secret(local, receiver):
    shop = local.deploy(f"{APP}\n    app.on('alert')(duly.Webhook({receiver.url!r}))")
    with duly.log_context(about=f"sending {SECRETS[0]}"):
        dead, running = shop.send.enqueue(CALL, True), shop.send.enqueue(CALL, False)
    worker, visitor = local.worker(), Visitor(duly.dashboard(local.app))
    local.start("web")
    wait_until(running.progress, "the progress")
    shown = {"progress": visitor.get(f"/api/jobs/{running.id}").text}
    shown["its progress"] = local.cli("jobs", "show", running.id).stdout
    (local.folder / "seen").touch()
    assert running.result("30s") == " ".join(SECRETS)
    wait_until(lambda: receiver.statuses("dead"), "the alert")
    wait_until(lambda: "hook ***" in (local.folder / "own.log").read_text(), "the hook's line")
    wait_until(lambda: len(worker.lines("job done")) == 3, "the jobs that they enqueued")

    for path in ("/jobs", "/dead", f"/jobs/{dead.id}", f"/jobs/{running.id}"):
        shown |= {it: visitor.get(it).raise_for_status().text for it in (path, f"/api{path}")}
    shown["result"] = local.cli("jobs", "show", running.id, "--json").stdout
    shown["dead show"] = local.cli("dead", "show", dead.id).stdout
    shown["failures"] = repr(local.meta(dead).failures)
    shown["alerts"] = json.dumps(receiver.accepted)
    shown["own log"] = (local.folder / "own.log").read_text()
    shown["log"] = worker.log.read_text()
    assert leaks(shown) == {}
    assert all("P-1042" in shown[it] for it in ("result", "dead show", f"/jobs/{dead.id}"))
    assert local.json("dead", "show", dead.id, "--show-secrets")["arguments"]["call"] == CALL


def test_a_failure_that_was_stored_in_clear_is_masked_when_shown(local):
    failure = Failure(1, "error", "E: " + "x" * 90 + SECRETS[0], 1, "w", f"E: {SECRETS[2]}")
    meta = Metadata(attempts=1)
    meta.add_failure(failure)
    local.store.apply([Insert("old", "q", "shop.send", json.dumps(CALL).encode())])
    local.store.apply([Move("old", 1, State.DEAD, meta=meta.dump())])
    commands = ("dead", "list"), ("jobs", "list", "--json"), ("dead", "show", "old")
    assert leaks({it: local.cli(*it).stdout for it in commands}) == {}


def test_a_corrupt_jobs_bytes_are_shown_whole_only_when_asked_for(local):
    payload = b'\xff{"password": "%s"' % SECRETS[0].encode()
    local.store.apply([Insert("bad", "q", "shop.send", payload)])
    shown = local.json("jobs", "show", "bad")
    assert (shown["payload"], shown["payload_base64"]) == ('\\xff{"password": "***"', None)
    whole = local.json("jobs", "show", "bad", "--show-secrets")["payload_base64"]
    assert base64.b64decode(whole) == payload


def test_errors_that_only_mention_credentials_stay_apart(local):
    errors = {f"E: Could not load credentials: {it}" for it in ("revoked", "AccessDenied")}
    for n, error in enumerate(errors):
        meta = Metadata(attempts=1)
        meta.add_failure(Failure(1, "error", error))
        local.store.apply([Insert(f"j{n}", "q", "shop.send", b"{}")])
        local.store.apply([Move(f"j{n}", 1, State.DEAD, meta=meta.dump())])
    [group] = Groups(local.store.read(["j0", "j1"])).largest_first()
    assert {message.error for message in group.summary(5).messages} == errors


def test_a_count_of_tokens_in_a_log_records_extra_is_kept(caplog, monkeypatch):
    monkeypatch.setattr(logging.Logger, "makeRecord", logging.Logger.makeRecord)  # To undo it.
    log_masking.install()
    with log_masking.about_job(tuple):
        logging.getLogger("own").warning("usage", extra={"tokens": 512, "token": 512})
    assert (caplog.records[0].tokens, caplog.records[0].token) == (512, "***")


def test_a_search_confirms_no_guess_at_a_secret(local):
    local.store.apply([Insert("j", "q", "shop.send", b'{"env": {"name": "PIN", "value": "7"}}')])
    visitor = Visitor(duly.dashboard(local.app))
    assert len(visitor.data("/jobs", q="env.name=PIN")["jobs"]) == 1
    assert visitor.data("/jobs", q="env.value=7")["jobs"] == []


@pytest.mark.parametrize("lead", [0, 90, 490])
def test_no_cut_leaves_part_of_a_secret(local, lead):
    url = f"{'x' * lead} postgres://bob:{SECRETS[0] * 500}@db/x"
    with duly.log_context(url=url):
        job = local.store.job(local.shop.quick.enqueue(url).id)
    assert leaks({"row": repr(preview(job)), "context": job.meta}) == {}
