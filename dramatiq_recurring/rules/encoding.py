"""Records as JSON, and back."""

from __future__ import annotations

import msgspec

from .frozen import Frozen
from .records import FORMAT_VERSION, Record


class Unreadable(ValueError):
    """A record is corrupt, or a later release wrote it."""


class _Versioned(msgspec.Struct):
    v: int


_encoder = msgspec.json.Encoder()
_decoder = msgspec.json.Decoder(Record)


def encode(value: Frozen) -> str:
    return _encoder.encode(value).decode()


def decode(data: bytes) -> Record:
    try:
        try:
            record = _decoder.decode(data)
            if record.v == FORMAT_VERSION:
                return record
        except msgspec.ValidationError:
            if msgspec.json.decode(data, type=_Versioned).v == FORMAT_VERSION:
                raise
        version = msgspec.json.decode(data, type=_Versioned).v
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Unreadable(f"it is corrupt ({error})") from None
    raise Unreadable(f"it has format version {version}, and this release reads {FORMAT_VERSION}")
