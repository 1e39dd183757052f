"""Values to JSON and back, refusing any that would not come back the same.

A value travels as plain JSON if its annotation is enough to rebuild it, and else in its tagged
form. That takes more modules, which are imported when the first such value is met.
"""

from typing import Any

import msgspec

from duly.model.codec import plain, tags
from duly.model.codec.custom import CustomTypes
from duly.model.codec.errors import DecodeFailed, Mismatch, SerializationError, UnknownClass
from duly.model.codec.plain import EXACT, Loss, canonical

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
        # If tags can't carry it, an offset in place of a zone is better than a refusal.
        try:
            data = self._tagged(value)
        except SerializationError:
            if data := self._plain(value, Loss.ZONE):
                return data
            raise
        return data if len(data) <= MAX_BYTES else self._plain(value, Loss.ZONE) or data

    def without_tags(self, value: object) -> bytes | None:
        """For code that knows no tags: plain JSON from which it would get an equal value."""
        data = self._plain(value, Loss.ZONE | Loss.MASK)
        return data if data and len(data) <= MAX_BYTES else None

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

        is_dry = dry and (not is_tagged or tags.has_codec(bytes(data)))
        reader = Reader(self._custom, dry=is_dry)
        try:
            value = msgspec.json.decode(bytes(data)[is_tagged:])
            return reader.read(parse(value) if is_tagged else value, self.annotation)
        except DecodeFailed as failed:
            raised = failed.error
        except Exception as error:
            # A dry run can't see a codec's mistake, so a job that was parked for one would loop.
            raise (TypeError if reader.wrong_codecs else SerializationError)(str(error)) from None
        raise raised

    def _tagged(self, value: object) -> bytes:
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
            kind = Mismatch if isinstance(error, Mismatch) else SerializationError
            refusal = kind(f"{'' if is_ours else f'{type(error).__name__}: '}{error}")
            refusal.arrival, refusal.secrets = tuple(arrival), secrets
            raise refusal from None
        # What it arrives as may need no tags, like the list for a tuple, or a lazy string's text.
        return self._plain(arrival[0]) or tags.PREFIX + tags.dump(back)

    def _plain(self, value: object, allowed: Loss = Loss.NOTHING) -> bytes | None:
        try:
            data, kind = plain.encode(value), type(value)
            if kind is self.annotation and (kind is str or kind in EXACT):
                return data
            if len(data) > MAX_BYTES:  # It will be refused for its size.
                return data
            if self._decode and plain.is_same(value, self._decode(data), self._custom, allowed):
                return data
        except Exception:  # The tagged form is tried next, and explains any refusal.
            return None
        return None
