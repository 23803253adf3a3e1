"""The base of every record."""

import msgspec


class Frozen(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """An immutable value. Structs rather than dataclasses: every pass copies and encodes a dozen of them.

    Decoding refuses an unknown field, which writing the record again would otherwise drop.
    """
