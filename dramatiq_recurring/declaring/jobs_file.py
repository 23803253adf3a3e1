"""Reads a jobs file."""

import os
import pkgutil
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import DeclarationError
from . import declarations
from . import options as opts
from .declarations import Declaration

SIZE_LIMIT = 5_000_000

_KEYS = {
    "actors": opts.CHAIN_OPTIONS | {"schedule", "key", "args", "kwargs"},
    "sequences": opts.SEQUENCE_OPTIONS | {"schedule", "steps"},
}


def load(path: str | os.PathLike[str], timezone: str) -> list[Declaration]:
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > SIZE_LIMIT:
            raise DeclarationError(f"{file} is over the limit of {SIZE_LIMIT:,} bytes.")
        document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise DeclarationError(f"Can't read the jobs file {file.absolute()}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise DeclarationError(f"{file} is not UTF-8, which TOML requires. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise DeclarationError(f"{file} is not valid TOML: {error}.") from None
    entries = []
    for section, tables in document.items():
        if section not in _KEYS:
            raise DeclarationError(f"{file}: there is no section {section!r}.{opts.suggest(section, _KEYS)}")
        if not isinstance(tables, dict):
            raise DeclarationError(f"{file}: {section!r} must be tables, each headed [{section}.NAME].")
        for name, value in tables.items():
            for dotted, table in _tables(f"{file}: [{section}", name, value):
                entries.append(_entry(f"{file}: [{section}.{dotted}]", section, dotted, table, timezone))
    return entries


def _tables(where: str, name: str, value: object) -> Iterator[tuple[str, dict[str, Any]]]:
    """TOML reads an unquoted dotted name as nested tables. This joins them up again."""
    for table in value if isinstance(value, list) else [value]:
        if not isinstance(table, dict):
            raise DeclarationError(f"{where}] has {name} = {value!r}. Put settings under a heading with a name.")
        nested = {
            key: inner
            for key, inner in table.items()
            if key not in ("args", "kwargs", "message_options") and _is_table(inner)
        }
        if len(nested) < len(table) or not table:
            yield name, {key: inner for key, inner in table.items() if key not in nested}
        for key, inner in nested.items():
            yield from _tables(where, f"{name}.{key}", inner)


def _is_table(value: object) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and bool(value) and isinstance(value[0], dict))


def _entry(owner: str, section: str, name: str, table: dict[str, Any], timezone: str) -> Declaration:
    for key, value in table.items():
        if key not in _KEYS[section]:
            hint = " Did you mean 'schedule'?" if key == "recurring" else opts.suggest(key, _KEYS[section])
            raise DeclarationError(f"{owner} has an unknown key {key!r}.{hint}")
        if key in opts.DRAMATIQ_DURATIONS and isinstance(value, int | float):
            raise DeclarationError(f'{owner}, option {key}: {value} has no unit. Write "{value}s" or "{value}ms".')
    if isinstance(table.get("only_if"), str):
        table["only_if"] = _Imported(owner, table["only_if"])
    schedule = table.pop("schedule", None)
    if schedule is not None:
        opts.parse_schedule_option(owner, "schedule", schedule, timezone)
    if section == "sequences":
        return declarations.of_sequence(name, schedule, table.pop("steps", None), table, owner)
    key, args, kwargs = (table.pop(field, None) for field in ("key", "args", "kwargs"))
    return declarations.of_actor(name, schedule, key=key, args=args, kwargs=kwargs, options=table, owner=owner)


class _Imported:
    """An `only_if` given as "module:function". Imported at boot: the file is read while the app is half imported."""

    def __init__(self, owner: str, path: str) -> None:
        self.owner, self.path = owner, path

    def __call__(self) -> object:
        return self.resolve()()

    def resolve(self) -> Any:
        try:
            found = pkgutil.resolve_name(self.path.strip())
        except (ImportError, AttributeError, ValueError) as error:
            message = f'{self.owner}, option only_if: can\'t import {self.path!r} ({error}). Write "module:function".'
            raise DeclarationError(message) from None
        return opts.parse_options(self.owner, {"only_if": found})["only_if"]


def check_imports(entry: Declaration) -> None:
    if isinstance(only_if := entry.options.get("only_if"), _Imported):
        only_if.resolve()
