"""The ECS platform in the test's own process, on a fake whose tasks run nothing."""

import pytest

from duly.autoscale.platforms.ecs import scale_in
from duly.autoscale.platforms.ecs.platform import Ecs
from duly.autoscale.platforms.protocol import Busy, PlatformError
from duly.model.changes import Drop, Put
from duly.model.errors import InvalidArguments
from duly.model.keys import QUIET
from duly.runtime import timing
from tests.support.ecs import KEY, SECRET, TOKEN, FakeEcs, action_of, refusal
from tests.support.paas import DROP, HANG, Reply
from tests.support.reconcilers import Driven, hurry

MAIL = "duly-mail"


@pytest.fixture
def fake(monkeypatch):
    hurry(monkeypatch)
    with FakeEcs() as fake:
        fake.apply(monkeypatch)
        fake.create(MAIL)
        yield fake


@pytest.fixture
def ecs(fake):
    return Ecs("duly", "duly")


def ids(tasks):
    return [task.id for task in tasks]


def fail(fake, action, reply):
    fake.fault = lambda call: reply if action_of(call) == action else None


def shrink(ecs, leaving):
    count = len(ecs.look("mail").names)
    ecs.steer("mail", ids(leaving))
    assert ecs.look("mail").names[: len(leaving)] == ids(leaving)
    ecs.scale("mail", count - len(leaving))


def trouble(ecs):
    with pytest.raises(PlatformError) as raised:
        ecs.look("mail")
    return str(raised.value)


def test_tasks_that_are_asked_for_or_starting_count_as_booting(fake, ecs):
    fake.set(MAIL, 1)
    fake.boots, fake.room = False, 2
    ecs.look("mail")
    ecs.scale("mail", 3)
    (up, starting), fleet = ids(fake.live(MAIL)), ecs.look("mail")
    assert fleet.names == ["(unborn 0)", starting, up]
    assert (fleet.booting, fleet.shortage, fleet.grace) == ({starting}, "", 120)


@pytest.mark.parametrize("place", range(4))
def test_the_chosen_task_is_the_one_that_stops_whatever_its_zone(fake, ecs, place):
    fake.set(MAIL, 4)
    staying = fake.live(MAIL)
    shrink(ecs, [staying.pop(place)])
    assert fake.live(MAIL) == staying


def test_a_large_pool_is_read_and_protected_within_the_limits_on_a_call(fake, ecs):
    fake.set(MAIL, 130)
    tasks = fake.live(MAIL)
    shrink(ecs, tasks[100:115])
    assert fake.live(MAIL) == tasks[:100] + tasks[115:]
    assert {call.status for call in fake.calls} == {200}


def test_protection_lasts_until_ecs_has_chosen_and_no_longer(fake, ecs, monkeypatch):
    fake.set(MAIL, 3)
    *staying, leaving = fake.live(MAIL)
    fake.is_scheduling = False
    shrink(ecs, [leaving])
    monkeypatch.setattr(scale_in, "_RENEW_AFTER", 0)
    monkeypatch.setattr(timing, "PLATFORM_HUNG", 0)
    for _ in range(3):
        fake.advance(240)
        assert set(ecs.look("mail").names) == set(ids(staying))
        assert fake.protected(MAIL) == staying
    fake.schedule(force=True)
    ecs.look("mail")
    assert (fake.live(MAIL), fake.protected(MAIL)) == (staying, [])


def test_protection_ends_by_itself_if_the_autoscaler_does_not_come_back(fake, ecs):
    fake.set(MAIL, 2)
    shrink(ecs, fake.live(MAIL)[1:])
    assert fake.protected(MAIL)
    fake.advance(301)
    assert not fake.protected(MAIL)


def test_another_autoscaler_can_remove_tasks_that_the_last_left_protected(fake, ecs):
    fake.set(MAIL, 3)
    first, second, third = fake.live(MAIL)
    shrink(ecs, [third])
    shrink(Ecs("duly", "duly"), [second])
    assert fake.live(MAIL) == [first]


@pytest.mark.parametrize("place", range(3))
def test_a_new_autoscaler_finishes_a_scale_in_that_ecs_has_yet_to_act_on(fake, ecs, place):
    fake.set(MAIL, 3)
    staying, fake.is_scheduling = fake.live(MAIL), False
    shrink(ecs, [leaving := staying.pop(place)])
    fake.advance(240)
    pool = Driven(Ecs("duly", "duly"), "mail")
    pool.round(2)
    assert (set(pool.fleet.names), pool.quiet) == (set(ids(staying)), [leaving.id])
    fake.advance(240)
    fake.schedule(force=True)
    pool.round(2)
    assert (fake.live(MAIL), fake.protected(MAIL)) == (staying, [])


def test_a_new_autoscaler_that_cannot_tell_which_task_will_stop_resumes_none(fake, ecs):
    fake.set(MAIL, 2)
    fake.is_scheduling = False
    shrink(ecs, [leaving := fake.live(MAIL)[0]])
    fail(fake, "GetTaskProtection", refusal("ServerException", "Oops", 500))
    pool = Driven(Ecs("duly", "duly"), "mail")
    pool.store.apply([Put(QUIET + leaving.id, "")])
    pool.round(1)
    assert (pool.quiet, "Oops" in pool.trouble) == ([leaving.id], True)


@pytest.mark.parametrize("count", [0, 1])
def test_a_drained_task_is_kept_from_jobs_for_as_long_as_ecs_takes_to_stop_it(fake, ecs, count):
    fake.set(MAIL, 2)
    fake.is_scheduling = False
    pool = Driven(ecs, "mail")
    pool.until(lambda: pool.count == count, count)
    drained = pool.quiet
    pool.store.apply([Drop(QUIET + it) for it in drained])  # As when they expire.
    pool.round(count)
    assert (pool.quiet, len(drained)) == (drained, 2 - count)


def test_a_change_that_timed_out_and_takes_effect_later_stops_the_chosen_task(fake, ecs):
    fake.set(MAIL, 2)
    busy, idle = fake.live(MAIL)
    fail(fake, "UpdateService", DROP)
    with pytest.raises(PlatformError, match="did not answer UpdateService"):
        shrink(ecs, [idle])
    assert len(ecs.look("mail").names) == 2
    fake.set(MAIL, 1)
    assert fake.live(MAIL) == [busy]


def test_a_staying_task_that_starts_in_a_scale_in_is_protected_too(fake, ecs):
    fake.set(MAIL, 1)
    fake.boots = False
    fake.set(MAIL, 2)
    fake.is_scheduling = False
    idle, starting = fake.live(MAIL)
    shrink(ecs, [idle])
    fake.boot(starting)
    ecs.look("mail")
    assert fake.protected(MAIL) == [starting]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (refusal("AccessDeniedException"), "duly deploy ecs --policy"),
        (Reply(200, {"protectedTasks": [], "failures": []}), "no reason was given"),
    ],
)
def test_the_count_stays_unless_the_other_tasks_are_protected(fake, ecs, reply, words):
    fake.set(MAIL, 2)
    fake.fault = lambda call: reply if b'"protectionEnabled": true' in call.data else None
    with pytest.raises(PlatformError, match=words):
        shrink(ecs, fake.live(MAIL)[1:])
    assert fake.history(MAIL) == []
    ecs.look("mail")
    ecs.scale("mail", 3)
    assert fake.count(MAIL) == 3


def test_a_task_that_stops_meanwhile_does_not_fail_a_scale_in(fake, ecs):
    fake.set(MAIL, 3)
    fake.is_scheduling = False
    ecs.look("mail")
    fake.stop(fake.live(MAIL)[0], "SpotInterruption")
    ecs.scale("mail", 2)
    assert fake.count(MAIL) == 2


@pytest.mark.parametrize(
    ("count", "words"), [(9, "just changed by something else"), (1, "DEPLOYMENT_BLOCKED")]
)
def test_a_count_that_was_just_changed_by_hand_is_not_overwritten(fake, ecs, count, words):
    fake.set(MAIL, 3)
    fake.is_scheduling = False
    ecs.look("mail")
    fake.set(MAIL, count)
    with pytest.raises(Busy, match=words):
        ecs.scale("mail", 2)
    assert fake.count(MAIL) == count


def test_a_deployment_lets_a_pool_grow_and_puts_off_its_shrinking(fake, ecs):
    fake.set(MAIL, 2)
    fake.begin_deployment(MAIL)
    pool = Driven(ecs, "mail")
    pool.until(lambda: pool.count == 3, 3)
    for _ in range(5):
        pool.round(2)
    assert (fake.count(MAIL), len(pool.quiet), pool.trouble) == (3, 1, "")
    assert "UpdateTaskProtection" not in fake.actions()
    fake.finish_deployment(MAIL)
    pool.until(lambda: pool.count == 2, 2)
    assert not pool.changed_by_hand


def test_a_deployment_that_can_start_no_task_lets_a_pool_shrink_only_to_zero(fake, ecs):
    fake.set(MAIL, 2)
    fake.room = 2
    fake.begin_deployment(MAIL)
    ecs.look("mail")
    with pytest.raises(Busy, match="being deployed"):
        ecs.scale("mail", 1)
    ecs.scale("mail", 0)
    assert not fake.live(MAIL)


def test_a_pool_does_not_go_to_zero_while_a_deployment_s_extra_tasks_may_have_jobs(fake, ecs):
    fake.set(MAIL, 1)
    fake.begin_deployment(MAIL)
    assert len(ecs.look("mail").names) == 1
    with pytest.raises(Busy):
        ecs.scale("mail", 0)


def test_a_scale_in_does_not_hold_up_a_deployment_that_follows_it(fake, ecs):
    fake.set(MAIL, 2)
    shrink(ecs, fake.live(MAIL)[1:])
    fake.begin_deployment(MAIL)
    ecs.look("mail")
    assert not fake.protected(MAIL)


@pytest.mark.parametrize(
    ("boots", "code", "reason", "container", "words"),
    [
        (False, "TaskFailedToStart", "CannotPullContainerError: no such tag", {}, "no such tag"),
        (True, "EssentialContainerExited", "Essential", {"exitCode": 3}, "duly exited with 3"),
        (True, "EssentialContainerExited", "Essential", {"reason": "OutOfMemory"}, "OutOfMemory"),
        (True, "ServiceSchedulerInitiated", "Task failed container health checks", {}, "health"),
    ],
)
def test_a_task_that_failed_is_named_with_its_reason_until_another_has_worked(
    fake, ecs, boots, code, reason, container, words
):
    fake.boots = boots
    fake.set(MAIL, 1)
    fake.is_scheduling = False
    fake.stop(task := fake.live(MAIL)[0], code, reason, **container)
    fleet = ecs.look("mail")
    assert task.id in fleet.shortage
    assert words in fleet.shortage
    assert words in fleet.crashed[fleet.names[0]]

    fake.boots = True
    fake.schedule(force=True)
    assert words in ecs.look("mail").shortage  # The new task may be about to fail too.
    fake.advance(61)
    assert ecs.look("mail").shortage == ""


@pytest.mark.parametrize("since", ["a scale-in", "a deployment", "an hour"])
def test_an_old_failure_is_not_blamed_for_a_new_boot(fake, since):
    fake.set(MAIL, 1)
    fake.stop(fake.live(MAIL)[0], "EssentialContainerExited", "Essential", exitCode=1)
    fake.boots = since == "a scale-in"
    fake.schedule()
    fake.advance(3600 if since == "an hour" else 61)
    if since == "a deployment":
        fake.begin_deployment(MAIL)
    fake.set(MAIL, 0)
    fake.set(MAIL, 1)
    assert Ecs("duly", "duly").look("mail").shortage == ""


def test_a_failure_counts_as_a_crash_until_the_pool_has_been_whole(fake, ecs):
    fake.set(MAIL, 2)
    fake.advance(61)
    fake.boots = False
    fake.stop(fake.live(MAIL)[1], "EssentialContainerExited", "Essential", exitCode=1)
    fake.schedule()
    assert list(ecs.look("mail").crashed) == ids(fake.live(MAIL)[1:])
    shrink(ecs, fake.live(MAIL)[1:])
    ecs.look("mail")
    ecs.scale("mail", 2)
    assert not ecs.look("mail").crashed


def test_a_quota_or_a_failed_deployment_is_given_in_ecs_s_words(fake, ecs):
    quota = "(service duly-mail) was unable to place a task. Reason: You've reached the limit."
    fake.room = 1
    fake.set(MAIL, 2)
    fake.events[MAIL] += [quota, "(service duly-mail) has started 1 tasks: (task 0)."]
    assert ecs.look("mail").shortage == f"ECS: {quota}"
    fake.events[MAIL].append("(service duly-mail) has reached a steady state.")
    assert ecs.look("mail").shortage == ""

    fake.begin_deployment(MAIL)
    fake.rollouts[MAIL] = {"rolloutState": "FAILED", "rolloutStateReason": "Tasks failed to start."}
    assert "Tasks failed to start. It starts no task until" in ecs.look("mail").shortage


def test_a_steady_pool_costs_three_reads_a_look(fake, ecs):
    fake.set(MAIL, 5)
    fake.advance(61)
    ecs.look("mail")
    assert fake.actions() == ["DescribeServices", "ListTasks", "DescribeTasks"]


def test_throttling_pauses_every_pool_and_then_scaling_goes_on(fake, ecs, monkeypatch):
    fake.create("duly-other")
    fail(fake, "DescribeServices", refusal("ThrottlingException", "Rate exceeded"))
    pool = Driven(ecs, "mail")
    pool.round(1)
    assert "Rate exceeded" in pool.trouble
    fake.fault = lambda _: None
    pool.until(lambda: pool.count == 1 and not pool.trouble, 1)

    monkeypatch.setattr(timing, "PLATFORM_POLL", 600)
    fail(fake, "DescribeServices", refusal("ThrottlingException", "Rate exceeded"))
    calls = len(fake.calls)
    assert "whole account" in trouble(ecs)
    with pytest.raises(PlatformError, match="rate limit"):
        ecs.look("other")
    assert len(fake.calls) == calls + 1


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (refusal("AccessDeniedException", "Not authorized."), "Not authorized). Give the auto"),
        (refusal("ExpiredTokenException"), "Check the AWS credentials"),
        (refusal("InvalidSignatureException", f"x-amz-security-token:{TOKEN}"), "clock"),
        (refusal("ServerException", "Oops", 500), "ServerException: Oops"),
        (Reply(502, b"<html>Bad gateway</html>"), "502"),
        (Reply(200, b"<html>Sign in</html>"), "Check AWS_ENDPOINT_URL"),
        (Reply(200, {"services": 3}), "Check AWS_ENDPOINT_URL"),
        (Reply(200, [1]), "Check AWS_ENDPOINT_URL"),
        (DROP, "did not answer DescribeServices"),
        (HANG, "did not answer DescribeServices"),
    ],
)
def test_a_failed_call_is_made_once_and_names_its_cause(fake, ecs, monkeypatch, reply, words):
    if reply == HANG:
        monkeypatch.setattr(timing, "PLATFORM_TIMEOUT", 0.5)
    fail(fake, "DescribeServices", reply)
    message = trouble(ecs)
    assert words in message
    assert TOKEN not in message
    assert fake.actions() == ["DescribeServices"]


def test_a_cluster_or_service_that_cannot_be_scaled_is_named(fake):
    assert "check --cluster" in trouble(Ecs("other", "duly"))
    assert "duly in eu-west-1 has no active service shop-mail" in trouble(Ecs("duly", "shop"))
    fake.create("each-mail", schedulingStrategy="DAEMON")
    assert "REPLICA" in trouble(Ecs("duly", "each"))
    fake.moto("DeleteService", cluster="duly", service=MAIL)
    fake.is_scheduling = False
    assert "no active service" in trouble(Ecs("duly", "duly"))


def test_credentials_that_arrive_late_are_used(fake, ecs, monkeypatch):
    fake.apply(monkeypatch, AWS_CONTAINER_CREDENTIALS_FULL_URI=None)
    assert "none were found" in trouble(ecs)
    fake.apply(monkeypatch)
    fake.fault = lambda call: Reply(500)
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    assert "Check the AWS settings and credentials" in trouble(ecs)
    fake.fault = lambda call: None
    assert ecs.look("mail").names == []


def test_a_token_that_cannot_be_sent_is_not_shown(fake, ecs, monkeypatch):
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    fake.apply(monkeypatch, **keys, AWS_SESSION_TOKEN=f"{TOKEN}\nmore")
    message = trouble(ecs)
    assert TOKEN not in message
    assert "credentials" in message


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"AWS_REGION": None}, "set AWS_REGION"), ({"AWS_PROFILE": "none"}, "Check AWS_PROFILE")],
)
def test_settings_that_can_never_work_are_refused_at_once(fake, monkeypatch, changes, words):
    fake.apply(monkeypatch, **changes)
    with pytest.raises(InvalidArguments, match=words):
        Ecs("duly", "duly")
