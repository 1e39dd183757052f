"""The tagged form of a value, for one that plain JSON would lose part of.

A tag is an object of one member, like {"$date": "2027-01-31"}. Only a value that is marked as
tagged has any, and in it a user's dict of that shape is written as pairs. A payload lists its
tagged arguments in a member that no parameter can be named for, and a tagged result has a prefix
that JSON can't. So code that knows no tags refuses both, and can't mistake a tag for a dict.
"""

import re
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

PREFIX = b"$"
TAGGED = "$tagged"

PAIRS = "$dict"
COLLECTIONS = {"$tuple": tuple, "$set": set, "$frozenset": frozenset, "$deque": deque}
# Each of these holds a class's name, and then its contents.
OBJECT = "$object"  # Its fields. A pydantic model then lists those that are unset.
SUBCLASS = "$subclass"  # The value of an enum, or of a subclass of str, int or float.
PYDANTIC = "$pydantic"  # One of pydantic's own types, like a URL, in its JSON form.
DEFAULTDICT = "$defaultdict"  # Its members, and then the name of its factory.
SECRET = "$secret"
CODEC = "$codec"
NAMED = (OBJECT, SUBCLASS, PYDANTIC, DEFAULTDICT, SECRET, CODEC)
FACTORIES = {
    it.__name__: it for it in (int, float, bool, str, bytes, list, tuple, set, dict, deque)
}

_HAS_CODEC = re.compile(rb'\{"\$codec":')
_IS_OPAQUE = re.compile(
    rb'\{"\$(?:codec|secret|pydantic|float|complex|fraction|zone|pattern|deque|ipv\w+)":'
)
_MARK = msgspec.json.encode(TAGGED)

dump = msgspec.json.Encoder(enc_hook=lambda kind: kind.__name__).encode


def tag_of(tree: object) -> tuple[str, Any]:
    """Its tag and what that holds, or else "" and itself."""
    if type(tree) is dict and len(tree) == 1:
        [(key, body)] = tree.items()
        if key.startswith("$"):
            return key, body
    return "", tree


def has_codec(data: bytes) -> bool:
    return bool(_HAS_CODEC.search(data))


def is_opaque(data: bytes) -> bool:
    """Whether it holds a value that `canonical` can't tell from others of its class."""
    return bool(_IS_OPAQUE.search(data))


def untag(tree: Any, secret: Callable[[Any], Any] = lambda value: value) -> Any:
    """The plain data in a tagged value, with each secret as `secret` gives it."""
    tag, body = tag_of(tree)
    if tag in NAMED:
        return secret(untag(body[1])) if tag == SECRET else untag(body[1], secret)
    if tag == PAIRS:
        pairs = [[untag(key, secret), untag(member, secret)] for key, member in body]
        found = {key if type(key) is str else dump(key).decode(): it for key, it in pairs}
        return found if len(found) == len(pairs) else pairs  # The keys 1 and "1" look alike.
    if type(body) is dict:
        return {key: untag(member, secret) for key, member in body.items()}
    return [untag(member, secret) for member in body] if type(body) is list else body


def readable(data: bytes, secret: Callable[[Any], Any] = lambda value: value) -> bytes:
    """A payload or a result as plain JSON. One with no tags, or a damaged one, is left as it is."""
    try:
        if data.startswith(PREFIX):
            return dump(untag(msgspec.json.decode(data[1:]), secret))
        if _MARK in data:
            members = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
            for name in msgspec.json.decode(members.pop(TAGGED)):
                members[name] = msgspec.Raw(dump(untag(msgspec.json.decode(members[name]), secret)))
            return dump(members)
    except (ValueError, TypeError, LookupError, RecursionError):
        return data
    return data
