"""Records as JSON, and back."""

from __future__ import annotations

import json
import re
from typing import Any

import msgspec

from . import format_1, grid
from .frozen import Frozen
from .records import FORMAT_VERSION, Record
from .terms import terms


class Unreadable(ValueError):
    """A record is corrupt, or a later release wrote it."""


class Newer(Unreadable):
    """A later release wrote the record. Writing it again would drop what this one doesn't know."""

    def __init__(self, detail: str) -> None:
        super().__init__(f"it is newer than this release: {detail}")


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
    except Newer:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, msgspec.DecodeError) as error:
        if "Invalid enum value" in str(error):
            raise Newer(f"it has a value that this release doesn't know ({error})") from None
        raise Unreadable(f"it is corrupt ({error})") from None


def _decode(data: bytes) -> Record:
    try:
        record = _decoder.decode(data)
    except msgspec.ValidationError:
        if (version := msgspec.json.decode(data, type=_Versioned).v) == FORMAT_VERSION:
            raise
    else:
        version = record.v
    if version == 1:
        return format_1.record(msgspec.json.decode(data))
    if version != FORMAT_VERSION:
        detail = f"it has format version {version}, and this release reads {FORMAT_VERSION}"
        raise Newer(detail) if version > FORMAT_VERSION else ValueError(detail)
    # Data that is as long as we would write it has no room for another field.
    if len(data) != len(_encoder.encode(record)) and (name := _unknown_field(msgspec.json.decode(data), record)):
        raise Newer(f"it has the field {name[:50]!r}")
    return record


def _unknown_field(stored: Any, value: object) -> str:
    """The name of a field that decoding `stored` as `value` has passed over, or empty."""
    if isinstance(value, Frozen):
        if unknown := stored.keys() - value.__struct_fields__:
            return str(min(unknown))
        parts = [(part, getattr(value, name)) for name, part in stored.items()]
    elif isinstance(value, dict):
        parts = list(zip(stored.values(), value.values(), strict=False))
    elif isinstance(value, tuple):
        parts = list(zip(stored, value, strict=False))
    else:
        return ""
    return next(filter(None, (_unknown_field(*part) for part in parts)), "")
