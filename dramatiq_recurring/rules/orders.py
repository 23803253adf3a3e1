"""Keeps a chain's override and backfill safe from workers of the first release, which drop fields that they don't know.

Those workers do keep a record's `manifest`, and never look at one on a chain's record. So that is where it is stored.
"""

from __future__ import annotations

import msgspec
from msgspec.structs import replace

from .fleet_records import Manifest
from .records import Orders, Record

_KEY = "orders"


def pack(record: Record) -> Record:
    """The record as it is stored."""
    chain = record.chain
    if chain is None or chain.orders is None:
        return record
    carrier = Manifest({_KEY: msgspec.json.encode(chain.orders).decode()}, ())
    return replace(record, chain=replace(chain, orders=None), manifest=carrier)


def unpack(record: Record) -> Record:
    """Undoes `pack`. Orders whose chain has been removed are dropped."""
    carrier = record.manifest
    # A worker's manifest has digests for values.
    if carrier is None or not carrier.chains.get(_KEY, "").startswith("{"):
        return record
    orders = msgspec.json.decode(carrier.chains[_KEY], type=Orders)
    return replace(record, chain=record.chain and replace(record.chain, orders=orders), manifest=None)
