import base64
import json
import uuid

import msgspec
import pytest

from duly.model import history
from duly.model.excerpts import excerpt
from duly.model.jobs import Metadata, State, StoredJob
from duly.model.secrets import masked, secrets_in
from duly.model.secrets.screening import may_hold_secret

SECRET = "hunter2xyz"
dump = msgspec.json.encode
HIDING_PLACES = [
    {"password": SECRET},
    {"shipping": 1, "dbPass": SECRET},
    {"rows": [{"name": "api_key", "value": SECRET}]},
    {"pair": ["token", SECRET]},
    {"url": f"postgres://shop:{SECRET}@db/shop"},
    {"url": f"https://files.test/a?X-Sig={SECRET}"},
    {"dsn": f"shop:{SECRET}@tcp(db:3306)"},
    {"dsn": f"scott/{SECRET}@db:1521/orcl"},
    {"command": ["mysql", f"-p{SECRET}"]},
    {"command": f"redis-cli -a {SECRET}"},
    {"command": f"curl -u shop:{SECRET} host"},
    {"header": f"Bearer {SECRET}"},
    {"sql": f"CREATE USER a IDENTIFIED BY '{SECRET}'"},
    {"json": json.dumps({"secret": SECRET})},
    {"typed": {"$secret": ["SecretStr", SECRET]}, "$tagged": ["typed"]},
]


def kept(arguments, headers=None):
    found = excerpt(dump(arguments), headers or {}, has_run=True)
    return json.loads(found.arguments), found.is_cut, len(found.arguments)


@pytest.mark.parametrize("arguments", HIDING_PLACES, ids=str)
@pytest.mark.parametrize("padding", [0, 980, 7990, 300_000])
def test_a_secret_is_masked_wherever_it_lies_and_wherever_the_cut_falls(arguments, padding):
    padded = {"text": "x " * (padding // 2)} | arguments
    assert SECRET[:6] not in json.dumps(kept(padded)[0])


@pytest.mark.parametrize("arguments", HIDING_PLACES[:-1], ids=str)
def test_a_secret_that_is_cut_away_is_still_masked_where_it_is_quoted(arguments):
    rows = [*({"line": n} for n in range(2000)), arguments]
    assert kept({"note": f"it is {SECRET}", "rows": rows})[0]["note"] == "it is ***"


def test_a_secret_in_a_header_is_masked_where_an_argument_quotes_it():
    assert kept({"note": f"it is {SECRET}"}, {"authorization": SECRET})[0]["note"] == "it is ***"


def test_a_secret_in_bytes_or_behind_an_escape_is_masked():
    for tail in (0, 50_000):
        encoded = base64.b64encode(f"password={SECRET} {'x' * tail}".encode()).decode()
        assert kept({"data": encoded})[0] == {"data": "***"}
    escaped = b'{"p\\u0061ssword":"hunter2xyz"}'
    assert excerpt(escaped, {}, has_run=True).arguments == b'{"password":"***"}'


@pytest.mark.parametrize(
    "arguments",
    [
        {"ride": 123, "ids": [1, 2.5, -3], "is_new": True},
        {"email": "ann@shop.test", "shipping": "fast", "author": "Zoë"},
        {"id": str(uuid.UUID(int=0xA << 60))},
        {"to": "ann@shop.test", "link": "https://shop.test/rides/7", "event": "signup"},
        {"body": 'Note: the "key" is at the desk.\nYour password was changed, as you asked.'},
    ],
)
def test_ordinary_arguments_need_no_masking(arguments):
    for _ in range(2):  # The second time, their strings may be known.
        assert not may_hold_secret(dump(arguments))
    assert masked(arguments, secrets_in(dump(arguments))) == arguments
    assert may_hold_secret(dump(arguments | {"pin": 1234}))


@pytest.mark.parametrize(
    "large",
    [
        "x" * 500_000,
        "\x01é😀" * 50_000,
        list(range(50_000)),
        {f"field_{n}": n for n in range(20_000)},
        [["y" * 5000] * 10] * 10,
        json.loads("[" * 90 + f'"{"z" * 3000}"' + "]" * 90),
    ],
    ids=lambda it: str(it)[:10].encode("unicode_escape").decode(),
)
def test_a_large_argument_is_cut_and_crowds_out_no_id(large):
    shown, is_cut, size = kept({"large": large, "ride": {"note": "n" * 9000, "id": 123}, "n": [4]})
    assert (is_cut, shown["ride"]["id"], shown["n"]) == (True, 123, [4])
    assert "…" in json.dumps(shown["large"], ensure_ascii=False)
    assert size < 1200


@pytest.mark.parametrize("payload", [b"", b"{broken", b'{"a":"\xff"}', b'{\n"a": 1\n}'])
def test_a_record_is_one_line_of_json_whatever_the_payload(payload):
    job = StoredJob("a", 1, State.READY, "mail", "send", payload, 1, 1, 1)
    entry = history.cancellation(job, Metadata(), 2).entry
    assert (json.loads(entry)[:2], b"\n" in entry) == (["a", "cancelled"], False)


def test_a_plain_record_is_short_and_a_later_release_may_add_to_it():
    times = 1_800_000_000.001, 1_800_000_000.001, 1_800_000_001.5
    call = "within_5_seconds", "shop.send_receipt", b'{"ride":123}'
    job = StoredJob("i" * 22, 2, State.RUNNING, *call, *times, owner="web-4321-abcd/abcdefgh")
    entry = history.done(job, Metadata(attempts=1), 1_800_000_002).entry
    assert len(entry) < 160
    later = dump([*json.loads(entry), {"novelty": 1}, "more"])
    assert history.parse_record(later) == history.parse_record(entry)
    assert history.parse_record(entry).enqueued == 1_800_000_000_001
    assert history.parse_record(b'["a","novelty",1]') is history.parse_attempt(entry) is None
