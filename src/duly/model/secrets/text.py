"""Finding the secrets in free text, by what stands around them.

The text may be hostile. So each pattern in this folder is possessive or bounded, and each search
resumes after the value that it last read, which keeps the time linear.
"""

import re
from binascii import a2b_base64
from bisect import bisect
from collections.abc import Iterator

from duly.model.secrets.fields import COMMON_WORD, named_values
from duly.model.secrets.names import HINT
from duly.model.secrets.values import QUOTE, Span, value_at

_SOURCE_LINES = re.compile(r'(?m)^([ |]{0,40})  File "[^\n]*+\n((?:\1    [^\n]*+\n?)++)')
_SQL = re.compile(
    r"(?i:\b(?:password|identified(?: with \w{1,60}+)? by(?: password)?) ++[en]?)"
    rf"(?={QUOTE}(?![,:)\]}}]*+(?:[\s\"']|$)))"
    r"|\bIDENTIFIED BY ++(?=\w)"  # Oracle needs no quotes.
)
_CREDENTIALS = re.compile(r"(?i)\b(bearer|basic)(?: ++|%20)([\w.~+/-]++=*+)")
_SHORT_FLAG = re.compile(r"""(?<![^\s"'])(-[pau]|--user|--proxy-user)(?:["'], ?["']|[ =])?""")
_PROGRAM = re.compile(
    r"\b(?:(?P<p>mysql|mariadb|mongo|sshpass|docker\W{1,4}login)|(?P<a>redis-cli|valkey-cli)|curl\b)"
)
_CURL_USER = re.compile(r"""["']?[^\s:]{0,200}+:""")
_SELF_EVIDENT = re.compile(
    r"(?s)-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,10}-----(.+?)(?=-----END |\Z)"
    r"|(?<![\w-])(eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*+)"  # A JSON web token.
    r"|(?<![^\s\"'=])\w{1,64}+:(?!//)([^\s:]{1,200}?)@(?:tcp|unix)\("  # Go's DSN for MySQL.
)
# The parts of URLs and other addresses.
_RANDOM = re.compile(r"(?=[^\d]*+\d)[\w%=+-]{16,}")
_AUTHORITY = re.compile(
    r"""(?i)(https?|wss?)?:(?:\\{0,8}/){2}((?:(?!://|["'][,:)\]}])[^\s])*+)""",
)
_USER = re.compile(r"([^/?#:\[\\]*+):")
_LONE_USER = re.compile(r"""[^/?#:@\\"'<>,]++(?=@)""")
_PORT = re.compile(r"""\d{1,5}(?:[/?#,;\\"')>]|$)""")
_QUERY = re.compile(r"[?;][\w.%\[\]-]++=")
_HOST_AND_PATH = re.compile(r"[\w-]++(?:(?:\.[\w-]++)++(?::\d++)?|:\d++)[/,]")
_SPACED_PASSWORD = re.compile(r"(?: [^\s@/]{1,40}+){1,4}(?=@[\w.-]{1,200}+[/:])")
_ORACLE = re.compile(
    r"jdbc:oracle:\w{1,10}+:[\w$#]{1,128}+/(\S{1,100})@"
    r"""|(?<![^\s"'=])\w{1,128}+/([^\s@]{1,100}+)@(?://)?[\w.-]{1,200}+:[12]\d{3}/"""
)


def find(text: str) -> Iterator[Span]:
    """In no order, and they may overlap."""
    lower = text.lower()
    if "@" in text and "/" in text:
        yield from userinfo(text)
    if "password" in lower or "identified" in lower:
        yield from _in_sql(text)
    if HINT.search(lower) or "sig" in lower or "sess" in lower or "code=" in lower:
        yield from _outside_code(text, named_values(text))
    if "bearer" in lower or "basic" in lower:
        yield from _credentials(text)
    if "-p" in text or "-a" in text or "-u" in text:
        yield from _short_flags(text)
    if "PRIVATE KEY" in text or "eyJ" in text or "@tcp(" in text or "@unix(" in text:
        yield from (it.span(it.lastindex or 0) for it in _SELF_EVIDENT.finditer(text))


def basic_password(encoded: str) -> str | None:
    """None unless it is the base 64 of user:password."""
    try:
        decoded = a2b_base64(encoded + "==").decode()
    except ValueError:
        return None
    return decoded.partition(":")[2] if ":" in decoded and decoded.isprintable() else None


def userinfo(text: str) -> Iterator[Span]:
    """The credentials before the @ of an address."""
    if "@" not in text:
        return
    yield from (it.span(it.lastindex or 0) for it in _ORACLE.finditer(text))
    for url in _AUTHORITY.finditer(text):
        is_web, rest, start = bool(url[1]), url[2], url.start(2)
        if (user := _USER.match(rest)) and (end := _end_of_password(rest, user, is_web)):
            # Some services take a token as the user, with any password or none.
            is_token = end == user.end() or (len(user[1]) >= 20 and _RANDOM.fullmatch(user[1]))
            if is_token and is_web:
                yield start, start + len(user[1])
            yield start + user.end(), start + end
        elif (lone := _LONE_USER.match(rest)) and (is_web or _RANDOM.fullmatch(lone[0])):
            yield start, start + lone.end()
        elif user and not is_web and (spaced := _SPACED_PASSWORD.match(text, url.end())):
            if _PORT.match(rest, user.end()):
                continue
            yield start + user.end(), spaced.end()


def _end_of_password(rest: str, user: re.Match[str], is_web: bool) -> int:
    """A password that was not escaped may hold any of @ / ? #, and a path or a query may hold @."""
    if (end := rest.find("@", user.end())) < 0:
        return 0
    in_path = is_web or rest[end - 1] == "/" or _QUERY.search(rest, user.end(), end)
    if in_path and _PORT.match(rest, user.end()):
        return 0
    while (later := rest.find("@", end + 1)) > 0:
        is_past_host = is_web and _HOST_AND_PATH.match(rest, end + 1, later)
        if is_past_host or _QUERY.search(rest, end, later):
            break
        end = later
    return end


def _outside_code(text: str, spans: Iterator[Span]) -> Iterator[Span]:
    """In a traceback's lines of source, `token=token` shows no secret. Only a literal can."""
    frames = _SOURCE_LINES.finditer(text) if '  File "' in text else ()
    edges = [edge for it in frames for edge in it.span(2)]
    for start, end in spans:
        if (place := bisect(edges, start)) % 2 and end <= edges[place]:
            line = text[max(start - 200, 0) : start].rpartition("\n")[2]
            is_quoted = line.count('"') % 2 or line.count("'") % 2
            if not is_quoted and not text.startswith(("(", "[", "{", *"0123456789"), start):
                continue
        yield start, end


def _in_sql(text: str) -> Iterator[Span]:
    at = 0
    while found := _SQL.search(text, at):
        start, at = value_at(text, found.end())
        yield start, at


def _credentials(text: str) -> Iterator[Span]:
    for found in _CREDENTIALS.finditer(text):
        token = found[2].rstrip(".")
        if found[1].lower() == "basic":
            is_credential = basic_password(token) is not None
        elif token.isalpha() and token[1:].islower() and len(token) < 16:  # "The bearer of news"
            is_alone = found.span() == (0, len(text)) and found[1] == "Bearer"
            is_credential = is_alone and not COMMON_WORD.fullmatch(token)
        else:
            is_credential = len(token) > 2 and token.rstrip("=") not in ("realm", "error")
        if is_credential:
            yield found.start(2), found.start(2) + len(token)


def _short_flags(text: str) -> Iterator[Span]:
    """-p is a password only to some programs."""
    at = 0
    while program := _PROGRAM.search(text, at):
        at = program.end()
        if (end := text.find("\n", at)) < 0:
            end = len(text)
        while flag := _SHORT_FLAG.search(text, at, end):
            # A later program on the line takes the flags that follow it.
            program, at = [program, *_PROGRAM.finditer(text, at, flag.start())][-1], flag.end()
            if flag[1] in ("-p", "-a"):
                asks = program[0] in ("mysql", "mariadb") and flag[0] != "-p"  # With a space.
                if asks or program.lastgroup != flag[1][1]:
                    continue
            elif program[0] == "curl" and (user := _CURL_USER.match(text, at)):
                at = user.end()
            else:
                continue
            start, at = value_at(text, at)
            yield start, at
        at = max(at, end)
