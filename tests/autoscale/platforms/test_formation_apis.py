"""The exchanges with Heroku's and Scalingo's APIs, a round at a time."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from duly.autoscale.platforms.formation import fitted_grace
from duly.autoscale.platforms.heroku import Heroku
from duly.autoscale.platforms.naming import process_type
from duly.autoscale.platforms.protocol import Busy
from duly.autoscale.platforms.scalingo import Scalingo
from duly.model.errors import InvalidArguments
from tests.support.heroku import FakeFir, FakeHeroku
from tests.support.paas import DROP, HANG, Reply
from tests.support.reconcilers import Driven, hurry
from tests.support.scalingo import FakeScalingo
from tests.support.waiting import wait_until

CLIENTS = {"heroku": Heroku, "scalingo": Scalingo}


@pytest.fixture
def serve(monkeypatch):
    hurry(monkeypatch)
    with ExitStack() as stack:

        def start(kind, *types):
            fake = stack.enter_context(kind(dict.fromkeys(types or ("web", "mail", "bulk"))))
            fake.minute, fake.takes = 0.3, 0.03
            for name, value in fake.settings().items():
                monkeypatch.setenv(name, value)
            return fake

        yield start


@pytest.fixture(params=[FakeHeroku, FakeScalingo], ids=lambda kind: kind.name)
def fake(request, serve):
    return serve(request.param)


@pytest.fixture
def heroku(serve):
    return serve(FakeHeroku)


@pytest.fixture
def scalingo(serve):
    return serve(FakeScalingo)


def reconcilers(fake, *pools):
    client = CLIENTS[fake.name]()
    found = [Driven(client, pool) for pool in pools]
    for reconciler in found:
        reconciler.round()
    return found


def reach(fake, reconciler, count, kind="mail"):
    reconciler.until(lambda: fake.counts[kind] == count == reconciler.count, count)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (Reply(500, {"message": "oops"}), "500: oops"),
        (Reply(503, b"<html>down</html>"), "503: Service Unavailable"),
        (Reply(402, {"message": "unpaid"}), "402: unpaid"),
        (Reply(302, b"", {"Location": "/elsewhere"}), "302"),
        (Reply(200, b"<html>"), "makes no sense"),
        (Reply(200, b""), "makes no sense"),
        (Reply(200, {}), "makes no sense"),
        (DROP, "did not answer"),
        (HANG, "timed out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_look_is_never_taken_for_no_workers(fake, monkeypatch, fault, words):
    hurry(monkeypatch, PLATFORM_TIMEOUT=0.5)
    fake.set("mail", 3)
    [mail] = reconcilers(fake, "mail")
    fake.fault = lambda call: fault
    mail.until(lambda: mail.trouble, 3)
    assert words in mail.trouble
    assert mail.count == 3

    fake.fault = lambda call: None
    mail.until(lambda: not mail.trouble, 3)
    assert (fake.writes(), mail.changed_by_hand) == ([], False)
    assert "/elsewhere" not in [call.path for call in fake.calls]


def test_each_failure_waits_longer_than_the_last(fake):
    [mail] = reconcilers(fake, "mail")
    fake.fault = lambda call: Reply(500, {}) if fake.is_write(call) else None
    mail.until(lambda: len(fake.writes()) == 7, 2)
    *_, before, last = fake.writes()
    assert last.at - before.at >= 0.75 * 0.01 * 2**6


def test_a_change_whose_reply_was_lost_is_not_taken_for_somebody_elses(fake):
    [mail] = reconcilers(fake, "mail")
    fake.fault = lambda call: (fake.set("mail", 2) or DROP) if fake.is_write(call) else None
    mail.until(lambda: mail.count == 2 and not mail.trouble, 2)
    assert (len(fake.writes()), mail.changed_by_hand) == (1, False)


def test_workers_that_could_not_be_removed_go_back_to_work_when_needed(fake):
    fake.set("mail", 2)
    [mail] = reconcilers(fake, "mail")
    fake.fault = lambda call: Reply(500, {}) if fake.writes() else None
    mail.until(lambda: mail.trouble, 0)
    assert len(mail.quiet) == 2
    mail.until(lambda: mail.quiet == [f"mail{fake.separator}2"], 1)
    assert mail.trouble


def test_workers_added_since_the_last_look_are_not_removed_unwarned(fake, monkeypatch):
    hurry(monkeypatch, PLATFORM_POLL=60, HEARTBEAT=1e-6)
    fake.set("mail", 2)
    [mail] = reconcilers(fake, "mail")
    fake.set("mail", 5)
    mail.round(1)
    assert fake.writes() == []


def test_a_busy_app_is_asked_again_and_is_no_trouble_until_it_lasts(fake, monkeypatch):
    [mail] = reconcilers(fake, "mail")
    fake.is_busy = True
    mail.until(lambda: len(fake.writes()) == 2, 2)
    assert (mail.trouble, mail.cap) == ("", None)
    monkeypatch.setattr("duly.autoscale.controller.reconciler._LONGEST_BUSY", 0.01)
    mail.until(lambda: mail.trouble.startswith("For over"), 2)
    fake.is_busy = False
    reach(fake, mail, 2)
    assert (mail.trouble, mail.changed_by_hand) == ("", False)


def test_a_cap_is_filled_and_not_asked_past_again(fake):
    fake.cap = 4
    [mail] = reconcilers(fake, "mail")
    mail.until(lambda: fake.counts["mail"] == 4, 9)
    mail.round(9), mail.round(9)
    assert (len(fake.writes()), mail.trouble, mail.changed_by_hand) == (2, "", False)
    assert "4" in mail.limit(9)
    assert mail.limit(3) == ""


def test_a_cap_that_refuses_a_scale_in_is_trouble(fake):
    fake.set("mail", 5)
    fake.cap = 1
    [mail] = reconcilers(fake, "mail")
    mail.round(3)
    assert mail.trouble
    assert fake.counts["mail"] == 5


def test_after_a_429_every_pool_waits(fake):
    mail, bulk = reconcilers(fake, "mail", "bulk")
    fake.fault = lambda call: Reply(429, {"error": "slow down"}, {"Retry-After": 120})
    mail.until(lambda: mail.trouble, 1)
    bulk.until(lambda: "rate limit" in bulk.trouble, 1)
    assert [call.status for call in fake.calls].count(429) == 1


def test_many_pools_share_one_look_and_one_time_out(fake, monkeypatch):
    hurry(monkeypatch, PLATFORM_POLL=60, HEARTBEAT=5, PLATFORM_TIMEOUT=0.5)
    reconcilers(fake, "mail", "bulk")
    assert sum(call.method == "GET" for call in fake.calls) == 1

    fake.calls.clear()
    fake.fault = lambda call: HANG
    assert all(
        "timed out" in reconciler.trouble for reconciler in reconcilers(fake, "mail", "bulk")
    )
    assert len(fake.calls) == 1


@pytest.mark.parametrize("pool", ["web", "autoscaler", "release", "postdeploy"])
def test_a_pool_never_scales_the_apps_own_process_of_the_same_name(serve, pool):
    fake = serve(FakeHeroku, pool)
    fake.set(pool, 1)
    [reconciler] = reconcilers(fake, pool)
    reconciler.round(0)
    assert f"no process type {pool}pool" in reconciler.trouble
    assert fake.writes() == []


def test_a_long_name_fits_scalingos_rules(serve):
    pool = "the_nightly:reports.for-every_customer"
    fake = serve(FakeScalingo, process_type(pool))
    reach(fake, *reconcilers(fake, pool), 1, process_type(pool))
    assert fake.changes == [(process_type(pool), 1)]


def test_a_hand_written_procfile_may_use_the_pools_own_name(serve):
    fake = serve(FakeHeroku, "within_5_seconds")
    [reconciler] = reconcilers(fake, "within_5_seconds")
    reconciler.round(2)
    assert reconciler.fleet.names == ["within_5_seconds.2", "within_5_seconds.1"]


def test_a_wrong_token_or_app_names_the_setting(fake, monkeypatch):
    for variable in fake.app_variable, fake.token_variable:
        monkeypatch.setenv(variable, "mistaken")
        assert variable in reconcilers(fake, "mail")[0].trouble


@pytest.mark.parametrize("status", [401, 422, 500])
@pytest.mark.parametrize("where", ["", "/apps/"])
def test_a_reply_that_quotes_a_token_does_not_spread_it(fake, status, where):
    def echo(call):
        sent.append(call.headers["Authorization"].split()[1])
        return Reply(status, {"message": f"bad {sent[-1]}"})

    sent = []
    fake.fault = lambda call: echo(call) if where in call.path else None
    [mail] = reconcilers(fake, "mail")
    assert "bad ***" in mail.trouble
    assert not [secret for secret in sent if secret in mail.trouble]


@pytest.mark.parametrize("kind", [FakeHeroku, FakeFir, FakeScalingo])
def test_a_crashed_instance_is_reported_until_it_is_back(serve, kind):
    fake = serve(kind)
    fake.set("mail", 3), fake.set("bulk", 3)
    fake.page = 2
    mail, bulk = reconcilers(fake, "mail", "bulk")
    assert mail.fleet.names == fake.members["mail"][::-1]

    fake.crashed.add(name := fake.members["mail"][1])
    mail.until(lambda: mail.fleet.crashed, 3)
    bulk.round()
    assert ([*mail.fleet.crashed], bulk.fleet.crashed) == ([name], {})
    assert fake.name.title() in mail.fleet.crashed[name]

    fake.crashed.clear()
    mail.until(lambda: not mail.fleet.crashed, 3)


@pytest.mark.parametrize("kind", [FakeHeroku, FakeFir, FakeScalingo])
def test_a_pool_still_grows_while_its_instances_cannot_be_listed(serve, kind, caplog):
    fake = serve(kind)
    fake.set("mail", 1)
    [mail] = reconcilers(fake, "mail")
    fake.fault = lambda call: Reply(500, {}) if call.path.endswith(("/dynos", "/ps")) else None
    reach(fake, mail, 2)
    mail.until(lambda: [call.status for call in fake.calls].count(500) > 2, 2)
    assert (mail.count, mail.changed_by_hand) == (2, False)
    assert caplog.text.count("can't be listed") == 1


def test_on_fir_the_newest_dynos_are_drained_by_their_own_names(serve):
    fake = serve(FakeFir)
    fake.set("mail", 3)
    oldest, *newer = fake.members["mail"]
    [mail] = reconcilers(fake, "mail")
    mail.round(1)
    assert (mail.quiet, mail.fleet.names) == (sorted(newer), [oldest])


def test_on_fir_a_drained_dyno_that_heroku_kept_goes_back_to_work(serve):
    fake = serve(FakeFir)
    fake.removes = 0
    fake.set("mail", 2)
    newest = fake.members["mail"][-1]
    [mail] = reconcilers(fake, "mail")
    mail.round(1)
    mail.until(lambda: mail.fleet.names == [newest] and not mail.quiet, 1)
    assert fake.history("mail") == [2, 1]


def test_heroku_gives_a_pool_what_the_others_leave_of_the_apps_limit(heroku):
    heroku.app_cap = 6
    heroku.set("bulk", 4)
    [mail] = reconcilers(heroku, "mail")
    mail.round(9)
    assert heroku.counts["mail"] == 2
    assert "6 dynos per app" in mail.limit(9)
    heroku.set("bulk", 0)
    mail.until(lambda: heroku.counts["mail"] == 5, 5)
    assert mail.limit(5) == ""


def test_heroku_is_asked_less_often_when_the_account_has_few_calls_left(heroku, monkeypatch):
    hurry(monkeypatch, PLATFORM_POLL=0.05)
    heroku.calls_left = 100
    client = Heroku()
    wait_until(lambda: client.look("mail") and len(heroku.calls) == 2, "a second look")
    assert heroku.calls[1].at - heroku.calls[0].at >= 8 * 0.05


def test_heroku_is_left_alone_until_its_calls_come_back(heroku):
    heroku.calls_left = 0
    [mail] = reconcilers(heroku, "mail")
    assert "429" in mail.trouble
    heroku.advance(3600)
    reach(heroku, mail, 1)
    assert mail.trouble == ""


def test_scalingo_is_never_called_60_times_in_a_minute(scalingo, monkeypatch):
    hurry(monkeypatch, PLATFORM_POLL=0, HEARTBEAT=1)
    scalingo.minute, client = 60, Scalingo()
    for _ in range(100):
        with suppress(Busy):
            client.look("mail")
    assert {call.status for call in scalingo.calls} == {200}
    assert len(scalingo.calls) > 40


def test_scalingos_bearer_is_reused_and_replaced_when_it_expires(scalingo):
    [mail] = reconcilers(scalingo, "mail")
    reach(scalingo, mail, 1)
    assert len(scalingo.bearers) == 1
    scalingo.advance(3600)
    mail.until(lambda: mail.trouble or len(scalingo.bearers) == 2, 1)
    assert mail.trouble == ""


def test_scalingo_gets_the_changes_of_one_tick_in_one_operation(scalingo, monkeypatch):
    monkeypatch.setattr("duly.autoscale.platforms.scalingo._BATCH_WINDOW", 1)
    client = Scalingo()
    with ThreadPoolExecutor() as threads:
        list(threads.map(client.scale, ["mail", "bulk"], [2, 3]))
    wait_until(lambda: scalingo.counts == {"web": 0, "mail": 2, "bulk": 3}, "both changes")
    assert len(scalingo.writes()) == 1


def test_one_pool_past_scalingos_cap_does_not_cap_another_in_its_batch(scalingo):
    mail, bulk = reconcilers(scalingo, "mail", "bulk")

    def both_grew():
        mail.start(2, 2), bulk.start(30, 30)
        return scalingo.counts == {"web": 0, "mail": 2, "bulk": 10}

    wait_until(both_grew, "both pools to grow")
    assert (mail.cap, bulk.cap.most) == (None, 10)


def test_scalingo_is_asked_nothing_new_while_an_operation_runs(scalingo):
    scalingo.takes = None
    mail, bulk = reconcilers(scalingo, "mail", "bulk")
    mail.round(2), bulk.round(1), mail.round(3)
    assert (len(scalingo.writes()), mail.count, mail.trouble, bulk.trouble) == (1, 2, "", "")
    scalingo.takes = 0
    scalingo.finish()
    reach(scalingo, bulk, 1, "bulk")
    reach(scalingo, mail, 3)
    assert not mail.changed_by_hand


def test_scalingos_no_change_is_a_success(scalingo):
    [mail] = reconcilers(scalingo, "mail")
    scalingo.fault = lambda call: scalingo.set("mail", 2) if scalingo.is_write(call) else None
    mail.round(2)
    assert (scalingo.writes()[0].status, mail.count, mail.trouble) == (400, 2, "")


def test_scalingos_other_refusals_are_not_taken_for_a_cap(scalingo):
    [mail] = reconcilers(scalingo, "mail")
    refusal = Reply(422, {"errors": {"payment": ["2 invoices are unpaid"]}})
    scalingo.fault = lambda call: refusal if scalingo.is_write(call) else None
    mail.round(12)
    assert mail.cap is None
    assert "payment 2 invoices are unpaid" in mail.trouble


def test_a_failed_operation_is_its_own_pools_trouble_until_a_retry_succeeds(scalingo):
    scalingo.takes, scalingo.failure = None, "no capacity"
    mail, bulk = reconcilers(scalingo, "mail", "bulk")
    mail.round(2)
    scalingo.finish()
    bulk.until(lambda: "containers" in scalingo.calls[-1].path, 0)
    assert bulk.trouble == ""

    mail.until(lambda: len(scalingo.writes()) == 2 or mail.changed_by_hand, 2)
    mail.round(2)
    assert (mail.trouble, mail.changed_by_hand) == ("Scalingo failed to scale: no capacity", False)

    scalingo.failure = None
    scalingo.finish()
    mail.until(lambda: not mail.trouble, 2)
    assert (mail.count, mail.changed_by_hand) == (2, False)

    scalingo.set("mail", 0)
    mail.until(lambda: mail.changed_by_hand, 2)


def test_an_operation_that_never_ends_is_trouble(scalingo, monkeypatch):
    scalingo.takes = None
    [mail] = reconcilers(scalingo, "mail")
    mail.round(1)
    monkeypatch.setattr("duly.autoscale.platforms.scalingo._LONGEST_OPERATION", 0)
    mail.until(lambda: mail.trouble, 1)
    assert "has not finished" in mail.trouble


@pytest.mark.parametrize(
    ("variable", "asked", "fitted"),
    [("DYNO", 60, 25), ("SCALINGO_APPLICATION_ID", 26, 25), ("DYNO", 10, 10), ("OTHER", 60, 60)],
)
def test_the_grace_is_cut_only_where_the_platform_would_kill_first(
    monkeypatch, variable, asked, fitted
):
    for name in "DYNO", "SCALINGO_APPLICATION_ID":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, "mail.1")
    assert fitted_grace(asked) == fitted


def test_a_missing_setting_is_named(fake, monkeypatch):
    monkeypatch.delenv("APP", raising=False)
    for variable in fake.token_variable, fake.app_variable:
        monkeypatch.setenv(variable, " ")
        with pytest.raises(InvalidArguments, match=f"set {variable} to"):
            CLIENTS[fake.name]()


@pytest.mark.parametrize("token", ["hunter2\nmore", "Bearer hunter2", "hunter2\u2026"])
def test_a_mangled_token_is_refused_and_not_quoted(fake, monkeypatch, token):
    monkeypatch.setenv(fake.token_variable, token)
    with pytest.raises(InvalidArguments, match=fake.token_variable) as refusal:
        CLIENTS[fake.name]()
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("start", ["", "ftp://", "http://me:hunter2@"])
def test_an_unsafe_address_is_refused_and_not_quoted(fake, monkeypatch, start):
    monkeypatch.setenv(f"{fake.name.upper()}_API_URL", fake.url.replace("http://", start))
    with pytest.raises(InvalidArguments, match="must begin with https://") as refusal:
        CLIENTS[fake.name]()
    assert "hunter2" not in str(refusal.value)
