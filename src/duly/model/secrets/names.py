"""Which names hold a secret, judged by their whole words."""

import re
from functools import lru_cache

# Every secret name has one of these in it, and most text has none. Grouping them by their first
# letters halves the time of a search.
HINT = re.compile(
    r"p(?:ass|w|in)|s(?:ecret|sn)|c(?:red|ard|ookie|v[vc])|key|token|auth|otp|jwt|bearer"
)

_WORD = re.compile(r"[A-Z]+s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These count at the end of a word too, as in dbpassword.
_STEM = re.compile(
    r"pass(?:wor[dt]|wd?|phrase|code)|secret|credential|token|pwd|cardnumber"
    r"|(?:api|access|private|signing|encryption|master|auth)key|(?:db|user|smtp|ssh|admin)pass$"
)
_WHOLE = re.compile(
    r"pass|pw|creds|o?auth|authori[sz]ation|cookies?|cvv|cvc|t?otp|pin|ssn|jwt|bearer"
)
_KINDS_OF_KEY = re.compile(
    r"api|access|private|priv|signing|encryption|master|account|shared|ssh|hmac|subscription"
    r"|session|licen[sc]e"
)
# Other tokens, in the plural, are a language model's.
_KINDS_OF_TOKENS = re.compile(r"|access|api|refresh|device|auth|bearer|session|push|id|csrf|reset")
_DESCRIBES = re.compile(
    r"(?:id|uuid|arn|ref|name|label|count|total|length|len|size|type|kind|format|version|index"
    r"|expiry|expire|expiration|expired|ttl|age|lifetime|timeout|at|on|in|date|time|timestamp"
    r"|second|minute|hour|day|limit|budget|usage|used|cost|price|rate|attempt|status|state"
    r"|enabled|disabled|required|valid|verified|changed|sent|policy|strength|scope|method|mode"
    r"|scheme|provider|backend|algorithm|issuer|audience|owner|user|username|email|domain|host"
    r"|endpoint|file|path|dir|field|error|exception|failed|failure|consent|less)s?"
)
_FLAG = re.compile(r"--[\w.-]{1,100}|-(?:[A-Z][A-Za-z]{1,100}|[a-z_.-]{1,100})")
_FIELDS = frozenset({"id", "name", "email", "user", "username", "login"})
_ASKS = frozenset({"has", "is", "use", "needs", "requires", "num", "max", "min"})
# What may be joined to the end of a stem, as in secretkey. Anything else makes another word.
_STILL_SECRET = re.compile(r"s?(?:key|hash|value|str|string|text|data|json|code)?s?")


def is_secret(name: str) -> bool:
    return bool(HINT.search(name.lower())) and _has_secret_words(name[-200:])


@lru_cache(4096)
def _has_secret_words(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name)]
    for joint in ("by", "for"):  # passwords_by_id holds passwords.
        if joint in words[1:] and _holds_secret(words[: words.index(joint, 1)]):
            return True
    return _holds_secret(words)


def _holds_secret(words: list[str]) -> bool:
    if not words or words[0] in _ASKS or _DESCRIBES.fullmatch(words[-1]):
        return False
    if words[-1] in ("url", "uri") and words[-2:-1] in (["token"], ["auth"], ["oauth"]):
        return False  # Where to ask for one. A password_reset_url has one in it.
    return any(map(_is_secret_word, ["", *words], words))


def _is_secret_word(before: str, word: str) -> bool:
    if word in ("key", "keys"):
        return bool(_KINDS_OF_KEY.fullmatch(before))
    if word.endswith("tokens"):
        return bool(_KINDS_OF_TOKENS.fullmatch(word.removesuffix("tokens") or before))
    if _WHOLE.fullmatch(word) or (before == "card" and word in ("number", "numbers", "no")):
        return True
    for stem in _STEM.finditer(word):
        rest = word[stem.end() :]
        is_password = stem[0] in ("password", "passwd")  # No other word begins with these.
        if _STILL_SECRET.fullmatch(rest) or (is_password and not _DESCRIBES.fullmatch(rest)):
            return True
    return False


def hides(name: str, value: object) -> bool:
    """Whether this value is a secret for having this name."""
    return is_secret(name) and not is_count(name, value)


def is_count(name: str, value: object) -> bool:
    """Under `tokens`, a number says how many, and so do those in {"input": 12, "output": 3}."""
    if not name.lower().endswith("tokens"):
        return False
    if isinstance(value, str):
        return value.isdigit() and len(value) < 10
    numbers = value.values() if isinstance(value, dict) else [value]
    return all(isinstance(number, int | float) for number in numbers)


def is_secret_flag(name: str) -> bool:
    """Whether the next word of a command line is a secret."""
    is_switch = name.startswith(("--no-", "--ask-")) or name.endswith("-stdin")
    return bool(_FLAG.fullmatch(name)) and not is_switch and is_secret(name)


def is_pair(name: str, value: object) -> bool:
    """Whether a list of these two gives a secret. ["password", "email"] only names two fields."""
    is_field = isinstance(value, str) and value in _FIELDS
    return not is_field and could_be_name(name) and hides(name, value)


def could_be_name(text: str) -> bool:
    """Whether a value is short enough to name another."""
    return len(text) <= 100 and text.count(" ") < 2


def is_label(name: str) -> bool:
    """Whether it gives the name in an object like {"name": ..., "value": ...}."""
    return name.lower().endswith(("name", "key", "header", "field"))


def is_value(name: str) -> bool:
    return name.lower().endswith(("value", "values"))
