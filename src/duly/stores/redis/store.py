"""The store protocol on Redis. The scripts in lua/ do the work; this file calls them."""

import operator
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, AnyStr

import msgspec
from msgspec import Struct

from duly.model.changes import Append, Change, Group, Insert, Move, Put, Remove
from duly.model.errors import LeaseLost, Unavailable
from duly.model.jobs import State, StoredJob
from duly.model.keys import PAUSED
from duly.model.terms import Term
from duly.stores import protocol
from duly.stores.backoff import WriteNumbers
from duly.stores.clock import Clock, to_milliseconds
from duly.stores.durability import Durability
from duly.stores.migrations import FIRST_REVISION, FORMAT_VERSION
from duly.stores.protocol import ClaimRequest, ExchangeResult, Groups, HeartbeatResult, OnWait
from duly.stores.redis import health
from duly.stores.redis.history import PACE, RedisHistory
from duly.stores.redis.replication import Replication
from duly.stores.redis.server import Server
from duly.stores.redis.session import Check

_MAX_WAIT = 1.0  # Shorter than the socket's time-out.

_END_OF_TIME = 10**11
_MAX_UNIFORM = 1000  # Lua can pass only so many arguments to a command.

_Entries = list[tuple[bytes, int]]  # For history, each with the position of its group.


class _Header(Struct, array_like=True, gc=False):
    version: int
    state: State
    queue: str
    name: str
    enqueued: float
    due_after: float
    at_after: float = 0
    owner: str = ""
    priority: int = 0
    tenant: str = ""
    lane: str = ""
    meta: str = ""
    expires: float = 0


class _Unusable(Exception):
    """A stored job is corrupt, or has expired."""


_encode = msgspec.json.Encoder().encode
_decode_header = msgspec.json.Decoder(_Header).decode


class RedisStore(protocol.Store):
    def __init__(self, url: str, namespace: str, clock: Clock | None = None) -> None:
        # The braces put a namespace in one Cluster slot. The second key never exists, which makes
        # a Cluster refuse a script whole, not halfway, while that slot is moving.
        self._prefix = f"duly:{{{namespace}}}:"
        self._server = Server(url, [self._prefix + "format", self._prefix + "absent"])
        self._clock = clock
        self._numbers = WriteNumbers()
        self._replication = Replication()
        self.history: RedisHistory = RedisHistory(partial(self._run, "history"))

    def _apply_each(self, groups: Groups) -> list[bool]:
        # Most writes wait for no replica, since one that is lost leaves its job stored.
        awaited = any(_is_awaited(change) for group in groups for change in group)
        check = self._replication if self.must_be_durable and awaited else None
        try:
            with self._numbers.next() as (sender, number):
                if job := _lone_job(groups):
                    fields = sender, number, job.id, job.queue, *_around_the_time(job)
                    return [not self._call("enqueue", *fields, check=check)]
                call: dict[str, Any] = {"sender": sender, "number": number, "check": check}
                if len(groups) == 1 and (jobs := _uniform(groups[0])):
                    ids, payloads = [job.id for job in jobs], [job.payload for job in jobs]
                    uniform = jobs[0].queue, jobs[0].name, ids, list(map(len, payloads))
                    reply = self._run("apply", b"".join(payloads), alike=uniform, **call)
                else:
                    reply = self._change("apply", groups, [], **call)
        except Unavailable:
            self._durable_until.clear()  # It may come back with other settings, or no replica.
            raise
        refused = set(reply)
        return [position not in refused for position in range(len(groups))]

    def exchange(
        self, owner: str, turn: int, writes: Groups, wanted: ClaimRequest, meanwhile: OnWait = None
    ) -> ExchangeResult:
        done, entries = _first_runs_done(writes)
        reply = self._change(
            "exchange",
            writes[len(done) :],
            entries,
            done=done,
            owner=owner,
            turn=turn,
            wanted=wanted,
            paused=PAUSED,
            meanwhile=meanwhile,
        )
        if reply is None:
            raise LeaseLost(owner)
        now, refused, jobs, next_due = reply
        return ExchangeResult(now / 1000, refused, _jobs(now, jobs), next_due / 1000 or None)

    def heartbeat(self, leases: Sequence[protocol.Lease]) -> HeartbeatResult:
        now, running, lapsed = self._run("upkeep", command="heartbeat", leases=leases)
        renewed = {
            lease.owner: {job_id.decode(): int(entry.split()[0]) for job_id, entry in _pairs(jobs)}
            for lease, jobs in zip(leases, running, strict=True)
            if isinstance(jobs, list)
        }
        return HeartbeatResult(now / 1000, renewed, sorted(owner.decode() for owner in lapsed))

    def read(self, ids: Sequence[str]) -> list[StoredJob]:
        return _jobs(*self._run("reads", command="read", ids=ids))

    def scan(
        self,
        where: tuple[str, State] | str,
        after: protocol.Cursor | None = None,
        limit: int = protocol.PAGE,
        backwards: bool = False,
        load: int = 0,
    ) -> list[StoredJob]:
        read = partial(
            self._run, "reads", limit=limit, load=load, **_range(where, after, backwards)
        )
        if not isinstance(where, str) and where[1] is State.DEAD:
            # These are read by the hundred thousand. The full scan deals with any odd one.
            now, unparsed = read(command="scan_unparsed")
            with suppress(_Unusable):
                return _jobs(now, unparsed, _checked_header)
        jobs = _jobs(*read(command="scan"))
        page = sorted(jobs, key=lambda job: (job.at, job.id), reverse=backwards)[:limit]
        return page[: protocol.fitting((len(j.payload) + len(j.meta.encode()) for j in page), load)]

    def search(
        self,
        where: tuple[str, State] | str,
        terms: Sequence[Term],
        after: protocol.Cursor | None = None,
        backwards: bool = False,
    ) -> protocol.SearchStep:
        now, found, looked, end = self._run(
            "search", terms=terms, pace=PACE, **_range(where, after, backwards)
        )
        jobs = sorted(_jobs(now, found), key=lambda job: (job.at, job.id), reverse=backwards)
        if not end:
            return protocol.SearchStep(jobs, looked, None)
        # One sorted set may have been tested further than another. The next step has that part.
        at, last, is_within = end[0], end[1].decode(), operator.ge if backwards else operator.le
        jobs = [job for job in jobs if is_within((to_milliseconds(job.at), job.id), (at, last))]
        return protocol.SearchStep(jobs, looked, (at / 1000, last))

    def positions(
        self, queue: str, state: State, after: protocol.Cursor | None, limit: int
    ) -> list[protocol.Cursor]:
        request = _range((queue, state), after, backwards=False)
        [flat] = _lists(self._run("reads", command="positions", limit=limit, **request))
        return [(int(at) / 1000, job_id) for job_id, at in _pairs(flat)]

    def records(self, prefix: str, after: str = "", limit: int = protocol.PAGE) -> dict[str, str]:
        start = f"({after}" if after >= prefix else f"[{prefix}"
        reply = self._run("reads", command="records", prefix=prefix, start=start, limit=limit)
        return {key.decode(): value.decode() for key, value in _pairs(reply)}

    def count_numbered(self, prefix: str, count: int, queues: Sequence[str]) -> Counter[State]:
        reply = self._run(
            "reads", command="count_numbered", prefix=prefix, count=count, queues=queues
        )
        return Counter({State(state.decode()): jobs for state, jobs in reply})

    def read_records(self, keys: Sequence[str]) -> dict[str, str]:
        values = self._run("reads", command="values", keys=keys)
        return {key: it.decode() for key, it in zip(keys, values, strict=True) if it is not None}

    def records_under(self, prefixes: Sequence[str], limit: int) -> list[dict[str, str]]:
        reply = self._run("reads", command="records_under", prefixes=prefixes, limit=limit)
        return [dict(_pairs(page)) for page in _lists(reply)]

    def lanes(self, prefix: str, after: str = "", limit: int = protocol.ALL) -> dict[str, float]:
        start = f"({after}" if after >= prefix else f"[{prefix}"
        reply = self._run("reads", command="lanes", prefix=prefix, start=start, limit=limit)
        return {lane.decode(): at / 1000 for lane, at in reply}

    def first_in_lanes(self, lanes: Sequence[str], limit: int) -> list[list[protocol.Cursor]]:
        reply = self._run("reads", command="first_in_lanes", lanes=lanes, limit=limit)
        return [[(int(at) / 1000, job_id) for job_id, at in _pairs(it)] for it in _lists(reply)]

    def jobs_of(self, owner: str) -> list[StoredJob]:
        jobs = _jobs(*self._run("reads", command="held_by", owner=owner))
        return sorted(jobs, key=lambda job: job.id)

    def stats(self) -> protocol.Stats:
        now, queues, owners = self._run("reads", command="stats", paused=PAUSED)
        return protocol.Stats(
            now / 1000,
            {name.decode(): _queue_stats(states, paused) for name, states, paused in queues},
            [
                protocol.Owner(name.decode(), info.decode(), bool(alive), running)
                for name, info, alive, running in sorted(owners)
            ],
        )

    def wait(self, wanted: ClaimRequest, timeout: float) -> bool:
        timeout = min(timeout, _MAX_WAIT)
        # A waiter that may not claim must not consume the wake-up meant for one that may.
        if not wanted.steps or self._has_record(wanted.unless):
            time.sleep(timeout)
            return False
        keys = [f"{self._prefix}wake:{queue}" for queue in wanted.queues]
        return self._server.call("BZPOPMIN", *keys, max(timeout, 0.01)) is not None

    def purge(self, limit: int = 1000) -> int:
        return int(self._run("upkeep", command="purge", limit=limit))

    def migrate(self) -> None:
        self._run("upkeep", command="migrate")

    def revision(self) -> int:
        return int(self._run("reads", command="revision", first=FIRST_REVISION))

    def erase(self) -> None:
        self.now()  # SCAN names no key, so a cluster wouldn't say that the slot had moved.
        cursor = None
        while cursor != b"0":
            cursor, keys = self._server.call(
                "SCAN", cursor or 0, "MATCH", self._prefix + "*", "COUNT", 1000
            )
            if keys:
                self._server.call("UNLINK", *keys)

    def read_durability(self) -> Durability:
        check = self._read_info()
        self._replication.learn(check.info)
        return health.durability(self._server.name, check)

    def warnings(self) -> list[str]:
        check = self._read_info(count_standbys=self.must_be_durable)
        return list(health.warnings(self._server.name, check, self.must_be_durable))

    def advice(self) -> list[str]:
        of_loss = health.durability_advice(self._server) if self.must_be_durable else ()
        return [*of_loss, *health.advice(self._server)]

    def server_metrics(self) -> protocol.ServerMetrics:
        return health.server_metrics(self._server)

    def close(self) -> None:
        self._server.close()

    def _has_record(self, key: str) -> bool:
        """For one that is nearly always absent. Only a script can tell whether it has expired."""
        is_stored = self._server.call("HGET", f"{self._prefix}records", key) is not None
        return is_stored and self.record(key) is not None

    def _read_info(self, *, count_standbys: bool = False) -> health.InfoCheck:
        check = health.InfoCheck(count_standbys=count_standbys)
        try:
            self._run("reads", command="read", ids=[], check=check)
        except Unavailable as error:
            if not check.transient_risk():
                raise Unavailable(str(error)) from None  # No job was sent, so none is in doubt.
        return check

    def _change(self, script: str, groups: Groups, entries: _Entries, **request: Any) -> Any:
        """Payloads and history entries go as separate arguments, since JSON can't carry bytes."""
        payloads: list[bytes] = []
        sent: list[Group] = []
        for position, group in enumerate(groups, len(request.get("done", ()))):
            changes: list[Change] = []
            for change in group:
                if type(change) is Append:
                    entries.append((change.entry, position))
                elif type(change) is Insert:
                    payloads.append(change.payload)
                    changes.append(msgspec.structs.replace(change, payload=b""))
                elif type(change) is Move and change.contents:
                    payloads.append(change.contents.payload)
                    rest = msgspec.structs.replace(change.contents, payload=b"")
                    changes.append(msgspec.structs.replace(change, contents=rest))
                else:
                    changes.append(change)
            sent.append(changes)
        if entries:
            lines, positions = zip(*entries, strict=True)
            payloads += b"\n".join([*lines, b""]), _encode(positions)
            request |= {"has_entries": True, "history_limit": self.history.limit}
        return self._run(script, *payloads, groups=sent, **request)

    def _run(
        self,
        script: str,
        *payloads: bytes,
        meanwhile: OnWait = None,
        check: Check | None = None,
        **request: object,
    ) -> Any:
        return self._call(script, _encode(request), *payloads, meanwhile=meanwhile, check=check)

    def _call(
        self, script: str, *arguments: object, meanwhile: OnWait = None, check: Check | None = None
    ) -> Any:
        now = to_milliseconds(self._clock()) if self._clock else b""
        return self._server.run(script, (*arguments, FORMAT_VERSION, now), meanwhile, check)


def _is_awaited(change: Change) -> bool:
    if isinstance(change, Insert | Put):
        return change.awaited
    return type(change) is Move and change.contents is not None


def _first_runs_done(groups: Groups) -> tuple[list[str], _Entries]:
    """The ids of the leading groups that only remove a job after its first run, as most do."""
    ids: dict[str, None] = {}
    entries: _Entries = []
    for position, group in enumerate(groups[:_MAX_UNIFORM]):
        if not 0 < len(group) <= 2:
            break
        first, last = group[0], group[-1]
        if type(first) is not Remove or first.version != 2 or first.id in ids:
            break
        if type(last) is Append:
            entries.append((last.entry, position))
        elif last is not first:
            break
        ids[first.id] = None
    return [*ids], entries


def _lone_job(groups: Groups) -> Insert | None:
    """The only change, if it adds a job that is due now and has no more than metadata."""
    if len(groups) != 1 or len(groups[0]) != 1 or type(job := groups[0][0]) is not Insert:
        return None
    return job if job == Insert(job.id, job.queue, job.name, job.payload, meta=job.meta) else None


def _around_the_time(job: Insert) -> tuple[bytes, bytes]:
    """A lone job as it is stored, before and after the time of its enqueue."""
    head = b'[1,"ready",%b,%b,' % (_quoted(job.queue), _quoted(job.name))
    if job.meta:
        return head, b',0,0,"",0,"","",%b,0]\n%b' % (_quoted(job.meta), job.payload)
    return head, b",0]\n" + job.payload


def _quoted(text: str) -> bytes:
    """With the escapes that Redis's own JSON has, since a search looks for those."""
    return _encode(text).replace(b"/", rb"\/").replace(b"\x7f", rb"\u007f")


def _uniform(group: Group) -> Sequence[Insert]:
    """The group, if it is all plain jobs of one queue and name, which the script stores at once."""
    if not 0 < len(group) <= _MAX_UNIFORM or type(first := group[0]) is not Insert:
        return ()
    queue, name = first.queue, first.name
    same = [
        it for it in group if type(it) is Insert and it == Insert(it.id, queue, name, it.payload)
    ]
    return same if len(same) == len(group) else ()


def _range(
    where: tuple[str, State] | str, after: protocol.Cursor | None, backwards: bool
) -> dict[str, Any]:
    at, job_id = after or (_END_OF_TIME if backwards else 0, "")
    place = {"lane": where} if isinstance(where, str) else {"queue": where[0], "state": where[1]}
    return {"at": to_milliseconds(at), "id": job_id, "backwards": backwards, **place}


def _lists(reply: bytes) -> list[list[str]]:
    """Many short lists are read much faster as JSON. In Lua's, an empty one is an object."""
    return [it or [] for it in msgspec.json.decode(reply)]


def _pairs(flat: list[AnyStr]) -> Iterator[tuple[AnyStr, AnyStr]]:
    return zip(flat[::2], flat[1::2], strict=True)


def _header(text: bytes, now: int) -> _Header:
    return _decode_header(text.decode(errors="replace"))


def _checked_header(text: bytes, now: int) -> _Header:
    """For a dead job that no script has parsed."""
    try:
        header = _decode_header(text)
    except (ValueError, RecursionError):
        raise _Unusable from None
    if header.state is not State.DEAD or 0 < header.expires <= now:
        raise _Unusable
    return header


def _jobs(
    now: int, flat: list[bytes], header_of: Callable[[bytes, int], _Header] = _header
) -> list[StoredJob]:
    jobs = []
    for job_id, raw in _pairs(flat):
        text, _, payload = raw.partition(b"\n")
        header = header_of(text, now)
        due = header.enqueued + header.due_after
        jobs.append(
            StoredJob(
                job_id.decode(),
                header.version,
                State.SCHEDULED if due > now and header.state is State.READY else header.state,
                header.queue,
                header.name,
                payload,
                header.enqueued / 1000,
                due / 1000,
                (due + header.at_after) / 1000,
                header.priority,
                header.tenant,
                header.lane,
                header.owner,
                header.meta,
            )
        )
    return jobs


def _queue_stats(states: list[Any], paused: int) -> protocol.QueueStats:
    counts = {State(state.decode()): count for state, count, _ in states}
    slices = {state: sorted((at / 1000, n) for at, n in found) for state, _, found in states}
    ready, scheduled, running = (slices.get(s, []) for s in (b"ready", b"scheduled", b"running"))
    return protocol.QueueStats(counts, ready, scheduled, running, bool(paused))
