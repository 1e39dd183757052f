"""Groups have their true counts, and a bulk action changes what was counted and nothing else."""

import html
import os
import pty
import re
import subprocess
import sys
import threading

import pytest

import duly
from duly.admin.dead_letters import actions, browsing, index
from duly.admin.dead_letters.actions import retry_dead
from duly.admin.jobs import find
from duly.features.history.reading import record_of
from duly.model.changes import Insert, Move, Remove
from duly.model.jobs import Failure, Metadata, State, meta_of
from tests.support.commands import Commands
from tests.support.dead_letters import QUEUE, die, failure, http_failures
from tests.support.servers import PASSWORD

STATUSES = ["E: HTTP 503"] * 300 + ["E: HTTP 402"] * 100 + ["E: HTTP 404"] * 50


def kill(store, job_id, error, ended=None):
    meta = Metadata(failures=[Failure(0, "error", error)]).dump()
    assert store.apply(
        [Move(job_id, store.job(job_id).version, State.DEAD, meta=meta, ended=ended)]
    )


def errors_left(store):
    return sorted(meta_of(job).error for job in find(store, [State.DEAD]))


def messages(answer):
    return [message for group in answer["groups"] for message in group["messages"]]


def labels(answer):
    return [(message["error"], message["count"]) for message in messages(answer)]


def form_of(page):
    return dict(re.findall(r'<input type="hidden" name="(\w+)" value="(.*?)">', page))


def test_one_status_is_deleted_without_the_others(desk, visitor):
    die(desk.store, STATUSES), desk.clock.advance(1)
    listed = visitor.data("/dead")
    assert [group["count"] for group in listed["groups"]] == [450]
    assert labels(listed) == [("E: HTTP 503", 300), ("E: HTTP 402", 100), ("E: HTTP 404", 50)]
    scope = {"until": listed["until"], "group": messages(listed)[2]["group"]}
    assert labels(visitor.data("/dead/confirm", **scope)) == [("E: HTTP 404", 50)]
    assert visitor.act("/dead/delete", **scope)["count"] == 50
    assert errors_left(desk.store) == sorted(STATUSES[:400])


def name(number):
    return "".join(chr(ord("a") + int(digit)) for digit in str(number))


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        (["E: HTTP 503", "E: HTTP 404"], {"E: HTTP 503": 1, "E: HTTP 404": 1}),
        (
            [f"E: got {(503, 503, 404)[n % 3]} for order {n}" for n in range(300)],
            {"E: got 503 for order …": 200, "E: got 404 for order …": 100},
        ),
        (
            [f"E: status={400 + n % 20} at /pay/{n}" for n in range(100)],
            {f"E: status={400 + n} at /pay/…": 5 for n in range(20)},
        ),
        (
            [f"E: no user {name(n)}" for n in range(500)]
            + ["E: card was declined", "E: card was lost"],
            {"E: no user …": 500, "E: card was declined": 1, "E: card was lost": 1},
        ),
        (
            ["KeyError: 'email'"] * 3 + ["KeyError: 'name'"] * 2,
            {"KeyError: 'email'": 3, "KeyError: 'name'": 2},
        ),
        (
            [f"E: no order {n}" for n in (*range(30), None)],
            {"E: no order …": 30, "E: no order None": 1},
        ),
        (["E: no\nfull", "E: no\ngone"], {"E: no\nfull": 1, "E: no\ngone": 1}),
        (
            [f"E: {'x' * 300} {end}" for end in ("full", "gone")],
            {f"E: {'x' * 300} {end}": 1 for end in ("full", "gone")},
        ),
        ([f"KeyError: {n}" for n in range(700)], {"KeyError: …": 700}),
        (
            [f"E: bad link {name(n) if n % 4 else n}" for n in range(400)],
            {"E: bad link …": 400},
        ),
        (
            [f"E: 503 Server Error: Down for url: https://a.example/{n}?p={n}" for n in range(99)]
            + ["E: 502 Server Error: Down for url: https://a.example/1?p=1"],
            {
                "E: 503 Server Error: Down for url: https://a.example/…?p=…": 99,
                "E: 502 Server Error: Down for url: https://a.example/1?p=1": 1,
            },
        ),
        (
            [f"KeyError: 'HTTP {(503, 503, 404)[n % 3]} for ride {n}'" for n in range(90)],
            {"KeyError: 'HTTP 503 for ride …'": 60, "KeyError: 'HTTP 404 for ride …'": 30},
        ),
        (
            [f'E: {{"why": "{("card lost", "too fast")[n % 2]}, order {n}"}}' for n in range(90)],
            {'E: {"why": "card lost, order …"}': 45, 'E: {"why": "too fast, order …"}': 45},
        ),
        (["E: 1", "F: 2", ""], {"E: 1": 1, "F: 2": 1, "": 1}),
    ],
)
def test_a_label_is_true_of_all_its_jobs_and_only_ids_are_folded(local, visit, errors, expected):
    die(local.store, errors)
    visitor = visit(duly.dashboard(local.app))
    listed = visitor.data("/dead")
    assert dict(labels(listed)) == expected
    for group in messages(listed):
        scope = {"until": listed["until"], "group": group["group"]}
        assert visitor.data("/dead/confirm", **scope)["count"] == group["count"]
        assert visitor.act("/dead/delete", **scope)["count"] == group["count"]
        pattern = re.escape(group["error"]).replace("…", r"(?!None)\S+")
        errors = [error for error in errors if not re.fullmatch(pattern, error)]
        assert errors_left(local.store) == sorted(errors)


def test_a_folded_message_opens_into_its_own_messages(local, visit):
    die(local.store, [f"E: no order {n}" for n in (*range(130), 7, 7)])
    visitor = visit(duly.dashboard(local.app))
    [folded] = messages(visitor.data("/dead"))
    listed = visitor.data("/dead", group=folded["group"])
    rest = visitor.data("/dead", group=folded["group"], after=listed["next"])
    assert labels(listed)[0] == ("E: no order 7", 3)
    assert (len(dict(labels(listed) + labels(rest))), rest["next"]) == (130, None)
    scope = {"until": listed["until"], "group": messages(listed)[0]["group"]}
    assert labels(visitor.data("/dead/confirm", **scope)) == [("E: no order 7", 3)]
    assert visitor.act("/dead/delete", **scope)["count"] == 3
    assert errors_left(local.store) == sorted(f"E: no order {n}" for n in range(130) if n != 7)


def test_a_group_spans_deploys_and_queues_and_one_status_of_it_is_retried(desk, visitor, visit):
    desk.job(name="shop.fail")
    die(desk.store, http_failures(200)), die(desk.store, http_failures(100), queue="other")
    die(desk.store, [failure("HTTPStatusError: HTTP 503", function="refund")] * 2)
    die(desk.store, [failure("HTTPStatusError: HTTP 503")], name="shop.other")
    desk.clock.advance(1)
    listed = visitor.data("/dead")
    assert [(it["job"], it["error_type"], it["place"], it["count"]) for it in listed["groups"]] == [
        ("shop.fail", "HTTPStatusError", "tasks.py:46 in send", 270),
        ("shop.fail", "ConnectError", "tasks.py:46 in connect", 30),
        ("shop.fail", "HTTPStatusError", "tasks.py:41 in refund", 2),
        ("shop.other", "HTTPStatusError", "tasks.py:41 in send", 1),
    ]
    assert [it["count"] for it in visitor.data("/dead", queue="other")["groups"]] == [90, 10]
    unavailable, not_found = listed["groups"][0]["messages"]
    assert (unavailable["count"], not_found["count"]) == (180, 90)

    scope = {"until": listed["until"], "group": unavailable["group"]}
    scope["fingerprint"] = visitor.data("/dead/confirm", **scope)["fingerprint"]
    replica = visit(duly.dashboard(desk.another().app))
    assert replica.act("/dead/retry", **scope)["count"] == 180
    retried = [meta_of(job).error for job in find(desk.store, [State.READY])]
    assert (len(retried), all("503 Service" in error for error in retried)) == (180, True)
    assert [it["count"] for it in visitor.data("/dead")["groups"]] == [90, 30, 2, 1]


def test_a_refresh_reads_only_what_is_new_and_sees_every_change(desk, visitor, monkeypatch):
    monkeypatch.setattr(index, "_POSITIONS", 7)  # As if there were many.
    store, examined, add = desk.store, [], index.Index._add
    monkeypatch.setattr(index.Index, "_add", lambda *it: (examined.append(it[1].id), add(*it)))

    def refresh():
        desk.clock.advance(1), examined.clear()
        return dict(labels(visitor.data("/dead"))), examined

    old = die(store, ["E: old"] * 20)
    assert refresh() == ({"E: old": 20}, old)
    assert refresh() == ({"E: old": 20}, [])
    new = die(store, ["E: new"])
    store.apply([Remove(old[3], 2)])
    assert refresh() == ({"E: old": 19, "E: new": 1}, new)
    retry_dead(store, [store.job(old[5])]), kill(store, old[5], "E: again")
    assert refresh() == ({"E: old": 18, "E: new": 1, "E: again": 1}, [old[5]])
    late = die(store, ["E: late"], ended=desk.clock() - 60)
    assert refresh() == ({"E: old": 18, "E: new": 1, "E: again": 1, "E: late": 1}, late)

    # The count stays the same, and nothing is newer.
    store.apply([Remove(late[0], 2)])
    slow = die(store, ["E: slow write"], ended=desk.clock() - 3)
    assert refresh() == ({"E: old": 18, "E: new": 1, "E: again": 1, "E: slow write": 1}, slow)
    store.apply([Remove(slow[0], 2)]), die(store, ["E: old"], ended=desk.clock() - 60)
    monkeypatch.setattr(index, "_COMPARE_EVERY", 0)
    assert refresh()[0] == {"E: old": 19, "E: new": 1, "E: again": 1}
    store.apply([Remove(job.id, job.version) for job in find(store, [State.DEAD])])
    assert refresh() == ({}, [])


def test_a_long_first_read_is_announced_and_then_answered_in_full(local, visit, monkeypatch):
    monkeypatch.setattr(browsing, "READ_AT_ONCE", 10)
    die(local.store, http_failures(30))
    visitor = visit(duly.dashboard(local.app))
    notice, groups = visitor.get("/dead").text.split("<!--flush-->")
    assert ("Reading 30 dead letters" in notice, "30 in 2 groups" in groups) == (True, True)
    assert "Reading" not in visitor.get("/dead").text
    die(local.store, http_failures(20))
    assert [group["count"] for group in visitor.data("/dead")["groups"]] == [45, 5]

    def fail(*arguments, **options):
        raise duly.Unavailable("The store went away.")

    die(local.store, http_failures(20))
    monkeypatch.setattr(local.app._core.store, "scan", fail)
    assert visitor.get("/api/dead").status_code == 503
    page = visitor.get("/dead").text
    assert ("The store went away." in page, "No dead letters" in page) == (True, False)


def test_the_overview_starts_a_long_read_unless_it_is_too_large(local, visit, monkeypatch):
    monkeypatch.setattr(browsing, "READ_AT_ONCE", 10)
    monkeypatch.setattr(browsing, "_MOST_READ_AHEAD", 40)
    visitor = visit(duly.dashboard(local.app))
    for unread in (0, 30):
        die(local.store, http_failures(30))
        visitor.get("/")
        for thread in threading.enumerate():
            if thread.name == "duly-dead-letters":
                thread.join()
        assert browsing.unread(local.app._core, None) == unread


def test_every_group_is_on_some_page(local, visit):
    die(local.store, [f"Error{n}: no" for n in range(120) for _ in range(1 + n % 3)])
    visitor, found, after = visit(duly.dashboard(local.app)), [], 0
    while after is not None:
        listed = visitor.data("/dead", after=after)
        found, after = found + labels(listed), listed["next"]
    assert sorted(found) == sorted((f"Error{n}: no", 1 + n % 3) for n in range(120))
    assert "Groups 51 to 100 of 120" in visitor.get("/dead?after=50").text
    question = visitor.get("/dead/confirm", params={"until": listed["until"]}).text
    assert ("Delete 240 dead letters?" in question, "70 smaller groups" in question) == (True, True)
    for bad in ({"after": "-1"}, {"group": "503"}):
        assert visitor.get("/api/dead", params=bad).status_code == 400


def test_deleting_one_asks_and_deletes_only_the_death_that_it_showed(desk, visitor):
    first, second = die(desk.store, ["E: shown"] * 2)
    pages = [visitor.get(f"/dead/confirm?id={it}&fate=delete").text for it in (first, second)]
    assert "Delete 1 dead letter?" in pages[0]
    retry_dead(desk.store, [desk.store.job(second)]), kill(desk.store, second, "E: again")
    assert visitor.post(f"/jobs/{first}/delete", data=form_of(pages[0])).status_code == 303
    visitor.act(f"/jobs/{second}/delete", 409, fingerprint=form_of(pages[1])["fingerprint"])
    assert errors_left(desk.store) == ["E: again"]
    assert record_of(desk.store, first).state == "dead"


@pytest.mark.parametrize("action", ["delete", "retry"])
@pytest.mark.parametrize("shown_by", ["/dead", "/dead/confirm"])
def test_jobs_that_die_or_die_again_after_it_are_spared_whatever_their_time(
    desk, visitor, action, shown_by
):
    store, then = desk.store, desk.clock()
    again, reborn, *_ = die(store, ["E: shown"] * 5)
    desk.clock.advance(1)
    until = visitor.data(shown_by, until=desk.clock())["until"]

    die(store, ["E: shown"]), die(store, ["E: shown"], ended=then - 60)
    retry_dead(store, [store.job(again)]), kill(store, again, "E: shown", ended=then)
    store.apply([Remove(reborn, store.job(reborn).version)])
    store.apply([Insert(reborn, QUEUE, "shop.fail")]), kill(store, reborn, "E: shown")

    answer = visitor.act(f"/dead/{action}", until=until)
    assert (answer["count"], "Left alone: 2" in answer["message"]) == (3, True)
    assert visitor.act(f"/dead/{action}", until=until)["count"] == 0
    assert [job.state for job in store.read([again, reborn])] == ["dead", "dead"]
    assert len(errors_left(store)) == 4


def test_a_form_is_bound_to_its_own_confirmation_in_any_process(desk, visitor, visit):
    die(desk.store, ["E: shown"] * 2), desk.clock.advance(1)
    scope = {"until": visitor.data("/dead")["until"]}
    first = form_of(visitor.get("/dead/confirm", params=scope).text)
    die(desk.store, ["E: late"], ended=desk.clock() - 60)
    second = form_of(visitor.get("/dead/confirm", params=scope).text)
    replica = visit(duly.dashboard(desk.another().app))

    for each in (visitor, replica):
        assert "Confirm them again" in each.act("/dead/delete", 409, **first)["error"]
    replica.act("/dead/delete", 409, **scope)
    assert len(errors_left(desk.store)) == 3
    desk.clock.advance(1), die(desk.store, ["E: newer"])
    assert replica.post("/dead/delete", data=second).status_code == 303
    assert errors_left(desk.store) == ["E: newer"]


def test_a_list_of_one_queue_allows_no_change_to_another(desk, visitor):
    die(desk.store, ["E: shown"]), die(desk.store, ["E: hidden"], queue="other")
    visitor.data("/dead"), desk.clock.advance(1)
    until = visitor.data("/dead", queue=QUEUE)["until"]
    assert "/api/dead/confirm" in visitor.act("/dead/delete", 409, until=until)["error"]
    assert visitor.act("/dead/delete", until=until, queue=QUEUE)["count"] == 1
    assert errors_left(desk.store) == ["E: hidden"]


def test_an_action_that_is_cut_off_says_how_far_it_got(local, visit, monkeypatch):
    die(local.store, ["E: shown"] * 5)
    visitor, store = visit(duly.dashboard(local.app)), local.app._core.store
    until, answers = visitor.data("/dead")["until"], [store.read]

    def read(ids):
        if not answers:
            raise duly.Unavailable("The store went away.")
        return answers.pop()(ids)

    monkeypatch.setattr(actions, "_JOBS", 2), monkeypatch.setattr(store, "read", read)
    assert visitor.act("/dead/retry", 503, until=until)["error"] == (
        "Cut off after 2 of 5 jobs had been retried. The other 3 were not touched. "
        "The store went away."
    )
    assert len(errors_left(store)) == 3


def test_a_confirmation_shows_no_secret_and_no_markup(local, visit):
    errors = [f"E: <b>{n}</b> refused {PASSWORD}" for n in range(3)]
    die(local.store, errors, payload=b'{"password":"%b"}' % PASSWORD.encode())
    visitor = visit(duly.dashboard(local.app))
    listed = visitor.data("/dead")
    question = visitor.get("/dead/confirm", params={"until": listed["until"]}).text
    unfolded = visitor.get("/dead", params={"group": messages(listed)[0]["group"]}).text
    assert html.escape("E: <b>2</b> refused ***") in unfolded
    for page in (question, unfolded):
        assert (PASSWORD in page, "<b>2</b>" in page, "refused ***" in page) == (False, False, True)


def test_a_full_redis_can_still_be_cleared(project_on, own_redis, visit):
    server = own_redis()
    project = project_on(server.url)
    die(project.store, ["E: HTTP 503"] * 3)
    visitor = visit(duly.dashboard(project.app))
    scope = {"until": visitor.data("/dead")["until"]}
    visitor.get("/"), server.client().config_set("maxmemory", 1)
    form = form_of(visitor.get("/dead/confirm", params=scope).text)
    assert visitor.post("/dead/delete", data=form).status_code == 303
    assert errors_left(project.store) == []


def ask(project, *arguments, answer, meanwhile=lambda: None):
    """Runs a command with a terminal for its input. Returns its question, and what came after."""
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-m", "duly", "dead", *arguments],
        cwd=project.folder,
        env=project.environment(),
        stdin=theirs,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        question = ""
        try:
            while not question.endswith("[y/N]") and (character := process.stdout.read(1)):
                question += character
            meanwhile()
        finally:
            os.write(ours, f"{answer}\n".encode())
        rest = process.stdout.read()
    os.close(ours), os.close(theirs)
    return " ".join(question.split()), rest


@pytest.mark.parametrize(
    ("command", "verb"),
    [("purge", "Delete"), pytest.param("retry", "Retry", marks=pytest.mark.slow)],
)
def test_a_command_shows_the_messages_and_changes_only_those_jobs(local, command, verb):
    store = local.store
    again, *_ = die(store, STATUSES)
    question, _ = ask(local, command, "--all", answer="n")
    assert re.findall(r"(\d+) E: HTTP (\d+)", question) == [
        ("300", "503"),
        ("100", "402"),
        ("50", "404"),
    ]
    assert f"{verb} 450 dead letters?" in question

    def meanwhile():
        die(store, ["E: HTTP 503"], ended=store.now() - 60)
        retry_dead(store, [store.job(again)]), kill(store, again, "E: HTTP 503")

    question, rest = ask(local, command, "--error", "HTTP 503", answer="y", meanwhile=meanwhile)
    assert f"{verb} 300 dead letters?" in question
    assert "299 jobs" in rest
    assert "Left alone: 1 " in rest
    assert errors_left(store) == sorted(STATUSES[298:])


def test_a_script_is_told_what_it_deletes(local):
    die(local.store, STATUSES)
    commands = Commands(local.app)
    assert "empty --error" in commands.refusal("dead", "purge", "--all", "--error", "")
    assert len(commands.json("dead", "list", "--error", "402")) == 100
    done = commands.cli("dead", "purge", "--error", "404")
    assert (done.stdout, "50  E: HTTP 404" in done.stderr) == ("Purged 50 jobs.\n", True)
    assert errors_left(local.store) == sorted(STATUSES[:400])


def test_the_command_lists_the_same_groups_and_acts_on_one_message(desk, visitor):
    die(desk.store, http_failures(100))
    commands, listed = Commands(desk.app), visitor.data("/dead")["groups"]
    assert commands.json("dead", "groups") == [
        {key: value for key, value in group.items() if key != "latest"} for group in listed
    ]
    key = listed[0]["messages"][1]["group"]
    assert re.search(
        rf"30  .*404 Not Found.*\n +--group {key}\n", commands.cli("dead", "groups").stdout
    )
    assert ["404" in it["error"] for it in commands.json("dead", "list", "--group", key)] == [
        True
    ] * 30
    assert commands.json("dead", "purge", "--group", key) == {"purged": 30}
    assert commands.json("dead", "purge", "--group", listed[1]["group"]) == {"purged": 10}
    assert ["503" in error for error in errors_left(desk.store)] == [True] * 60
    assert "duly dead groups" in commands.refusal("dead", "purge", "--all", "--group", "")
