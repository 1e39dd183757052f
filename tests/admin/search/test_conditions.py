"""What typed text finds, and that a store's coarse filter never loses any of it."""

import json
import random
import time
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import msgspec
import pytest

from duly.admin.search.conditions import split
from duly.admin.search.query import MOST_CHARACTERS, MOST_CONDITIONS, read_query
from duly.model import history
from duly.model.errors import InvalidArguments
from duly.model.ids import new_id
from duly.model.jobs import Failure, Metadata, State, StoredJob, meta_of
from duly.model.terms import Term, matcher

UID = UUID("3f2b8c1e-9a4d-4e6f-8b7a-0c1d2e3f4a5b")


def job_with(arguments=None, errors=(), context=None, name="shop.send_receipt", job_id="j"):
    payload = arguments if isinstance(arguments, bytes) else msgspec.json.encode(arguments or {})
    meta = Metadata(
        failures=[Failure(1, "error", it, traceback='File "app.py", line 77') for it in errors],
        headers={f"log.{key}": text for key, text in (context or {}).items()},
    )
    return StoredJob(job_id, 1, State.READY, "q", name, payload, 1, 1, 1, meta=meta.dump())


def finds(text, job):
    """Also checks that a match passes the store's filter, as a stored job and as a record."""
    query = read_query(2, UTC, where=[text])
    if is_match := query.matches(job, 2):
        assert matcher(query.terms())(f"{job.name}\n{job.meta}\n".encode() + job.payload), text
    entry = history.done(job, meta_of(job), 1).entry
    if query.matches(history.parse_record(entry).as_job(), 2):
        assert matcher(query.terms(sees_ids=True))(entry), text
    return is_match


@pytest.mark.parametrize(
    ("text", "matches", "others"),
    [
        ("v=123", [123, "123", 123.0, [7, 123], [[123]], Decimal("123.00")], [1234, -123, 1.123]),
        ("v=123", [{"v": 123}, [{"a": {"v": [123]}}]], [{"w": 123}, "123 ", "0123", {"123": 1}]),
        ("v = 123", [123], [12]),
        ("v==123", [123], ["=123"]),
        ('v="123"', ["123"], [123]),
        ("123", [123, "123", {"a": [123]}], [1234, 4123, "ride 123", 123.5]),
        ("v=007", ["007"], [7, "7"]),
        ("v=-5", [-5, "-5", -5.0], [5, -55]),
        ("v=12.50", [12.5, Decimal("12.5"), Decimal("12.500")], [12.55, 112.5, 125]),
        ("v=100.0", [100, 100.0], [1, 10]),
        ("v=0.0000001", [1e-7], [1e-6]),
        ("v=1e3", [1000, 1000.0, "1e3"], [1]),
        ("12e4567", ["12e4567"], [None, 12]),
        (f"v={2**70 + 1}", [2**70 + 1], [2**70]),
        ("v=1", [1], [True]),
        ("v=True", [True, "true"], [1, False]),
        ("v=null", [None], ["", 0]),
        ("v=None", [None, "None"], [False]),
        ("v=", [""], [None, "a"]),
        ("v=Ada Lovelace", ["Ada Lovelace"], ["Ada", "ada lovelace"]),
        ("ADA@example.com", ["ada@example.com"], ["ada@example.community"]),
        ("v=' a '", [" a "], ["a"]),
        ("v=“a b”", ["a b"], ["a"]),
        ("v=O'Brien", ["O'Brien"], ["Brien"]),
        ('v=say "hi"', ['say "hi"'], ["say hi"]),
        ("v=a=b&c=d", ["a=b&c=d"], ["a"]),
        ("https://example.com/?a=1", ["https://example.com/?a=1"], [1]),
        ("c2VhcmNoIGZvciBtZSBub3c=", ["c2VhcmNoIGZvciBtZSBub3c="], [""]),
        (r"v=C:\temp\new", [r"C:\temp\new"], ["C:\temp\new"]),
        (r'v="a\nb"', ["a\nb"], [r"a\nb"]),
        ("v=Zoë 東京 🚕", ["Zoë 東京 🚕"], ["Zoe"]),
        (r'v="Zo\u00eb \ud83d\ude95"', ["Zoë 🚕"], ["Zo"]),
        ("v=50%_.*", ["50%_.*"], ["50%_xx"]),
        (f"v={UID.hex.upper()}", [UID, UID.hex], [UUID(int=UID.int + 1)]),
        ("v=2027-01-31", [date(2027, 1, 31), datetime(2027, 1, 31, 9, tzinfo=UTC)], ["2027-01-3"]),
        ("v=2027-01-31 09:00+00:00", [datetime(2027, 1, 31, 9, tzinfo=UTC)], [date(2027, 1, 31)]),
        ("v=[123, 124]", [[124, 123, 5]], [[123], 123]),
        ("v.order.number=7", [{"order": {"number": 7}}, [{"order": [{"number": 7}]}]], [7]),
        ("order.number=7", [{"order.number": 7}], [{"reorder": {"number": 7}}, {"number": 7}]),
        ("ride_id=1", [{"ride_ids": [1]}], [{"ride_ids": 1}, {"old_ride_id": 1}]),
        ('"first name"=Ada', [{"first name": "Ada"}], [{"name": "Ada"}]),
        ("max_tokens=5", [{"max_tokens": 5}], [5]),
    ],
)
def test_typed_text_finds_these_values_and_not_those(text, matches, others):
    assert [it for it in matches + others if finds(text, job_with({"v": it}))] == matches


def test_tags_are_no_part_of_a_value():
    user, pairs = {"$codec": ["User", 42]}, {"$dict": [[7, {"$date": "2027-01-31"}], ["n", 1]]}
    job = job_with({"user": user, "days": pairs, "$tagged": ["user", "days"]})
    texts = "user=42", "days.7=2027-01-31", "42", "n=1", "User", "user", "$codec=42"
    assert [it for it in texts if finds(it, job)] == [*texts[:4]]


def test_bare_text_finds_a_name_the_log_context_and_any_attempts_error():
    errors = "HTTPError: 503 from the Mail server", "Timeout after 1500 ms"
    job = job_with({"n": 1}, errors, {"request_id": "r-9", "user": "7"})
    found = "RECEIPT", "mail server", "503", "timeout", "r-9", "request_id=r-9", "user=7"
    found += ("error=from the mail",)
    missed = "50", "500", "77", "app.py", "r-", "user=r-9", "error=receipt", "n=503"
    assert [it for it in found + missed if finds(it, job)] == [*found]


@pytest.mark.parametrize(
    "error",
    [
        "HTTPSConnectionPool(host='api.example.com', port=443): Read timed out. (read timeout=5)",
        "Declined: status=402 code='card_declined' retry=False",
        'No row has order.id="7", total=12.50',
    ],
)
def test_a_pasted_error_finds_its_job_though_it_reads_as_conditions(error):
    job = job_with(errors=[error])
    assert all(finds(it, job) for it in split(error))


def test_a_name_and_value_in_an_error_must_both_be_whole():
    job = job_with(errors=["No receipt for ride_id=123 in city=Newark"])
    texts = "ride_id=123", "city=Newark", "ride_id=12", "id=123", "city=New", "city=123", "city="
    assert [it for it in texts if finds(it, job)] == [*texts[:2]]


def test_the_start_of_an_id_finds_its_job():
    job = job_with(job_id=new_id())
    assert finds(job.id[:12], job)
    time.sleep(0.002)
    assert not finds(new_id()[:12], job)


@pytest.mark.parametrize("payload", [b"\xff[", b"[" * 100_000, b'{"a":1e999}', b"5"])
def test_a_job_that_cannot_be_read_is_still_found_by_its_name(payload):
    job = msgspec.structs.replace(job_with(payload), meta="{")
    texts = "receipt", "a=1", "other"
    assert [read_query(2, UTC, where=[it]).matches(job, 2) for it in texts] == [True, False, False]


def test_no_guess_at_a_secret_is_confirmed():
    typed = {"$secret": ["SecretStr", "opensesame"]}
    arguments = {"login": {"password": "hunter22", "pin": 4821}, "again": "hunter22", "t": typed}
    arguments |= {"dsn": "redis://:swordfish@cache", "argv": ["--token", "abc"], "ride": 5}
    job = job_with(arguments | {"$tagged": ["t"]}, ["ValueError: not hunter22, nor swordfish"])
    guesses = "hunter22", "hunter", "4821", "again=hunter22", "opensesame", "t=***", "abc"
    guesses += "dsn=redis://:swordfish@cache", "swordf", "not h", "error=hunter22", "argv=abc"
    assert [it for it in (*guesses, "ride=5", "nor") if finds(it, job)] == ["ride=5", "nor"]
    with pytest.raises(InvalidArguments, match="named like a secret"):
        finds("login.password=hunter22", job)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("connection refused", ["connection refused"]),
        ("name=Ada Lovelace  ride = 3", ["name=Ada Lovelace", "ride = 3"]),
        ("receipt ride=3", ["receipt", "ride=3"]),
        ('a=1, b="x y=z", c=[1, 2]', ["a=1", 'b="x y=z"', "c=[1, 2]"]),
        ('"status=failed" "again"', ['"status=failed"', '"again"']),
        ("url=/a?b=1&c=2", ["url=/a?b=1&c=2"]),
        ("can't \"open", ["can't \"open"]),
        ("  ", []),
    ],
)
def test_a_box_may_hold_several_conditions(line, expected):
    assert split(line) == expected


def test_the_rarest_term_comes_first():
    query = read_query(2, UTC, where=["paid=true", "ride=123", "to=ada@example.com"], job="send")
    assert query.terms()[:3] == [Term("ada@example.com"), Term("123", whole=True), Term("true")]


@pytest.mark.parametrize("text", ["ride=3", 'ride="3"', "status=done", "status=paid"])
def test_a_value_under_another_name_does_not_pass_the_filter(text):
    passes = matcher(read_query(2, UTC, where=[text]).terms())
    assert not passes(b'{"ride":25,"seats":3,"status":"unpaid","check":"done"}')


def test_a_query_has_limits():
    assert read_query(2, UTC, where=["a=1"] * MOST_CONDITIONS)
    with pytest.raises(InvalidArguments, match="20 conditions"):
        read_query(2, UTC, where=["a=1"] * (MOST_CONDITIONS + 1))
    with pytest.raises(InvalidArguments, match="1,500 characters"):
        read_query(2, UTC, line="x" * (MOST_CHARACTERS + 1))


@pytest.mark.parametrize("seed", range(2))
def test_the_coarse_filter_passes_whatever_a_plain_scan_matches(seed):
    dice, matched = random.Random(seed), 0
    pieces = [
        *"abAB019-.+e \"'\\/\n\x01\x1b\x7f%_=,[é東🚕\u2028",
        "12",
        "true",
        "None",
        "2027-01-31",
    ]

    def text():
        return "".join(dice.choices(pieces, k=dice.randint(1, 4)))

    def scalar():
        number = dice.randint(-130, 130) * dice.choice([1, 1, 0.5, 1e-7, 1e15, 1e21, 1.0])
        return dice.choice([text(), text(), number, str(number), True, None, str(UID)])

    for _ in range(400):
        key, value, other = dice.choice(["k", "é", text()]), scalar(), scalar()
        holder = dice.choice([value, [other, value], {"in": {key: value}}, other])
        errors = [f"{text()}{value}{text()}", f"{text()}{key}={other!r}{text()}"]
        context = {key: str(other)}
        job = job_with({key: holder}, errors, context, name=f"job{text()}")
        for typed in (str(value), str(value).upper(), json.dumps(value), str(other), text()):
            for name in ("", f"{json.dumps(key)}=", "error="):
                matched += bool(typed.strip()) and finds(name + typed, job)
    assert matched > 1000
