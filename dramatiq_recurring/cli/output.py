"""What a command prints and exits with. Keys, errors and reasons are anyone's text, so all of it is made inert here."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple, TextIO

import msgspec
from rich.cells import cell_len

from ..errors import BackendError, ChainNotFound, masked

#: The exit status when `check` finds a problem, or the pass that `trigger` waited for doesn't succeed.
UNHEALTHY = 1
#: The exit status of every error, so that a script can tell an error from an unhealthy fleet.
CANNOT_TELL = 2

GAP = 2
OUTCOME_STYLES = {"succeeded": "green", "failed": "red", "lost": "red", "skipped": "dim", "cancelled": "yellow"}
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
_BEYOND_ASCII = re.compile(r"[^\x00-\x7e]+")


class Cell(NamedTuple):
    text: str
    style: str = ""


class Row(NamedTuple):
    #: If there are fewer than the table has columns, the last takes the place of the rest.
    cells: Sequence[Cell]
    #: Lines under the row, which span the table.
    notes: Sequence[Cell] = ()
    #: A line above it, for what is too long for the first column.
    heading: Cell | None = None


def inert(text: str) -> str:
    """With no password, and with control characters, line breaks and direction marks spelt out as Python would."""
    text = masked(text)
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def one_line(error: BaseException) -> str:
    """An error as a command reports it. An app's errors and argparse's can quote a URL, so passwords are masked."""
    text = " ".join(filter(None, map(str.strip, str(error).splitlines())))
    if not text or not isinstance(error, BackendError | ChainNotFound | ValueError | ImportError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return masked(text)


def width_of(text: str) -> int:
    return cell_len(inert(text))


class Output:
    def __init__(self, stream: TextIO, *, colour: bool = True) -> None:
        self._stream, self._colour = stream, colour
        #: None unless it is a terminal. Lines for another program are never wrapped or cut.
        self.width = shutil.get_terminal_size().columns if stream.isatty() else None

    def lines(self, lines: Iterable[str]) -> None:
        self._write("".join([inert(line) + "\n" for line in lines]))

    def sentences(self, lines: Iterable[str]) -> None:
        """As `lines`, but broken between words to fit a terminal."""
        self._write("".join(f"{line}\n" for text in lines for line in self._hanging(Cell(text), 0)))

    def json(self, value: object) -> None:
        text = msgspec.json.encode(value).decode()
        if masked(text) != text:
            # Each string is masked by itself, or what looks like a password might run on into the next string.
            text = _STRING.sub(lambda match: json.dumps(masked(json.loads(match[0]))), text)
        if not text.isascii() or "\x7f" in text:
            # JSON lets through control characters that some terminals obey.
            text = _BEYOND_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text)
        self._write(text + "\n")

    def table(self, header: Sequence[str], rows: Sequence[Row], footer: Sequence[Cell] = ()) -> None:
        rows = [Row([Cell(title, "bold") for title in header]), *rows]
        full = [row.cells for row in rows if len(row.cells) == len(header)]
        widths = [max(width_of(cells[column].text) for cells in full) for column in range(len(header))]
        widths[0] = max(width_of(row.cells[0].text) for row in rows)
        while self.width and sum(widths) + GAP * (len(widths) - 1) > self.width and max(widths) > 1:
            widths[widths.index(max(widths))] -= 1
        lines = [line for row in rows for line in self._row(row, widths)]
        lines += ["", *(line for cell in footer for line in self._hanging(cell, 0))] if footer else []
        self._write("".join(f"{line}\n" for line in lines))

    def _row(self, row: Row, widths: Sequence[int]) -> Iterator[str]:
        yield from self._hanging(row.heading, 0) if row.heading else ()
        if len(row.cells) < len(widths):
            widths = [*widths[: len(row.cells) - 1], width_of(row.cells[-1].text)]
        columns = [self._folded(cell, width) for cell, width in zip(row.cells, widths, strict=True)]
        for parts in zip_longest(*columns):
            yield (" " * GAP).join(part or " " * width for part, width in zip(parts, widths, strict=False)).rstrip()
        for note in row.notes:
            yield from self._hanging(note, GAP)

    def _hanging(self, cell: Cell, indent: int) -> list[str]:
        lines = self._folded(cell, max((self.width or 0) - indent - GAP, 1))
        return [" " * (indent + GAP * bool(number)) + line.rstrip() for number, line in enumerate(lines)]

    def _folded(self, cell: Cell, width: int) -> list[str]:
        """The cell's lines, padded to this width. Only a terminal gets more than one, or any colour."""
        if self.width is None:
            return [inert(cell.text) + " " * (width - width_of(cell.text))]
        # Imported only for a terminal, since it would slow every script's call.
        from rich.console import Console
        from rich.text import Text

        console = Console(force_terminal=True, width=width, height=1, color_system="auto" if self._colour else None)
        with console.capture() as capture:
            console.print(Text(inert(cell.text) or " ", cell.style, overflow="fold", justify="left"), justify="left")
        return capture.get().splitlines()

    def _write(self, text: str) -> None:
        if not text.isascii():
            encoding = getattr(self._stream, "encoding", None) or "utf-8"
            text = text.encode(encoding, "backslashreplace").decode(encoding)
        try:
            self._stream.write(text)
            self._stream.flush()
        except BrokenPipeError:
            # The program that reads the output has gone. Python flushes again as it exits, and would complain then.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
