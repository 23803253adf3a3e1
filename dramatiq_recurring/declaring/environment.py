"""The `DRAMATIQ_RECURRING_*` variables, which supply what the code leaves out."""

import os

from ..errors import DeclarationError

_SWITCH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def setting(name: str) -> str | None:
    return os.environ.get(f"DRAMATIQ_RECURRING_{name}", "").strip() or None


def enabled() -> bool:
    value = setting("ENABLED") or "true"
    if value.lower() not in _SWITCH:
        raise DeclarationError(f"DRAMATIQ_RECURRING_ENABLED={value!r} is neither true nor false.")
    return _SWITCH[value.lower()]
