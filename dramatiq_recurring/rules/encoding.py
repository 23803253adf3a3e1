"""Records as JSON, and back."""

import json
import re

import msgspec

from . import format_1, grid
from .records import FORMAT_VERSION, Record
from .terms import terms


class Unreadable(ValueError):
    """A record is corrupt, or a later release wrote it."""


class Newer(Unreadable):
    """A later release wrote the record. Writing it again would drop what this one doesn't know."""


class _Versioned(msgspec.Struct):
    v: int


_encoder = msgspec.json.Encoder()
_decoder = msgspec.json.Decoder(Record)
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


def encode(record: Record) -> str:
    return to_ascii(_encoder.encode(record).decode())


def to_ascii(text: str) -> str:
    """The same JSON in characters that a database of any encoding can hold."""
    return text if text.isascii() else _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], text)


def decode(data: bytes) -> Record:
    try:
        record = _decode(data)
        if (chain := record.chain) is not None:
            # Nearly every rule needs these, so a chain whose options or schedules make no sense is set aside here.
            terms(chain)
            for schedule in filter(None, (chain.spec.schedule, *[c.schedule for c in chain.cursors + chain.streaks])):
                grid.cadence(schedule)
        return record
    except (ValueError, LookupError, TypeError, AttributeError, msgspec.DecodeError) as error:
        if isinstance(error, Newer) or re.search("Invalid enum value|unknown field", str(error)):
            raise Newer(f"it is newer than this release: {error!s:.200}") from None
        raise Unreadable(f"it is corrupt ({error})") from None


def _decode(data: bytes) -> Record:
    try:
        record = _decoder.decode(data)
        if (version := record.v) == FORMAT_VERSION:
            return record
    except msgspec.ValidationError:
        if (version := msgspec.json.decode(data, type=_Versioned).v) == FORMAT_VERSION:
            raise
    if version == 1:
        return format_1.record(msgspec.json.decode(data))
    detail = f"it has format version {version}, and this release reads {FORMAT_VERSION}"
    raise Newer(detail) if version > FORMAT_VERSION else ValueError(detail)
