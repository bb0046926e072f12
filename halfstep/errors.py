"""The two errors that reach users as a message instead of a traceback."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

_MAX_LISTED = 100


class _ReportedError(Exception):
    is_shown = True  # False in a process whose main process shows the same error


class InputError(_ReportedError):
    """A key, value or file is wrong. The message names it, the cause and the fix. Exit status 2."""


class RunError(_ReportedError):
    """Valid input could not be carried through. The message names the way out. Exit status 1."""


def did_you_mean(word: str, options: Iterable[str]) -> str:
    """A sentence that suggests the nearest option, with a leading space; empty if none is near."""
    nearest = get_close_matches(word.lower(), list(options), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def bulleted(items: Sequence[str]) -> str:
    """Indented lines, cut where more would not be read."""
    lines = [f"  {item}" for item in items[:_MAX_LISTED]]
    if len(items) > _MAX_LISTED:
        lines.append(f"  and {len(items) - _MAX_LISTED:,} more")
    return "\n".join(lines)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
