"""Finding the values that follow a secret's name, as in password=x or --token x."""

import re
from collections.abc import Iterator

from duly.model.secrets import names, values
from duly.model.secrets.values import CLOSING_QUOTE, QUOTE, Span, end_of, value_at

_NAMED = re.compile(
    rf"(?<![\w.-])(?P<name>(?P<flag>-)[\w.-]*+|[\w.-]++)(?P<quote>{QUOTE})?(?:\]|%5[Dd])?"
    r"(?:[ \t]*+(?P<sign>=>|:=|=|:(?!//|:)|%3[Dd]|%22%3A)[ \t]*+"
    rf"|(?(quote),\s*+(?=b?{QUOTE}|\d)"
    r"|(?:(?P<tag>>)|(?(flag)(?<=\w)(?P<gap> ++)(?!-)|(?!)))))"
)
_ODBC_BRACED = re.compile(r"\{(?:[^}\n]|\}\}){0,200}+\}(?=;|$)")
_ODBC_SPACED = re.compile(r"""[^;=\n"',]{1,100}+(?=;(?:[\w ]{1,40}=|$))""")
_PARAMETER = re.compile(rf"(?:(?!&[\w.%;\[\]-]{{1,60}}+=|{CLOSING_QUOTE})(?:\\++|\S))*+")
# In PostgreSQL's "host=db password=a;b", only a space ends a value.
_SPACED_BEFORE = re.compile(r"""(?<![^\s"'])\w++=[^\s;,&]++ $""")
_SPACED_AFTER = re.compile(r"\S{1,200}+ (?:host|port|user|dbname|sslmode)=")
_HAS_SEPARATOR = re.compile(r"""[^\s"'(\[{;,&]{1,200}+[;,&]\S""")
_UP_TO_SPACE = re.compile(rf"(?:(?!{CLOSING_QUOTE}|[,;](?!\S))(?:\\++ ?|\S))*+")
_REST_OF_FIELD = re.compile(
    rf"(?:(?!{CLOSING_QUOTE}|[,;] |\\++[rn]| [\w.-]{{1,60}}+[=:])(?:\\++|[^\r\n]))*+"
)
_REST_OF_HEADER = re.compile(
    rf"""(?:="[^"\n]{{0,500}}+"|(?!{CLOSING_QUOTE}|\\++[rn])(?:\\++|[^\r\n]))*+"""
)
_SPACE = re.compile(r"\s*+")
_NUMBER = re.compile(r"\d++(?![\w:-])")
_SCHEME = re.compile(r"(?i)(?:bearer|basic|token|bot|apikey|negotiate|ntlm) ++(?=\S)")
_A_NAME = re.compile(rf"b?(?:{QUOTE})?([\w.-]{{1,100}}+)")
_PAIR_OPENS = re.compile(r"""[(\[]\s*+b?\\*+["']$""")
_PAIR_CLOSES = re.compile(rf"(?:{QUOTE})?\s*+[)\]]")
_EXCEPTION = re.compile(r"(?:Invalid|Expired|Missing|Bad|Wrong|No|Unexpected)[A-Z]\w*")
_CLASS = re.compile(r"(?:[A-Z][a-z]++){2,}")
_SIGNATURE = re.compile(r"(?i)(?:.*[_-])?(?:sig|signature|hmac)|\w*sess(?:ion)?_?id")
_LONG_KEY = re.compile(r"[\w%=+-]{16,}|AIza[\w-]++")  # Google's begin so.
_NOTHING = frozenset({"None", "null", "nil", "True", "true", "False", "false"})

# These tell a sentence from a field and its value.
_WORD = r"[A-Z]?[a-z]{2,15}(?![a-z])|[A-Z]{2,15}(?![A-Za-z])|[A-Z]{2,5}(?=[A-Z][a-z])"
_PHRASE = rf"(?:(?:{_WORD})(?:[_.'-](?=[A-Za-z]))?){{1,8}}+"
_WORDS = re.compile(_PHRASE)  # Such as revoked, AccessDenied or invalid_grant.
_ORDINARY = re.compile(
    rf"(?:{_PHRASE}|(?P<number>\d{{1,3}}(?:[.,/]\d{{1,3}})*+[a-z%]{{0,2}})|[^\w\s\"'(\[{{]|'\W')"
    r"""(?=[.,;:!?)\\"']{0,4}(?:\s|$))|\[Errno |[\w.]{0,60}(?:Error|Exception|Pool|Timeout)\("""
)
COMMON_WORD = re.compile(
    r"(?i)an?|the|is|was|has|not?|yes|it|this|you|your|must|should|can|cannot|could|please|click"
    r"|see|use|enter|too|and|or|of|for|to|in|expired|invalid|missing|required|failed|denied|ok"
    r"|empty|unknown|incorrect|expected|token|tokens|auth|authentication|scheme|header"
)
_GOES_ON = re.compile(r" [A-Za-z]")
_COUNTED = re.compile(r"\d{1,9} [a-z]")
_AFTER_WORD = re.compile(r"[A-Za-z\d] $")
# These lead up to a value, as does another field of a login.
_INTRODUCES = re.compile(
    r"(?i)(?:\b(?:with|using|and|header)|\b(?:user|username|login|email|host)[:=] ?\S+) $"
)
_FAILED_TO = re.compile(r"(?i)(?:not|n't|failed to|unable to|error) \w+ (?:\w+ )?$")
_HEADER = re.compile(r"(?i)x-.*|.*authorization|.*-cookie|api-key")
_PASSWORD = re.compile(r"(?i).*(?:pass(?:word|wd|phrase)|pwd?)")
_SHORT_CODE = re.compile(r"(?i).*(?:cv[vc]|pin|otp)")
_TOPIC = re.compile(r"(?i)pass|o?auth|token|credentials?")  # As in "auth: user not found".


def named_values(text: str) -> Iterator[Span]:
    """The values in name=value, name: value, --name value, pairs, and name and value objects."""
    at = 0
    label: re.Match[str] | None = None  # The latest `name: <a secret's name>`.
    value: re.Match[str] | None = None  # The latest `value:` that had no such label before it.
    while found := _NAMED.search(text, at):
        at, name, span = found.end(), found["name"], None
        if not found["sign"]:
            span = _without_separator(text, found)
        elif _names_secret(text, found):
            span = _after_separator(text, found)
        elif text[found.start() - 1 : found.start()] in ("?", "&", ";") and found["sign"] == "=":
            span = _in_query(text, name, at)
        elif names.is_value(name):
            if label and _in_one_object(text, label, found):
                span, label = value_at(text, at), None
            else:
                value = found
        elif names.is_label(name) and (it := _A_NAME.match(text, at)) and names.is_secret(it[1]):
            label = found
            if value and _in_one_object(text, value, found):
                span, value = value_at(text, value.end()), None
        if span and span[0] < span[1]:
            at = max(at, span[1])
            yield span


def _names_secret(text: str, found: re.Match[str]) -> bool:
    name, start = found["name"], found.start()
    if name.lower() in ("key", "number") and text[start - 1 : start] == " ":  # "API key: ..."
        name = " ".join([*text[max(start - 20, 0) : start].split()[-1:], name])
    if found["sign"] == ":" and name.endswith((".py", ".rb", ".js", ".com", ".org", ".internal")):
        return False  # auth.py:12 is a line, and auth.internal:443 a host.
    is_host = found["sign"] == ":" and text.endswith(("//", "@"), 0, start)
    return not is_host and names.is_secret(name)


def _in_one_object(text: str, first: re.Match[str], second: re.Match[str]) -> bool:
    start, end = first.end(), second.start()
    return end - start < 2000 and not any(
        text.find(gap, start, end) >= 0 for gap in ("}, ", "},{", "},\n", "), ", "- name")
    )


def _without_separator(text: str, found: re.Match[str]) -> Span | None:
    name, start, at = found["name"], found.start(), found.end()
    if found["tag"]:
        is_element = text[start - 1 : start] == "<" and names.is_secret(name)
        end = text.find(f"</{name}>", at, at + 2000) if is_element else -1
        return (at, end) if end > 0 else None
    if name[0] == "-":
        if not names.is_secret_flag(name):
            return None
        span = value_at(text, at)
        return None if found["gap"] and COMMON_WORD.fullmatch(text, *span) else span
    is_quoted_secret = found["quote"] and names.is_secret(name)
    if is_quoted_secret and _PAIR_OPENS.search(text, max(start - 80, 0), start):
        span = value_at(text, at)
        if span[1] - at > 200:  # Or each of many such names would read the same text again.
            return span
        if _PAIR_CLOSES.match(text, span[1]) and names.is_pair(name, text[span[0] : span[1]]):
            return span
    return None


def _in_query(text: str, name: str, at: int) -> Span | None:
    """Names that mean a secret only in a URL."""
    if _SIGNATURE.fullmatch(name):
        return value_at(text, at)
    if name in ("key", "code") and (long := _LONG_KEY.match(text, at, at + 500)):
        is_path = text[long.end() : long.end() + 1] in ("/", ".")
        return None if is_path or _WORDS.fullmatch(long[0]) else value_at(text, at)
    return None


def _after_separator(text: str, found: re.Match[str]) -> Span | None:
    name, sign, start, at = found["name"], found["sign"], found.start(), found.end()
    if (number := _NUMBER.match(text, at)) and names.is_count(name, number[0]):
        return None
    if sign == ":" and not found["quote"] and _is_prose(text, start, name, at):
        return None
    if sign == "=":
        if text.endswith(("?", "&"), 0, start) and not values.OPENING_QUOTE.match(text, at):
            return at, at + len(text[at : end_of(_PARAMETER, text, at)].rstrip(")]},"))
        if text.startswith("= ", at):
            return None  # A comparison.
        if text[at - 2 : at] == "= " and text[at - 3] != " " and _is_assignment(text, at):
            return None  # Empty too, as in "password= host=db".
        if _is_between_spaces(text, start, at):
            return at, at + len(text[at : end_of(_UP_TO_SPACE, text, at)].rstrip(")]}"))
        if odbc := _ODBC_BRACED.match(text, at) or _ODBC_SPACED.match(text, at):
            return odbc.span()
    elif found["quote"]:  # JSON may break the line here.
        at = end_of(_SPACE, text, at)
    if values.OPENING_QUOTE.match(text, at) or values.OPENING_BRACKET.match(text, at):
        return value_at(text, at)
    if scheme := _SCHEME.match(text, at):
        span = value_at(text, scheme.end())
        return None if COMMON_WORD.fullmatch(text, *span) else span
    span = value_at(text, at)
    word = text[at : span[1]]
    if not word or word in _NOTHING:
        return None
    if sign == "=" and text[start - 1 : start] == ";" and text[at - 1] == "=":
        return at, max(span[1], _end_of_odbc(text, at))
    if sign != ":" or found["quote"]:
        return span
    if COMMON_WORD.fullmatch(word.rstrip(".!")) or _heads_message(text, name, span):
        return None
    if name.lower().endswith(("authorization", "cookie")):
        return at, max(span[1], end_of(_REST_OF_HEADER, text, at))
    before = text[max(start - 40, 0) : start].rstrip(" \t")
    if not before or before[-1] == "\n":  # A line of YAML, whose value may have spaces.
        return at, end_of(_REST_OF_FIELD, text, span[1])
    return span


def _is_prose(text: str, start: int, name: str, at: int) -> bool:
    """Whether it is a sentence, like "Could not load credentials: revoked", and not a field.

    `name` begins at `start`. What follows its colon, at `at`, must read as an ordinary word or a
    small number.
    """
    if text[at - 1] != " " or _HEADER.fullmatch(name):
        return False
    if name.lower() == "pass" and _COUNTED.match(text, at):
        return True
    word = _ORDINARY.match(text, at, at + 200)
    if not word or (word["number"] and _SHORT_CODE.fullmatch(name)):
        return False
    before, goes_on = text[max(start - 80, 0) : start], bool(_GOES_ON.match(text, word.end()))
    if not _AFTER_WORD.search(before):
        is_yaml = before.rstrip(" \t-").endswith("\n")
        return goes_on and not is_yaml and bool(_TOPIC.fullmatch(name))
    if _INTRODUCES.search(before):
        return False
    # People choose ordinary words for passwords, so one word alone may well be one.
    return goes_on or not _PASSWORD.fullmatch(name) or bool(_FAILED_TO.search(before))


def _heads_message(text: str, name: str, word: Span) -> bool:
    """Whether it names an exception, a module or a job, as in "shop.reset_password: it failed"."""
    if not text[word[0] : word[1]].removesuffix(":").isalpha():
        return False
    last = name.rpartition(".")[2]
    if not names.is_secret(last) or _EXCEPTION.fullmatch(last):
        return True
    goes_on = text.startswith(" ", word[1])
    return goes_on and (last != name or bool(_CLASS.fullmatch(last)))


def _is_between_spaces(text: str, start: int, at: int) -> bool:
    """Whether a bare value with a separator in it is one of several pairs that spaces divide."""
    if not _HAS_SEPARATOR.match(text, at):
        return False
    return bool(
        _SPACED_BEFORE.search(text, max(start - 100, 0), start) or _SPACED_AFTER.match(text, at)
    )


def _is_assignment(text: str, at: int) -> bool:
    found = _NAMED.match(text, at, at + 100)
    return bool(found and found["sign"] == "=" and text[found.end() : found.end() + 1].isalnum())


def _end_of_odbc(text: str, at: int) -> int:
    """The last value of a connection string has no semicolon after it, and may have spaces."""
    rest = text[at : at + 60]
    return len(text) if len(rest) < 60 and not re.search(r"""[;=\n"']""", rest) else at
