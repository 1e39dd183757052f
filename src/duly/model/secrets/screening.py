"""One cheap test of some JSON, which spares most arguments the cost of masking."""

import re
from binascii import a2b_base64
from contextlib import suppress

from duly.model.secrets.names import HINT, is_secret

# All that `text.find` looks for first, then tags, escapes that could spell a name, and new lines.
_SUSPECT = re.compile(
    HINT.pattern + r"|sig|sess|code=|identified|basic|eyj|@(?:tcp|unix)\("
    r"|mysql|mariadb|mongo|docker|-cli|curl"
    r'|"\$|\\u|\n|\r'
)
_BASE_64 = re.compile(r'"([A-Za-z0-9+/]{8,}+={0,2})\\*+"')
_NAME = re.compile(r'(?<=[{,])"(\w{1,60}+)":')
_ONLY_NUMBERS = re.compile(rb'\{ *(?:"[a-z_]++":(?:[-.,\[\]]|true|false|null)*+)*+\}')
_MOST_SHAPES = 1000
# Most arguments are only ids. With their digits left out, a job's are the same every time.
_harmless_shapes: set[bytes] = set()


def may_hold_secret(data: bytes) -> bool:
    """If not, masking would change nothing, and it is one line of UTF-8 with no tagged value."""
    if (shape := data.translate(None, b"0123456789")) in _harmless_shapes:
        return False
    try:
        if _is_suspect(data.decode()):
            return True
    except UnicodeDecodeError:
        return True
    is_worth_keeping = len(_harmless_shapes) < _MOST_SHAPES and len(shape) < 200
    if is_worth_keeping and _ONLY_NUMBERS.fullmatch(shape) and not _is_suspect(shape.decode()):
        _harmless_shapes.add(shape)
    return False


def _is_suspect(text: str) -> bool:
    if "@" in text and "/" in text:
        return True
    if _SUSPECT.search(text.lower()):
        # Many names only look like a secret's, as "shipping" and "author" do.
        rest = _NAME.sub(lambda name: name[0] if is_secret(name[1]) else '"":', text)
        if _SUSPECT.search(rest.lower()):
            return True
    for encoded in _BASE_64.findall(text):
        if len(encoded) % 4 == 0:
            with suppress(ValueError):
                if _is_suspect(f'"{a2b_base64(encoded).decode()}"'):
                    return True
    return False
