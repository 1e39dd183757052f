"""The values that real code passes, which plain JSON would lose part of."""

import enum
import functools
import ipaddress
import json
import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import attrs
import msgspec
import pydantic
import pytest
from django.db.models import IntegerChoices, TextChoices
from django.utils.datastructures import MultiValueDict
from django.utils.functional import SimpleLazyObject, lazystr
from django.utils.safestring import SafeString
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AliasPath, BaseModel, ConfigDict, Field, SecretBytes, SecretStr
from typing_extensions import TypeAliasType

import duly
from duly.model.codec import SerializationError
from duly.model.codec.custom import CustomTypes
from duly.model.secrets import secrets_in, showable
from duly.model.signature import Signature, digest

T = TypeVar("T")
PARIS, KEY, DAY = ZoneInfo("Europe/Paris"), uuid4(), date(2027, 1, 31)
TWICE = datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=PARIS)
NAIVE = TWICE.replace(tzinfo=None)


class Status(TextChoices):
    PAID = "paid"


class Rank(IntegerChoices):
    HIGH = 3


class Corner(enum.Enum):
    TOP = (0, 1)


class Created(TypedDict):
    id: int


class Moved(TypedDict):
    id: int
    on: date
    note: NotRequired[str]


class Renamed(TypedDict):
    id: int
    on: str


@dataclass(frozen=True)
class Cat:
    name: str


@dataclass(frozen=True)
class Dog:
    name: str


@dataclass
class Box(Generic[T]):
    item: T
    children: "list[Box[T]]" = field(default_factory=list)


class Span(NamedTuple):
    start: datetime
    hours: int = 1


class Renaming(msgspec.Struct, rename="camel", kw_only=True):
    sent_at: datetime
    extra: Any = msgspec.UNSET


@attrs.define
class Slotted:
    _at: datetime
    tags: list[str] = attrs.Factory(list)


class Aliased(BaseModel):
    user_id: int = Field(serialization_alias="userId")
    town: str = Field(validation_alias=AliasPath("address", "town"))
    site: pydantic.HttpUrl | None = None
    at: pydantic.AwareDatetime | None = None
    id: UUID = Field(default_factory=uuid4)


class Login(BaseModel):
    model_config = ConfigDict(extra="allow", use_enum_values=True)
    value: SecretStr
    status: Status | None = None
    fallback: SecretStr = SecretStr("from the environment")


class Revealing(BaseModel):
    value: SecretStr

    @pydantic.field_serializer("value")
    def reveal(self, value):
        return value.get_secret_value()


class Doubling(BaseModel):
    n: int
    hidden: int = Field(0, exclude=True)
    _seen: int = 0

    @pydantic.model_validator(mode="after")
    def double(self):
        self._seen, self.n = self.n, self.n * 2
        return self


class Card(BaseModel):
    kind: Literal["card"] = "card"
    last: str


class Bank(BaseModel):
    kind: Literal["bank"] = "bank"
    last: str


Method = Annotated[Card | Bank, Field(discriminator="kind")]


class Payment(BaseModel):
    method: Method
    extra: Any = None


class Money:
    def __init__(self, text):
        self.text = text

    def __str__(self):
        return self.text

    def __repr__(self):
        return f"Money({self.text})"


class Tip(Money):
    pass


@dataclass
class Bill:
    total: Money

    def __post_init__(self):
        assert isinstance(self.total, Money)


class Invoice(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True)
    total: Money


Json = int | str | date | list["Json"] | dict[str, "Json | None"]
Nested = TypeAliasType("Nested", "T | list[Nested[T]]", type_params=(T,))
Pet = TypeVar("Pet", bound="Cat")


@dataclass
class Document:
    body: Json


class Event(BaseModel):
    data: pydantic.JsonValue
    at: datetime


class Filter(BaseModel):
    value: SecretStr
    pattern: re.Pattern
    recent: deque[int]
    counts: defaultdict[str, list[int]]


@dataclass
class Seeded:
    n: int
    seed: InitVar[int]

    def __post_init__(self, seed):
        self.n += seed
        if seed < 0:
            self.debt = seed


def signature_for(annotation, **codecs):
    def job(item: annotation) -> annotation: ...

    custom = CustomTypes()
    for kind, functions in codecs.values():
        custom.add(kind, *functions)
    return Signature(job, "shop.job", custom=custom)


def travel(annotation, value, **codecs):
    signature = signature_for(annotation, **codecs)
    payload = signature.pack((value,), {})
    signature.verify(payload)
    argument = signature.unpack(payload)[1]["item"]
    assert repr(signature.result.decode(signature.result.encode(value))) == repr(argument)
    return argument


MONEY = Money, (str, Money)
SINGLE = [
    *(DAY, TWICE, NAIVE, TWICE.astimezone(UTC), TWICE.astimezone(timezone(timedelta(hours=-3)))),
    datetime(2027, 3, 28, 2, 30, tzinfo=PARIS),  # The clocks skip it.
    datetime(1880, 1, 1, tzinfo=PARIS),  # Its offset has seconds.
    *(time(9, 30), time(9, 30, tzinfo=PARIS), timedelta(days=-2, microseconds=1), PARIS),
    *(KEY, Decimal("1.10"), Fraction(1, 3), 1 + 2j, float("-inf"), b"\0\xff", bytearray(b"a")),
    *(Path("a/b"), PureWindowsPath("c:/a"), ipaddress.ip_address("::1"), SecretBytes(b"\xff")),
    *(re.compile("a+[flags=2]"), re.compile("^b", re.MULTILINE), deque([DAY])),
    *((), (1, (2**100, [3])), {1}, frozenset([DAY]), {1: "a", "1": "b", (None, DAY): "c"}),
]


@pytest.mark.parametrize("value", SINGLE, ids=lambda it: type(it).__name__)
def test_a_standard_value_needs_no_annotation(value):
    for annotation, sent in [
        (Any, value),
        (object, value),
        (type(value), value),
        (dict, {"a": [value]}),
        (dict[str, Any], {"a": value}),
        (list, [{"a": value}]),
        (Box[Any], Box(value)),
        (Payment, Payment(method=Card(last="1"), extra=value)),
    ]:
        back = travel(annotation, sent)
        assert (repr(back), back) == (repr(sent), sent)


LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(), st.binary()),
    *(st.dates(), st.datetimes(timezones=st.none() | st.timezones()), st.timedeltas(), st.uuids()),
    st.decimals(allow_nan=False),
    st.sampled_from(["$date", "$dict", "$tagged", "$codec", "$secret"]),
)


@given(
    st.recursive(
        LEAVES,
        lambda it: st.lists(it) | st.tuples(it, it) | st.dictionaries(LEAVES, it, max_size=2),
        max_leaves=8,
    )
)
def test_any_nesting_of_standard_values_comes_back_the_same(value):
    assert repr(travel(Any, value)) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "value", "arrives"),
    [
        (str, SafeString("<b>"), "<b>"),
        (str, Status.PAID, "paid"),
        (str | None, lazystr("Hello"), "Hello"),
        (int, Rank.HIGH, 3),
        (float, Rank.HIGH, 3.0),
        (Literal["paid"], Status.PAID, "paid"),
        (Any, {Status.PAID: [Rank.HIGH, lazystr("a")]}, {"paid": [3, "a"]}),
        (list[int], (1, 2), [1, 2]),
        (dict[str, list[str]], {"to": (SafeString("a"),)}, {"to": ["a"]}),
        (Cat, Cat(Status.PAID), Cat("paid")),
        (dict, OrderedDict(a=1), {"a": 1}),
        (Any, defaultdict(list, a=[]), {"a": []}),
        (int | dict[str, int], defaultdict(lambda: 5, a=1), {"a": 1}),
        (list[str] | None, NamedTuple("Name", [("first", str)])("Ada"), ["Ada"]),
        (
            list[tuple[datetime, int]],
            [Span(datetime.fromtimestamp(0, UTC))],
            [(datetime.fromtimestamp(0, UTC), 1)],
        ),
    ],
)
def test_a_stand_in_arrives_as_the_plain_value_and_needs_no_tag(annotation, value, arrives):
    assert repr(travel(annotation, value)) == repr(arrives)
    signature = signature_for(annotation)
    assert signature.pack((value,), {}) == signature.pack((arrives,), {})
    assert b"$" not in signature.pack((value,), {})


def test_a_subclass_that_is_annotated_comes_back_and_is_required():
    assert type(travel(SafeString, SafeString("<b>"))) is SafeString
    with pytest.raises(duly.InvalidArguments, match="str would come back as SafeString"):
        travel(SafeString, "<script>")
    with pytest.raises(duly.InvalidArguments, match="with less in it"):
        travel(dict, MultiValueDict({"a": [1, 2]}))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Created | Moved, {"id": 1}),
        (Created | Moved, {"id": 1, "on": DAY}),
        (Moved | Renamed, {"id": 1, "on": "2027-01-31"}),
        (list[Renamed | Moved | None], [{"id": 1, "on": DAY}, None]),
        (Cat | Dog, Dog("Rex")),
        (Box[Cat | Dog], Box(Dog("Rex"), [Box(Cat("Tom"))])),
        (frozenset[Cat | Dog], frozenset([Dog("Rex")])),
        (UUID | str, KEY),
        (UUID | str, str(KEY)),
        (date | datetime, TWICE),
        (str | Status, Status.PAID),
        (Status | str, "paid"),
        (list[int] | tuple[int, ...], (1,)),
        (Sequence[int], (1, 2)),
        (Mapping[date, Decimal | str], {DAY: Decimal(1)}),
        (Corner, Corner.TOP),
        (Span, Span(TWICE)),
        (Renaming, Renaming(sent_at=TWICE)),
        (Slotted, Slotted(TWICE)),
        (Method, Bank(last="1")),
        (list[Method], [Bank(last="1"), Card(last="2")]),
        (Payment, Payment(method=Bank(kind="bank", last="1"))),
        (Aliased, Aliased(user_id=1, address={"town": "Lyon"}, site="https://a.example", at=TWICE)),
        (Login, Login(value="hunter2", status="paid", more=DAY)),
        (SecretStr | None, SecretStr("hunter2")),
        (pydantic.Secret[date], pydantic.Secret[date](DAY)),
        (pydantic.HttpUrl, pydantic.HttpUrl("https://a.example")),
        (pydantic.RootModel[list[SecretStr]], pydantic.RootModel[list[SecretStr]](["hunter2"])),
        (Doubling, Doubling(n=2, hidden=1)),
        (Json, {"a": [{"b": [[DAY, "2027-01-31"]], "c": None}]}),
        (Document, Document([[[{"a": [DAY]}]]])),
        (Nested[Cat], [Cat("Tom"), [[Cat("Kit")]]]),
        (list[Pet], [Cat("Tom")]),
        (pydantic.JsonValue, {"a": [1, True, {"b": 1.5}]}),
        (dict[str, pydantic.JsonValue], {"a": [None]}),
        (Event, Event(data={"a": [1]}, at=TWICE)),
        (Filter, Filter(value="hunter2", pattern="a+", recent=[1], counts={"a": [1]})),
        (dict | defaultdict[str, int], defaultdict(int, a=1)),
        (Seeded, Seeded(1, 2)),
    ],
    ids=lambda it: type(it).__name__,
)
def test_a_value_comes_back_as_the_type_or_the_unions_member_that_it_was(annotation, value):
    back = travel(annotation, value)
    assert (repr(back), back) == (repr(value), value)
    assert getattr(back, "model_fields_set", None) == getattr(value, "model_fields_set", None)


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (Created | Moved, '{"id": 1, "on": "2027-01-31"}', {"id": 1, "on": DAY}),
        (Method, '{"kind": "bank", "last": "1"}', Bank(last="1")),
        (Cat | Span, '{"name": "Tom"}', Cat("Tom")),
        (SecretStr, "hunter2", SecretStr("hunter2")),
        (Money, "4.50 EUR", Money("4.50 EUR")),
        (list[Bill], '[{"total": "4"}]', [Bill(Money("4"))]),
        (Any, '${"$date":"2027-01-31"}', '${"$date":"2027-01-31"}'),
    ],
)
def test_plain_json_from_a_command_line_is_read_as_those_types(annotation, text, value):
    args, _ = signature_for(annotation, money=MONEY).read_typed((text,), {})
    assert repr(args) == repr((value,))


@pytest.mark.parametrize(
    "lookalike", [{"$date": "2027-01-31"}, {"$tagged": ["item"]}, {"$dict": [[1, 2]]}]
)
def test_a_dict_that_looks_like_a_tag_stays_a_dict(lookalike):
    signature, old = signature_for(Any), json.dumps({"item": lookalike}).encode()
    assert signature.unpack(old)[1] == json.loads(showable(old)) == {"item": lookalike}
    assert signature.result.decode(json.dumps(lookalike).encode()) == lookalike
    assert travel(Any, lookalike) == lookalike
    assert travel(Any, [lookalike, DAY]) == [lookalike, DAY]
    shown = showable(signature.pack(([lookalike, DAY],), {}))
    assert json.loads(shown) == {"item": [lookalike, "2027-01-31"]}


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Money, Money("4")),
        (Any, {"prices": [Money("4")]}),
        (dict[str, Money | None], {"a": Money("4"), "b": None}),
        (str | Money, Money("4")),
        (str | Money, "4"),
        (Bill, Bill(Money("4"))),
        (Invoice, Invoice(total=Money("4"))),
    ],
)
def test_a_codec_carries_its_class_wherever_it_stands(annotation, value):
    assert repr(travel(annotation, value, money=MONEY)) == repr(value)


def test_a_codec_serves_subclasses_and_proxies_and_is_asked_once_at_enqueue():
    calls = []
    codec = Money, (lambda it: calls.append("encode") or (it.text, DAY), calls.append)
    signature = signature_for(Money, money=codec)
    payload = signature.pack((SimpleLazyObject(lambda: Tip("4")),), {})
    signature.values(payload)
    signature.verify(payload)
    signature.unpack(payload)
    assert calls == ["encode", ("4", DAY)]


def test_a_codec_takes_over_a_class_whose_stored_values_still_read():
    old = signature_for(Cat).pack((Cat("Tom"),), {})
    signature = signature_for(Cat, cat=(Cat, (lambda it: it.name.upper(), Cat)))
    assert signature.unpack(old)[1] == {"item": Cat("Tom")}
    assert signature.unpack(signature.pack((Cat("Tom"),), {}))[1] == {"item": Cat("TOM")}


@pytest.mark.parametrize(
    ("annotation", "value"), [(Money, "4"), (str, Money("4")), (Tip, Money("4"))]
)
def test_a_codec_lets_no_other_value_through(annotation, value):
    with pytest.raises(duly.InvalidArguments, match="Expected"):
        travel(annotation, value, money=MONEY)


@pytest.mark.parametrize(
    ("before", "value", "after", "problem"),
    [
        (Any, Money("4"), Any, "no codec for Money"),
        (Any, DAY, int, "Expected `int`, got `date`"),
        (Span, Span(TWICE), Cat, "missing required field `name`"),
        (Login, Login(value="hunter2"), Card, "missing required field `last`"),
    ],
)
def test_a_tagged_value_that_no_longer_fits_is_not_run(before, value, after, problem):
    payload = signature_for(before, money=MONEY).pack((value,), {})
    for read in (signature_for(after).unpack, signature_for(after).verify):
        with pytest.raises(SerializationError, match=problem):
            read(payload)


def test_a_moment_stays_the_same_if_its_zones_rules_change():
    payload = signature_for(datetime).pack((TWICE,), {}).replace(b"Europe/Paris", b"Asia/Tokyo")
    assert signature_for(datetime).unpack(payload)[1]["item"].timestamp() == TWICE.timestamp()


@pytest.mark.parametrize(
    ("annotation", "make"),
    [
        (Any, Money),
        (Bill, lambda text: Bill(Money(text))),
        (Login, lambda text: Login(value=text)),
        (Any, lambda text: {ipaddress.ip_address(f"10.0.0.{text}"), DAY}),
        (Any, re.compile),
        (Any, deque),
        (Any, lambda text: (Decimal(text), {DAY: 1, 2: KEY})),
    ],
)
def test_tagged_values_have_the_same_digest_only_if_they_are_equal(annotation, make):
    signature = signature_for(annotation, money=MONEY)
    one, same, other = (
        digest(signature.values(signature.pack((make(text),), {})), None) for text in "112"
    )
    assert one == same != other


@pytest.mark.parametrize("kind", [Login, Revealing])
def test_a_value_that_is_secret_by_its_type_is_masked(kind):
    signature = signature_for(kind)
    value = kind(value="hunter2")
    for data in (signature.pack((value,), {}), signature.result.encode(value)):
        assert b'{"value":"***"}' in showable(data)
        assert "hunter2" in secrets_in(data)
        assert b"environment" not in data


def test_a_refusal_shows_the_whole_value_and_advice_that_fits():
    value = {"note": "x" * 200, "pet": Cat("Tom")}
    with pytest.raises(duly.InvalidArguments, match=r"`\$\.pet`.*takes dict.*app\.codec") as caught:
        travel(dict, value)
    assert repr(value) in str(caught.value)
    assert "annotat" not in str(caught.value).lower()
    with pytest.raises(duly.InvalidArguments, match="Annotate the parameter"):
        Signature(lambda pet: None, "shop.job").pack((Cat("Tom"),), {})
    with pytest.raises(duly.InvalidArguments, match=f"'{KEY}', which would arrive as UUID"):
        travel(UUID, str(KEY))
    with pytest.raises(duly.InvalidArguments, match="x" * 200):
        signature_for(int).read_typed(("x" * 200,), {})
    with pytest.raises(duly.InvalidArguments) as caught:
        travel(dict[str, SecretStr], {"value": "hunter2"})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("annotation", "value", "why"),
    [
        (defaultdict[str, int], defaultdict(lambda: 5), "default_factory"),
        (defaultdict[str, int], {}, "dict would come back as defaultdict"),
        (Any, deque([1], maxlen=2), "maxlen"),
        (Seeded, Seeded(1, -1), "InitVar.*`debt`"),
        (list, Cat("Tom"), "Cat would come back as list"),
        (Json, [[[1.5]]], "no member"),
    ],
    ids=lambda it: type(it).__name__,
)
def test_a_value_that_cannot_be_rebuilt_whole_is_refused(annotation, value, why):
    with pytest.raises(duly.InvalidArguments, match=why):
        travel(annotation, value)


def test_an_undefined_name_inside_an_alias_is_named():
    with pytest.raises(duly.InvalidJob, match="'Missing' is not defined"):
        signature_for(TypeAliasType("Broken", "list[Missing]")).check()  # noqa: F821


class Recurring(BaseModel):
    at: datetime
    rule: Annotated[
        object,
        pydantic.PlainValidator(lambda it: range(it) if type(it) is int else it),
        pydantic.PlainSerializer(len),
    ]


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Recurring, Recurring(at=datetime(2027, 1, 31, tzinfo=PARIS), rule=3)),
        (list[datetime], [datetime(2027, 1, 31, tzinfo=PARIS)] * 25_000),
    ],
    ids=["a field that has no tag", "too large with tags"],
)
def test_a_zone_travels_as_its_offset_if_only_plain_json_can_carry_the_value(annotation, value):
    assert travel(annotation, value) == value


def test_a_codec_on_a_base_class_must_give_the_annotated_subclass():
    with pytest.raises(TypeError, match=r"codec for Money.*Tip"):
        travel(list[Tip], [Tip("4")], money=MONEY)
    assert type(travel(Tip | Money, Money("4"), money=MONEY)) is Money
    assert type(travel(Tip, Tip("4"), money=(Money, (str, Tip)))) is Tip


@pytest.mark.parametrize(("args", "kwargs"), [((7,), {}), ((Cat("Tom"),), {"dry": True})])
def test_a_decorator_with_parameters_of_its_own_is_told_the_way_out(args, kwargs):
    def feed(cat: Cat): ...

    @functools.wraps(feed)
    def by_id(cat_id, *, dry=False): ...

    with pytest.raises(duly.InvalidArguments, match="a plain function that takes"):
        Signature(by_id, "shop.feed").pack(args, kwargs)
