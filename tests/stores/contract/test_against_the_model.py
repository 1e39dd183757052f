"""Any sequence of calls gets the same answers from a store as from the in-memory model."""

import json

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)
from msgspec import UNSET
from msgspec.structs import replace

from duly.model.changes import (
    Admit,
    Append,
    Contents,
    CountDown,
    Drop,
    DropAll,
    Insert,
    Move,
    Owned,
    Put,
    Release,
    Remove,
    Revoke,
    Transfer,
)
from duly.model.errors import LeaseLost
from duly.model.jobs import ENDED, STORED, State
from duly.model.keys import PAUSED
from duly.model.terms import Term, matcher
from duly.stores.protocol import ClaimRequest, Lease
from tests.support.clock import MovableClock
from tests.support.model_store import ModelStore

IDS = [f"job{n}" for n in range(10)]
QUEUES = ["a", "b"]
LANES = ["lane/x", "lane/é y"]
OWNERS = ["first", "second"]

ids, queues, lanes, owners = map(st.sampled_from, (IDS, QUEUES, LANES, OWNERS))
keys = st.sampled_from(["count/1", "count/2", PAUSED + "b", "quiet"])
values = st.sampled_from(["1", "2", "3"])
spans = st.sampled_from([0.001, 1, 5])
metadata = st.sampled_from(["", '{"note": "ü \\" /"}'])
moments = st.sampled_from([None, None, 1_700_000_000.25, 1_799_999_998, 1_800_000_002])
conditions = st.sampled_from([UNSET, UNSET, None, "1", "2"])

plain_changes = st.one_of(
    st.builds(Put, keys, values, st.none() | spans),
    st.builds(Drop, keys),
    st.builds(Put, keys, values, expect=conditions, optional=st.just(True)),
    st.builds(Drop, keys, conditions, optional=st.just(True)),
    st.builds(CountDown, keys, st.tuples(st.builds(Release, lanes), st.builds(Put, keys, values))),
    st.builds(Release, lanes, st.integers(0, 3)),
)
finalizers = st.lists(plain_changes, max_size=2).map(tuple)
inserts = st.builds(
    Insert,
    ids,
    queues,
    st.just("shop.job"),
    st.binary(max_size=6),
    delay=st.sampled_from([0, 0, 0, 1, 5]),
    at=st.sampled_from([0, 0, 1_800_000_003.5]),
    priority=st.sampled_from([0, 0, 0, -10, 3]),
    tenant=st.sampled_from(["", "", "acme", "zed\n"]),
    lane=st.sampled_from(["", "", "", *LANES]),
    meta=metadata,
    finalizers=finalizers,
    enqueued=moments,
)
contents = st.builds(
    Contents, st.binary(max_size=6), st.sampled_from([0, 3]), st.sampled_from(["", "acme"])
)
appends = st.builds(
    lambda job_id, note: Append(job_id, json.dumps([job_id, note]).encode()), ids, metadata | values
)
terms = st.lists(st.builds(Term, st.sampled_from(["1", "JOB", "note"]), st.booleans()), max_size=2)
admits = st.builds(
    Admit,
    lanes,
    st.lists(keys, max_size=2, unique=True).map(tuple),
    value=values,
    lag=st.just(0) | spans,
    meta=metadata,
    finalizers=finalizers,
    id=st.sampled_from(["", "", "", *IDS[:2]]),
    waiters=st.lists(st.sampled_from(["waiter/a", "waiter/b"]), max_size=2).map(tuple),
    optional=st.booleans(),
)


class SameAnswers(RuleBasedStateMachine):
    def __init__(self, make_store):
        super().__init__()
        self.clock = MovableClock(1_800_000_000)
        self.model, self.store = ModelStore(self.clock), make_store(self.clock)
        self.turn = 0
        self.both(lambda store: store.heartbeat([Lease(name, 6, new=True) for name in OWNERS]))

    def teardown(self):
        self.store.close()

    def both(self, call):
        def answer(store):
            try:
                return call(store)
            except LeaseLost:
                return LeaseLost

        assert answer(self.store) == answer(self.model)

    def change_to_a_job(self, draw):
        job_id = draw(st.sampled_from([job.id for job in self.model.read(IDS)] or IDS))
        job = self.model.job(job_id)
        version = (job.version if job else 1) - draw(st.sampled_from([0, 0, 0, 1]))
        to = draw(st.sampled_from([None, *(s for s in STORED if s is not State.SCHEDULED)]))
        if to is None:
            return Remove(job_id, version)
        return Move(
            job_id,
            version,
            to,
            delay=draw(st.sampled_from([None, 0, 2])),
            lane=draw(lanes) if to is State.BLOCKED else "",
            owner=draw(owners) if to is State.RUNNING else "",
            meta=draw(st.none() | metadata),
            keep=draw(st.none() | spans) if to in ENDED else None,
            finalizers=draw(st.none() | finalizers),
            contents=draw(st.none() | contents),
            ended=draw(moments) if to in ENDED else None,
        )

    def groups(self, draw):
        conditional = st.builds(Put, keys, values, expect=conditions) | st.builds(
            Drop, keys, conditions
        )
        others = st.one_of(
            st.builds(Owned, ids, owners),
            st.builds(DropAll, st.sampled_from(["count/", "q"])),
            st.builds(Transfer, lanes, lanes, st.integers(0, 3)),
        )
        change = st.one_of(
            st.composite(self.change_to_a_job)(), inserts, plain_changes | conditional, others
        )
        group = st.lists(
            change, max_size=3, unique_by=lambda c: getattr(c, "id", getattr(c, "key", ""))
        )
        entries = st.lists(appends, max_size=2)
        return draw(
            st.lists(st.builds(list.__add__, group, entries) | st.tuples(admits), max_size=3)
        )

    @rule(jobs=st.lists(inserts, min_size=1, max_size=6))
    def enqueue(self, jobs):
        self.both(lambda store: store.apply_each([[job] for job in jobs]))

    @rule(key=st.sampled_from(["waiter/a1", "waiter/a2", "waiter/b"]), lane=lanes)
    def wait(self, key, lane):
        self.both(lambda store: store.apply([Put(key, lane, 5)]))

    @rule(jobs=st.lists(st.tuples(inserts, lanes), max_size=4), some=st.lists(admits, max_size=5))
    def admit(self, jobs, some):
        groups = [*([replace(job, lane=lane)] for job, lane in jobs), *([it] for it in some)]
        self.both(lambda store: store.apply_each(groups))

    @rule(data=st.data())
    def apply(self, data):
        groups = self.groups(data.draw)
        self.both(lambda store: store.apply_each(groups))

    @rule(
        data=st.data(),
        owner=owners,
        slots=st.integers(0, 4),
        steps=st.lists(st.tuples(queues, st.integers(0, 4)), min_size=1, max_size=3),
        ahead=st.sampled_from([1, 1, 1, 0, -1]),
    )
    def exchange(self, data, owner, slots, steps, ahead):
        outcomes, turn = self.groups(data.draw), self.turn + ahead
        self.turn = max(self.turn, turn)

        def call(store):
            answer = store.exchange(owner, turn, outcomes, ClaimRequest(slots, steps, "quiet"))
            return answer.now, answer.refused, answer.jobs

        self.both(call)

    @rule(owner=owners, new=st.booleans(), ttl=spans, info=metadata)
    def heartbeat(self, owner, new, ttl, info):
        self.both(lambda store: store.heartbeat([Lease(owner, ttl, info, new)]))

    @rule(owner=owners, force=st.booleans())
    def revoke(self, owner, force):
        self.both(lambda store: store.apply([Revoke(owner, force)]))

    @rule(seconds=spans)
    def pass_time(self, seconds):
        self.clock.advance(seconds)

    @rule()
    def purge(self):
        self.both(lambda store: store.purge())

    @rule(
        where=st.tuples(queues, st.sampled_from(STORED)) | lanes,
        how=st.tuples(st.integers(1, 3), st.booleans(), st.sampled_from([0, 1])),
    )
    def scan(self, where, how):
        for after in [None, *((job.at, job.id) for job in self.model.read(IDS))]:
            self.both(lambda store, after=after: store.scan(where, after, *how))

    @rule(where=st.tuples(queues, st.sampled_from(STORED)) | lanes, terms=terms, back=st.booleans())
    def search(self, where, terms, back):
        def call(store):
            steps = [store.search(where, terms, None, back)]
            while steps[-1].next:
                steps.append(store.search(where, terms, steps[-1].next, back))
            jobs = [job for step in steps for job in step.jobs]
            return [j for j in jobs if matcher(terms)(f"{j.name}\n{j.meta}\n".encode() + j.payload)]

        self.both(call)

    @rule(terms=terms)
    def search_history(self, terms):
        def call(store):
            steps = [store.history.search(terms)]
            while steps[-1].next:
                steps.append(store.history.search(terms, after=steps[-1].next))
            return sorted(filter(matcher(terms), (it for step in steps for it in step.entries)))

        self.both(call)

    @rule(prefix=st.sampled_from(["", "count/", "quiet"]), after=keys, limit=st.integers(1, 3))
    def records(self, prefix, after, limit):
        self.both(lambda store: list(store.records(prefix, after, limit).items()))

    @rule(after=st.just("") | lanes, limit=st.integers(1, 2))
    def read_many(self, after, limit):
        self.both(lambda store: list(store.lanes("lane/", after, limit).items()))
        self.both(lambda store: store.first_in_lanes([*LANES, "empty"], limit))
        self.both(lambda store: store.records_under(["count/", "none", "waiter/"], limit))
        self.both(lambda store: store.peek(["count/", "none", "waiter/"], ["lane/", "empty/"]))

    @invariant()
    def everything_reads_the_same(self):
        self.both(lambda store: store.read(IDS))
        self.both(lambda store: list(store.records("").items()))
        self.both(lambda store: list(store.lanes("lane/").items()))
        self.both(lambda store: [store.jobs_of(owner) for owner in OWNERS])
        self.both(summary)
        self.both(lambda store: (store.history.read(IDS), store.history.extent().entries))


def summary(store):
    stats = store.stats()

    def outline(slices):
        return slices[:8], sum(count for _, count in slices)

    return stats.owners, {
        name: (
            queue.counts,
            queue.paused,
            *map(outline, (queue.ready, queue.scheduled, queue.running)),
        )
        for name, queue in stats.queues.items()
    }


QUICK = {"memory": 40, "sqlite": 40, "redis": 15, "postgres": 6, "mysql": 5, "mongodb": 2}
THOROUGH = {"memory": 120, "sqlite": 120, "redis": 120, "postgres": 80, "mysql": 30, "mongodb": 12}


@pytest.mark.parametrize(
    ("make_store", "examples"),
    [*QUICK.items(), *(pytest.param(*run, marks=pytest.mark.slow) for run in THOROUGH.items())],
    indirect=["make_store"],
)
def test_a_store_answers_as_the_model_does(request, make_store, examples):
    # Shrinking a failure takes a server so long that it would read as a time-out.
    is_local = request.node.callspec.params["make_store"] in ("memory", "sqlite")
    run_state_machine_as_test(
        lambda: SameAnswers(make_store),
        settings=settings(
            max_examples=examples,
            stateful_step_count=40,
            phases=list(Phase) if is_local else [Phase.generate],
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
