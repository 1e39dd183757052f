"""Dead letters in bulk, with tracebacks like those that an HTTP client leaves."""

from duly.model.batches import batches
from duly.model.changes import Insert, Move
from duly.model.ids import new_id
from duly.model.jobs import Failure, Metadata, State

QUEUE = "within_5_seconds"
PACKAGES = "/srv/venv/lib/python3.12/site-packages"


def frame(path, line, function, code):
    return f'  File "{path}", line {line}, in {function}\n    {code}\n    {"^" * len(code)}\n'


def traceback(error, function="send", code="client.post(url).raise_for_status()", release=1):
    """About 3 kB. Each release has its own folder and line numbers."""
    library = "".join(
        frame(
            f"{PACKAGES}/httpx/_client.py", 900 + n, f"_send_{n}", "response = self._send(request)"
        )
        for n in range(8)
    )
    own = frame(f"/srv/releases/{release}/shop/tasks.py", 40 + release, function, code)
    heading = "Traceback (most recent call last):\n"
    return (
        f"{heading}{library}httpcore.ProtocolError: the server refused it\n\n"
        "The above exception was the direct cause of the following exception:\n\n"
        f"{heading}{own}{library}{error}\n"
    )


def failure(error, **where):
    return Failure(0, "error", error, 1, "worker", traceback(error, **where))


def die(store, failures, ended=None, payload=None, name="shop.fail", queue=QUEUE):
    """Each failure may be only its error's text. Returns the jobs' ids."""
    ids = []
    for some in batches(failures, 500):
        inserts, moves = [], []
        for each in some:
            ids.append(job_id := new_id())
            meta = Metadata(failures=[Failure(0, "error", each) if type(each) is str else each])
            inserts.append(Insert(job_id, queue, name, payload or b'{"ride_id":%d}' % len(ids)))
            moves.append(Move(job_id, 1, State.DEAD, meta=meta.dump(), ended=ended))
        assert store.apply(inserts)
        assert store.apply(moves)
    return ids


def http_failures(count):
    """Every message has its own URL. Of each ten, six are 503, three 404 and one a refusal."""
    for n in range(count):
        url = f"https://api.mail.example/v2/rides/{n + 1000}/receipt"
        if n % 10 == 9:
            error = f"ConnectError: [Errno 111] Connection refused by 10.0.{n % 200}.{n % 251}"
            yield failure(error, function="connect", code="client.get(url)", release=n % 7)
        else:
            status = (
                "Server error '503 Service Unavailable'"
                if n % 10 < 6
                else "Client error '404 Not Found'"
            )
            yield failure(f"HTTPStatusError: {status} for url '{url}'", release=n % 7)
