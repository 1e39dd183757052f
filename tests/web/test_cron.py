import duly
from tests.support.commands import Commands


def test_a_schedule_shows_what_became_of_its_last_run(desk, visitor):
    desk.job(cron=duly.Cron("0 9 * * *", tz="Asia/Kolkata"))

    def last():
        [row] = visitor.data("/cron")["schedules"]
        return row["last_state"], row["last_error"]

    assert last() == (None, None)
    visitor.act("/cron/run", name="job"), desk.run(error=duly.Abort("no rows"))
    assert last() == ("dead", "Abort: no rows")
    job_id = visitor.act("/cron/run", name="job")["id"]
    assert last() == ("ready", None)
    desk.run()
    assert last() == ("done", None)
    assert f"/jobs/{job_id}" in visitor.get("/cron").text
    assert "2027-01-16 09:00:00 IST" in Commands(desk.app).cli("cron", TZ="UTC").stdout


def test_run_now_says_when_a_unique_job_stands_for_it(desk, visitor):
    desk.job(cron="@yearly", unique=True)
    first, second = (visitor.act("/cron/run", name="job") for _ in range(2))
    assert (first["enqueued"], second["enqueued"], second["id"]) == (True, False, first["id"])
    assert "enqueued" not in second["message"].lower()
    assert first["id"] in second["message"]
    done = Commands(desk.app).cli("cron", "run", "job")
    assert (done.stdout.strip(), "unique" in done.stderr) == (first["id"], True)


def test_enabling_and_disabling_say_whether_anything_changed(desk, visitor):
    desk.job(cron="@yearly")
    verbs = "enable", "disable", "disable", "enable"
    said = [visitor.act(f"/cron/{verb}", name="job")["message"] for verb in verbs]
    assert ["already" in it for it in said] == [True, False, True, False]
    assert (said[1][:12], said[3][:11]) == ("Disabled job", "Enabled job")
