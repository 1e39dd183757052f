"""A search's terms as tests that MongoDB makes."""

import re
from collections.abc import Sequence

from pymongo.errors import OperationFailure

from duly.model.terms import Term
from duly.stores.mongodb.connection import Document, MongoConnection
from duly.stores.tables.terms import for_server

# Null if it is not UTF-8.
_PAYLOAD = {"$convert": {"input": "$payload", "to": "string", "format": "utf8", "onError": None}}
# The server can't parse that: it is older than 8.0, or is kept compatible with one that is.
_UNSUPPORTED = {9, 168, 224}


def patterns(terms: Sequence[Term]) -> list[str]:
    terms = for_server(terms)
    choices = ["|".join(map(_pattern, term.one_of)) for term in terms if term.one_of]
    return [*map(_pattern, terms), *choices]


def _pattern(term: Term) -> str:
    text = f"(?i:{re.escape(term.text)})"
    return f"(?<![0-9]){text}(?![0-9a-zA-Z])" if term.whole else text


def reads_payloads(connection: MongoConnection) -> bool:
    try:
        connection.find("format", {}, {"text": _PAYLOAD}, index="_id_")
    except OperationFailure as error:
        if error.code not in _UNSUPPORTED:
            raise
        return False
    return True


def containing(terms: Sequence[Term]) -> Document:
    """An expression that is true of every job that has the terms."""
    tests = [{"$regexMatch": {"input": "$$text", "regex": pattern}} for pattern in patterns(terms)]
    return {
        "$let": {
            "vars": {"text": {"$concat": ["$name", "\n", "$trail", "\n", _PAYLOAD]}},
            "in": {"$or": [{"$eq": ["$$text", None]}, {"$and": tests}]},
        }
    }
