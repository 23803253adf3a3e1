"""The base of every record."""

import msgspec


class Frozen(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """An immutable value. Structs rather than dataclasses: every pass copies and encodes a dozen of them."""
