"""The two errors that reach users as a message instead of a traceback."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

_MAX_LISTED = 100


class _ReportedError(Exception):
    is_shown = True  # False if the error is already printed, here or by the main process


class InputError(_ReportedError):
    """A key, value or file is wrong. The message names it, the cause and the fix. Exit status 2."""


class RunError(_ReportedError):
    """A run failed although its input was valid. The message says what to do. Exit status 1."""


def did_you_mean(word: str, options: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest option, or "" if none is close."""
    nearest = get_close_matches(word.lower(), list(options), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def bulleted(items: Sequence[str]) -> str:
    """Format items as indented lines, truncating a very long list."""
    lines = [f"  {item}" for item in items[:_MAX_LISTED]]
    if len(items) > _MAX_LISTED:
        lines.append(f"  and {len(items) - _MAX_LISTED:,} more")
    return "\n".join(lines)


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, to quote in one of our messages."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
