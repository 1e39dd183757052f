"""Values to JSON and back, refusing any that would not come back the same.

A value travels as plain JSON if its annotation is enough to rebuild it, and else in its tagged
form. That takes more modules, which are imported when the first such value is met.
"""

from typing import Any

import msgspec

from duly.model.codec import plain, tags
from duly.model.codec.custom import CustomTypes
from duly.model.codec.errors import DecodeFailed, SerializationError, UnknownClass
from duly.model.codec.plain import EXACT, canonical

__all__ = ["MAX_BYTES", "Codec", "SerializationError", "canonical"]

MAX_BYTES = 1024 * 1024


class Codec:
    """Carries values of one annotated type."""

    def __init__(self, annotation: Any, custom: CustomTypes | None = None) -> None:
        self.annotation = annotation
        self._custom = CustomTypes() if custom is None else custom
        self._decode = plain.decoder(annotation)
        if self._decode is None:
            self.check()

    def check(self) -> None:
        """Raises if some part of the annotation is undefined, or is no type."""
        from duly.model.codec.classes import resolve

        resolve(self.annotation, fields=self._decode is None, seen=[])

    def encode(self, value: object) -> bytes:
        """A tagged value begins with `tags.PREFIX`."""
        if data := self._plain(value):
            return data
        from duly.model.codec.reading import Reader, parse
        from duly.model.codec.writing import Writer, compare

        writer, arrival, secrets = Writer(self._custom), list[object](), list[object]()
        try:
            data = tags.dump(tree := writer.write(value))
            if len(data) > MAX_BYTES:  # It will be refused for its size.
                return tags.PREFIX + data
            tags.untag(tree, secrets.append)
            reader = Reader(self._custom, writer.originals)
            arrival.append(reader.read(parse(msgspec.json.decode(data)), self.annotation))
            tags.untag(back := writer.write(arrival[0]), secrets.append)
            compare(tree, back)
        except Exception as error:  # Users' codecs, validators and == all run here.
            is_ours = isinstance(error, SerializationError)
            refusal = SerializationError(f"{'' if is_ours else f'{type(error).__name__}: '}{error}")
            refusal.arrival, refusal.secrets = tuple(arrival), secrets
            raise refusal from None
        # What it arrives as may need no tags, like the list for a tuple, or a lazy string's text.
        return self._plain(arrival[0]) or tags.PREFIX + tags.dump(back)

    def decode(self, data: bytes | msgspec.Raw, *, dry: bool = False) -> Any:
        """What an app's own `decode` raises passes through. With `dry`, none of those is called."""
        is_tagged = type(data) is bytes and data.startswith(tags.PREFIX)
        if self._decode and not is_tagged:
            try:
                return self._decode(data)
            except Exception as error:  # Users' validators run here, and may raise anything.
                if not (self._custom or isinstance(error, UnknownClass)):
                    raise SerializationError(str(error)) from None
        from duly.model.codec.reading import Reader, parse

        try:
            value = msgspec.json.decode(bytes(data)[is_tagged:])
            is_dry = dry and (not is_tagged or tags.has_codec(bytes(data)))
            reader = Reader(self._custom, dry=is_dry)
            return reader.read(parse(value) if is_tagged else value, self.annotation)
        except DecodeFailed as failed:
            raised = failed.error
        except Exception as error:
            raise SerializationError(str(error)) from None
        raise raised

    def _plain(self, value: object) -> bytes | None:
        try:
            data, kind = plain.encode(value), type(value)
            if kind is self.annotation and (kind is str or kind in EXACT):
                return data
            if len(data) > MAX_BYTES:  # It will be refused for its size.
                return data
            if self._decode and plain.is_same(value, self._decode(data), self._custom):
                return data
        except Exception:  # The tagged form is tried next, and explains any refusal.
            return None
        return None
