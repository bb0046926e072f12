"""Terminal output. Text is always shown literally, never as rich markup or escape codes."""

import io
import logging
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from halfstep.streams import stderr, stdout


def _literal_console(stream: Any) -> Console:
    return Console(file=stream, markup=False, highlight=False, emoji=False, soft_wrap=True)


console, _error_console = _literal_console(stdout), _literal_console(stderr)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Replace control and text-direction characters, except newlines, with their escapes."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def argument(key: str, value: object) -> str:
    """Format `key=value`, quoted so that a shell passes it on unchanged."""
    return f"{key}={shlex.quote(str(value))}"


def table(rows: Sequence[Sequence[str]], left_aligned: int = 1) -> str:
    """Format rows as plain text. Columns after the first `left_aligned` are aligned right."""
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(printable(cell).replace("\n", " ")) for cell in row))
    for column in grid.columns[left_aligned:]:
        column.justify = "right"
    # The width is unlimited, so that no cell is wrapped or cut in the log file.
    lines = console.render_lines(grid, console.options.update_width(sys.maxsize), pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)


def show_error(message: str) -> None:
    _error_console.print(printable(f"Error: {message}"), style="red")


class _MessageFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        warning = "Warning: " if record.levelno == logging.WARNING else ""
        return printable(warning + super().format(record))


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno > logging.INFO else None
        console.print(self.format(record), style=style)


class _RootHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if (root := logging.getLogger()).isEnabledFor(record.levelno):
            text = {"msg": printable(record.getMessage()), "args": None}
            root.handle(logging.makeLogRecord(vars(record) | text))


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Send the package's log to `handler` within the block, then close the handler."""
    logger = logging.getLogger("halfstep")
    level, propagates = logger.level, logger.propagate
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    handler.setFormatter(_MessageFormatter())
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates
        handler.close()


@contextmanager
def messages_on_console() -> Iterator[None]:
    """Print the package's log within the block. Debug messages go only to the log file."""
    with logging_to(_ConsoleHandler(logging.INFO)), ExitStack() as undo:
        if isinstance(sys.stdout, io.TextIOWrapper):
            undo.callback(_set_encoding_errors, sys.stdout, sys.stdout.errors)
            _set_encoding_errors(sys.stdout, "backslashreplace")
        yield
    stderr.flush()  # A library's unwritten warning would make Python exit with status 120.


@contextmanager
def console_replaced_by_root_logger() -> Iterator[None]:
    """Within the block, the root logger's handlers show what the console would."""
    logger = logging.getLogger("halfstep")
    consoles = [each for each in logger.handlers if isinstance(each, _ConsoleHandler)]
    for each in consoles:
        logger.removeHandler(each)
    try:
        with logging_to(_RootHandler()):
            yield
    finally:
        for each in consoles:
            logger.addHandler(each)


def _set_encoding_errors(stream: io.TextIOWrapper, errors: str | None) -> None:
    with suppress(OSError, ValueError):  # It is full or closed.
        stream.reconfigure(errors=errors)
