"""Showing text to the user. Whatever it holds, it is shown as text: no markup, no escape codes."""

import io
import logging
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_error_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)


def argument(key: str, value: object) -> str:
    """`key=value`, quoted so that a shell passes it on unchanged."""
    return f"{key}={shlex.quote(str(value))}"


def table(rows: Sequence[Sequence[str]], left_aligned: int = 1) -> str:
    """The first columns are aligned left, and the others, for numbers, right."""
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(place: int, cell: str) -> str:
        space = " " * (widths[place] - cell_len(cell))
        return cell + space if place < left_aligned else space + cell

    return "\n".join("  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in cells)


def show_error(message: str) -> None:
    _error_console.print(printable(f"Error: {message}"), style="red")


class MessageFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        warning = "Warning: " if record.levelno == logging.WARNING else ""
        return printable(warning + super().format(record))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(
            self.format(record), style="yellow" if record.levelno > logging.INFO else None
        )


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    logger = logging.getLogger("halfstep")
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    handler.setFormatter(MessageFormatter())
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()


@contextmanager
def messages_on_console() -> Iterator[None]:
    """Show the package's log. Debug messages are for the log file alone."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with logging_to(_ConsoleHandler(logging.INFO)):
        yield
