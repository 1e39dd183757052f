"""Arguments come back as they went, or are refused."""

import enum
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict
from uuid import UUID, uuid4

import msgspec
import pydantic
import pytest

import duly
from duly.model.signature import Signature


class Colour(enum.StrEnum):
    RED = "red"


@dataclass(eq=False)
class Line:
    price: Decimal
    tags: frozenset[str]


@dataclass(eq=False)
class SpecialLine(Line):
    pass


class Point(NamedTuple):
    x: int
    y: float


class Address(TypedDict):
    town: str
    moved: date


class Customer(pydantic.BaseModel):
    id: UUID = pydantic.Field(alias="customerId")
    extra: Any = None
    secret: pydantic.SecretStr | None = None


def travel(annotation, value):
    def job(item: annotation): ...

    signature = Signature(job, "shop.job")
    return signature.unpack(signature.pack((value,), {}))[1]["item"]


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (datetime, datetime(2027, 1, 2, 3, 4, 5, 6, UTC)),
        (timedelta, timedelta(days=2, microseconds=1)),
        (Decimal, Decimal("1.10")),
        (UUID | None, uuid4()),
        (bytes, b"\0\xff"),
        (str, "ü\0\n"),
        (int, -(2**100)),
        (tuple[int, ...], (1, 2)),
        (set[int], {3, 1, 2}),
        (dict[int, list[Colour]], {1: [Colour.RED]}),
        (Literal["a", "b"], "a"),
        (list[Line], [Line(Decimal(2), frozenset("a"))]),
        (Point, Point(1, 2.5)),
        (Address, {"town": "Lyon", "moved": date(2020, 1, 1)}),
        (list[Customer], [Customer(customerId=uuid4(), extra=[1], secret=None)]),
        (Path, Path("a/b.csv")),
        (Any, {"a": [1, 2.5, None, True]}),
        (Any, nested(90)),
        ("list[Decimal]", [Decimal(1)]),
    ],
)
def test_a_value_comes_back_as_its_annotated_type(annotation, value):
    assert repr(travel(annotation, value)) == repr(value)


def test_a_models_unset_fields_stay_unset_and_its_generated_ones_keep_their_values():
    class Draft(pydantic.BaseModel):
        id: UUID = pydantic.Field(default_factory=uuid4)

    assert travel(Customer, Customer(customerId=uuid4())).model_fields_set == {"id"}
    assert travel(Draft, draft := Draft()) == draft


def test_an_int_may_stand_for_a_float():
    assert repr(travel(float, 3)) == "3.0"


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (int, "1"),
        (int, True),
        (int, None),
        (float, float("nan")),
        (float, 2**53 + 1),
        (str, uuid4()),
        (str, "\ud800"),
        (UUID, str(uuid4())),
        (Decimal, 1.1),
        (Decimal, Decimal("sNaN")),
        (date, datetime.now(UTC)),
        (tuple[int, ...], [1]),
        (Address, {"town": "Lyon", "moved": date(2020, 1, 1), "floor": 3}),
        (Line, SpecialLine(Decimal(1), frozenset())),
        (Line, Line(1.5, frozenset())),
        (Colour, "red"),
        (Customer, Customer(customerId=uuid4(), extra=object())),
        (Customer, {"customerId": uuid4()}),
        (pydantic.SecretStr, "plain"),
        (Annotated[list[int], msgspec.Meta(max_length=1)], (1, 2)),
        (list[Annotated[int, msgspec.Meta(gt=0)]], (0,)),
        (list[int], {1}),
        (int | UUID | str, 1.5),
        (Any, Line(Decimal(1), frozenset())),
        (Any, Point(1, 2.5)),
        (Any, enum.Enum("Size", "SMALL").SMALL),
        (Any, iter([1])),
        (Any, object()),
        (Any, nested(150)),
        (Any, nested(5000)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_would_come_back_different_is_refused(annotation, value):
    with pytest.raises(duly.InvalidArguments, match=r"shop\.job was not enqueued: argument 'item'"):
        travel(annotation, value)


@pytest.mark.parametrize(
    "annotation", ["Undefined", "the charge id", 5, "list[UUID | str | Undefined]"]
)
def test_an_annotation_that_cannot_be_used_is_named(annotation):
    with pytest.raises(duly.InvalidJob, match=r"annotation of 'item' in shop\.job"):
        travel(annotation, "x")


def test_every_kind_of_parameter_is_passed_as_it_was_given():
    def job(a: int, b: int = 2, /, c: int = 3, *rest: Decimal, d: str = "", **more: UUID):
        return a, b, c, rest, d, more

    signature, key = Signature(job, "shop.job"), uuid4()
    for args, kwargs in [((1,), {"c": 9}), ((1, 2, 3, Decimal(4)), {"d": "x", "a": key})]:
        back = signature.unpack(signature.pack(args, kwargs))
        assert job(*back[0], **back[1]) == job(*args, **kwargs)


def test_the_size_limit_is_one_megabyte():
    assert len(travel(str, "x" * 1_000_000)) == 1_000_000
    with pytest.raises(duly.InvalidArguments, match=r"1,048,587 bytes.*pass its id"):
        travel(str, "x" * 2**20)


@pytest.mark.parametrize(
    "arguments",
    [
        {"password": [Decimal("987654321"), object()]},
        {"options": ("postgres://bob:987654321-and-longer-than-the-cut@db/x", object())},
        {"options": {"token": Decimal("987654321"), "copy": "987654321", "bad": object()}},
        {"options": [("Authorization", "987654321"), object()]},
        {"options": [pydantic.SecretStr("987654321"), "987654321", Point(1, 2.5)]},
        {"options": [pydantic.SecretStr("987654321"), "987654321", object()]},
    ],
)
def test_a_refused_argument_shows_no_secret(arguments):
    with pytest.raises(duly.InvalidArguments, match="can't travel") as caught:
        Signature(lambda password=None, options=None: None, "job").pack((), arguments)
    assert "987654321" not in str(caught.value)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (str, "a"),
        ("int", 7),
        (UUID, uuid4()),
        (list[date], [date(2027, 1, 31)]),
        (Point, Point(1, 2.5)),
        (Colour, Colour.RED),
        (Literal["a"], "a"),
        (int | None, 7),
    ],
)
def test_a_parameter_whose_default_is_none_may_be_given_none(annotation, value):
    def lax(item: annotation = None): ...

    def strict(item: annotation): ...

    signature = Signature(lax, "shop.job")
    for it in (None, value):
        assert signature.unpack(signature.pack((), {"item": it}))[1] == {"item": it}
    assert signature.pack((value,), {}) == Signature(strict, "shop.job").pack((value,), {})


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (int, "1"),
        (int, None),
        (int, object()),
        (str, uuid4()),
        (UUID, str(uuid4())),
        (UUID, "none"),
        (list[int], ["1"]),
        (list[int], {1}),
        (tuple[int, int], (1,)),
        (int | UUID, 1.5),
        (Literal["a"], "b"),
        (Customer, {}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_of_the_wrong_type_is_said_not_to_match_its_annotation(annotation, value):
    with pytest.raises(duly.InvalidArguments, match="'item' doesn't match its annotation") as it:
        travel(annotation, value)
    assert "as JSON" not in str(it.value)
    assert "or change the annotation" in str(it.value)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Any, object()),
        (object, object()),
        (dict[str, Any], {"a": Point(1, 2.5)}),
        (list, [iter("")]),
    ],
)
def test_a_value_of_the_right_type_may_still_be_unable_to_travel(annotation, value):
    with pytest.raises(duly.InvalidArguments, match="can't travel as JSON"):
        travel(annotation, value)
