"""Searching jobs, which Redis keeps in several sorted sets and with their metadata escaped."""

import random

import pytest

from duly.model.changes import Append, Insert
from duly.model.jobs import State
from duly.model.terms import Term, matcher
from duly.stores.protocol import ClaimRequest, Lease
from duly.stores.redis.history import PACE
from duly.stores.redis.store import RedisStore

READY = "q", State.READY


@pytest.fixture
def store(shared_redis, namespace, clock):
    store = RedisStore(shared_redis.url, namespace, clock)
    yield store
    store.close()


def found(store, *terms, backwards=False):
    steps = [store.search(READY, terms, None, backwards)]
    while steps[-1].next:
        steps.append(store.search(READY, terms, steps[-1].next, backwards))
    return [job.id for step in steps for job in step.jobs]


@pytest.mark.parametrize("microseconds", [0, 200, 10**6])
def test_steps_of_any_length_find_each_job_once_across_priorities_and_tenants(
    store, clock, monkeypatch, microseconds
):
    monkeypatch.setitem(PACE, "idle", microseconds)
    rng = random.Random(3)
    kinds = [{}, {}, {"priority": 1}, {"priority": -4}, {"tenant": "t"}, {"delay": 0.5}]
    for second in range(10):
        ids = [f"{rng.random()}" for _ in range(300 if microseconds else 30)]
        some = kinds if second < 7 else kinds[:1]
        payloads = b"[7]", b"[8]"
        store.apply([Insert(it, "q", "j", rng.choice(payloads), **rng.choice(some)) for it in ids])
        clock.advance(1)
    store.apply([Insert("not yet due", "q", "j", b"[7]", delay=60)])
    expected = [job.id for job in store.scan(READY, limit=5000) if job.payload == b"[7]"]
    assert len(expected) > 100
    assert found(store, Term("7", whole=True)) == expected
    assert found(store, Term("7", whole=True), backwards=True) == expected[::-1]


@pytest.mark.parametrize("text", ['"path":"/a/b"', "/A/", r"\"x\"", "é"])
def test_a_term_is_found_in_metadata_that_is_stored_with_escapes(store, text):
    store.apply([Insert("a", "q", "j", meta=r'{"path":"/a/b","é":"\"x\""}'), Insert("b", "q", "j")])
    assert found(store, Term(text)) == found(store, Term("j"), Term(text)) == ["a"]
    assert found(store, Term("j", one_of=(Term("absent"), Term(text)))) == ["a"]


@pytest.mark.parametrize("text", ["0", "1", "ready", "q"])
def test_what_every_stored_job_has_is_no_match(store, text):
    store.apply([Insert("plain", "q", "j"), Insert("urgent", "q", "j", priority=1)])
    assert found(store, Term(text, whole=True)) == []


def test_a_value_overwritten_with_garbage_is_searched_as_a_payload(store, shared_redis, namespace):
    store.apply([Insert("a", "q", "j"), Insert("gone", "q", "j")])
    shared_redis.client().hset(f"duly:{{{namespace}}}:jobs", "a", b"\xff needle")
    shared_redis.client().hdel(f"duly:{{{namespace}}}:jobs", "gone")
    assert found(store, Term("needle")) == found(store) == ["a"]


def test_any_spelling_of_a_term_is_found_and_nothing_else(store):
    rng = random.Random(4)

    def word(length):
        return "".join(rng.choices("aAbBC1 /", k=length))

    texts = {f"{n:03}": word(24) for n in range(40)}
    store.apply([Insert(it, "q", "j", text.encode()) for it, text in texts.items()])
    entries = [f'["_","{text}"]'.encode() for text in texts.values()]
    store.apply([Append("_", entry) for entry in entries])
    pieces = [text[rng.randrange(24) :][: rng.randint(1, 20)] for text in texts.values()]
    for text in [*map(str.swapcase, pieces), *(word(rng.randint(1, 6)) for _ in range(60))]:
        one_of = tuple(Term(word(2), rng.random() < 0.3) for _ in range(rng.choice([0, 3])))
        terms = [Term(text, rng.random() < 0.3), Term(word(1), one_of=one_of)]
        has_terms = matcher(terms)
        assert found(store, *terms) == [it for it in texts if has_terms(texts[it].encode())]
        assert store.history.search(terms).entries == [*filter(has_terms, reversed(entries))]


def test_steps_are_short_only_while_jobs_are_being_claimed(store, clock, monkeypatch):
    monkeypatch.setitem(PACE, "busy", 0)
    monkeypatch.setitem(PACE, "idle", 10**7)
    store.apply([Insert(f"{n}", "q", "j") for n in range(500)] + [Insert("a", "other", "j")])
    store.heartbeat([Lease("owner", 600, new=True)])
    store.exchange("owner", 1, [], ClaimRequest(1, [("other", 1)]))
    assert store.search(READY, [Term("absent")]).looked == 1
    clock.advance(1)
    assert store.search(READY, [Term("absent")]).looked == 500


@pytest.mark.parametrize("text", ["xx", "absent"])
def test_a_step_reads_only_a_few_large_jobs(store, text):
    store.apply([Insert(f"{n}", "q", "j", b"x" * 500_000) for n in range(20)])
    assert store.search(READY, [Term(text)]).looked <= 5
