"""A cheap test of some JSON, which spares most arguments the cost of masking."""

import msgspec

from duly.model.secrets import find, text_in
from duly.model.secrets.names import could_be_name, is_secret

_NEWLINE, _RETURN, _BACKSLASH = b"\n\r\\"  # As numbers, which are found faster.
_MOST_KNOWN = 4096
# Names and many values are the same in each call of a job, so they are tested once.
_harmless: set[bytes] = set()
_decode = msgspec.json.Decoder(str).decode


def may_hold_secret(data: bytes) -> bool:
    """If not, masking would change nothing, and it is one line of UTF-8 with no tagged value."""
    if _NEWLINE in data or _RETURN in data:
        return True
    if _BACKSLASH in data:  # Then every quote that is left begins or ends a string.
        data = data.replace(b"\\\\", rb"\u005c").replace(b'\\"', rb"\u0022")
    pieces = data.split(b'"')
    if _harmless.issuperset(strings := pieces[1::2]):
        return False
    if len(_harmless) > _MOST_KNOWN:
        _harmless.clear()
    for string, after in zip(strings, pieces[2::2], strict=False):
        if string in _harmless:
            continue
        try:
            text = _decode(b'"%b"' % string) if _BACKSLASH in string else string.decode()
        except ValueError:
            return True
        is_short = could_be_name(text)
        if (is_short or after.lstrip().startswith(b":")) and is_secret(text):
            return True
        if _is_suspect(text):
            return True
        if is_short and len(_harmless) <= _MOST_KNOWN:
            _harmless.add(string)
    return False


def _is_suspect(text: str) -> bool:
    if text.startswith(("$", "-")):  # A tag, or a flag that gives meaning to the next in its list.
        return True
    if any(find(text)):
        return True
    if '"' in text and text.lstrip().startswith(("{", "[", '"')):
        return "\\" in text or may_hold_secret(text.encode())
    return bool((decoded := text_in(text)) and _is_suspect(decoded))
