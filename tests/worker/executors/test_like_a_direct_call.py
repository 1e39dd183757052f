"""What a function would see and do if it were simply called."""

import gzip
import shutil
import signal

import pytest

from tests.support.project import Project

PLACES = [("def", "thread"), ("async def", "thread"), ("def", "process"), ("async def", "process")]
SET_UP = {
    "at import": "set_up()",
    "in a hook": "app.on('worker_start')(set_up)",
    "in an async hook": "app.on('worker_start')(aset_up)",
}


@pytest.mark.parametrize("when", SET_UP)
def test_each_run_gets_its_own_copy_of_the_start_up_context(local, when):
    jobs = "".join(
        f"""
        @app.job(within="5s", name="job{n}", keep="1h", isolation={isolation!r})
        {kind} job{n}() -> list:
            return look_and_meddle()
        """
        for n, (kind, isolation) in enumerate(PLACES)
    )
    shop = local.deploy(f"""
        import contextvars, decimal
        tenant = contextvars.ContextVar("tenant")

        def set_up():
            if "DULY_APP" in os.environ:
                decimal.getcontext().rounding = decimal.ROUND_HALF_UP
                tenant.set({{"name": "default"}})

        async def aset_up():
            set_up()

        def look_and_meddle():
            price = decimal.Decimal("2.665").quantize(decimal.Decimal("0.01"))
            seen = [str(price), dict(tenant.get())]
            decimal.getcontext().rounding = decimal.ROUND_DOWN
            tenant.get()["name"] = "changed"
            return seen

        app.on("done")(lambda event: note("hook", look_and_meddle()[0]))
        {SET_UP[when]}
        {jobs}
    """)
    local.worker("-c", 1)
    runs = [getattr(shop, f"job{n}").enqueue() for n in range(4) for _ in range(2)]
    assert [run.result("30s") for run in runs] == [["2.67", {"name": "default"}]] * 8
    assert [it["key"] for it in local.wait_for("hook", count=8)] == ["2.67"] * 8


@pytest.mark.parametrize(("kind", "isolation"), PLACES[:3])
def test_what_a_job_prints_is_in_the_file_by_its_end_or_its_kill(local, kind, isolation):
    shop = local.deploy(f"""
        @app.job(within="5s", keep="1h", isolation={isolation!r})
        {kind} talk(text: str, hang: bool):
            print(text, end="")
            if hang:
                begin("hang")
                time.sleep(600)
    """)
    worker = local.start("worker", "--log-level", "error", PYTHONUNBUFFERED=None)
    shop.talk.enqueue("half a line", False).result("30s")
    assert worker.log.read_text() == "half a line"
    shop.talk.enqueue(", and the rest\n", True)
    local.wait_for("start")
    worker.signal(signal.SIGKILL, everyone=True)
    assert worker.log.read_text().startswith("half a line, and the rest\n")


def test_a_parameter_type_that_cannot_be_resolved_stops_a_worker_from_starting(local):
    local.deploy("""
        @app.job(within="5s")
        def ship(order: "Order"): ...
    """)
    assert "'order'" in local.refusal("worker", status=1)


@pytest.mark.parametrize("command", ["worker", "run"])
def test_a_worker_whose_release_is_deleted_finishes_its_jobs_and_exits_saying_why(
    tmp_path, namespace, command
):
    (folder := tmp_path / "release").mkdir()
    project = Project(folder, f"sqlite:///{tmp_path}/duly.db", namespace)
    shop = project.deploy("""
        @app.job(within="5s", keep="1h")
        def outlive():
            begin("outlive")
            while HERE.exists():
                time.sleep(0.02)
    """)
    job, worker = shop.outlive.enqueue(), project.start(command)
    try:
        project.wait_for("start")
        worker.log = worker.log.rename(tmp_path / "kept.log")
        shutil.rmtree(folder)
        assert worker.wait() != 0
        assert "has been deleted" in worker.log.read_text().splitlines()[-1]
        assert job.state() == "done"
    finally:
        project.close()


@pytest.mark.parametrize("isolation", ["thread", "process"])
@pytest.mark.parametrize("at_import", ["open", "gzip.open"])
def test_writes_to_files_that_stay_open_survive_a_clean_stop(local, isolation, at_import):
    shop = local.deploy(f"""
        import atexit, ctypes, gzip
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        early = "DULY_APP" in os.environ and {at_import}(HERE / "early", "at")

        @app.on("worker_start")
        def start():
            hoard.append(open(HERE / "hook", "a+"))

        @app.job(within="5s", keep="1h", isolation={isolation!r})
        def write():
            hoard.append(gzip.open(HERE / "packed", "wt"))
            atexit.register(hoard[0].write, " and more")
            for file in (early, *hoard):
                file.write("row")
            libc.fputs(b"row", ctypes.c_void_p(libc.fopen(bytes(HERE / "c"), b"w")))
    """)
    worker = local.worker()
    shop.write.enqueue().result("30s")
    assert worker.stop() == 0
    files = {it: (local.folder / it).read_bytes() for it in ("early", "hook", "packed", "c")}
    for name in ["packed"] + ["early"] * ("gzip" in at_import):
        files[name] = gzip.decompress(files[name])
    assert files == {"early": b"row", "hook": b"row and more", "packed": b"row", "c": b"row"}


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_what_c_code_prints_is_in_the_file_by_the_jobs_end(local, isolation):
    shop = local.deploy(f"""
        import ctypes

        @app.job(within="5s", keep="1h", isolation={isolation!r})
        def talk():
            ctypes.CDLL(None).printf(b"half a line")
    """)
    worker = local.start("worker", "--log-level", "error", PYTHONUNBUFFERED=None)
    shop.talk.enqueue().result("30s")
    assert worker.log.read_text() == "half a line"


def test_any_container_in_a_context_variable_is_copied_if_it_can_be(local):
    shop = local.deploy("""
        import collections, contextvars

        class Frozen(dict):
            __setitem__ = None

        counts, seen, fixed = map(contextvars.ContextVar, "abc")
        counts.set(collections.defaultdict(int))
        seen.set(collections.deque())
        fixed.set(Frozen(size=1))

        @app.job(within="5s", keep="1h")
        def count() -> list[int]:
            counts.get()["runs"] += 1
            seen.get().append("run")
            return [counts.get()["runs"], len(seen.get()), fixed.get()["size"]]
    """)
    local.worker()
    assert [shop.count.enqueue().result("30s") for _ in range(2)] == [[1, 1, 1]] * 2
