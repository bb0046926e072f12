"""Helpers for all charts. They leave matplotlib's global state alone."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from halfstep.terminal import printable

log = logging.getLogger(__name__)

MAX_SERIES = 10  # matplotlib's colour cycle repeats after this many.
_MAX_NAME_LENGTH = 28


@contextmanager
def chart(file: Path, width: float = 7, height: float = 4.5) -> Iterator[Figure]:
    """Yield a figure of this size in inches, and save it to `file` when the block ends."""
    style = {
        "text.parse_math": False,  # A class name may contain dollar signs.
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # The font lacks some scripts.
        figure = Figure((width, height), dpi=100, layout="constrained")
        yield figure
        figure.savefig(file)


def display_name(name: str) -> str:
    """Shorten a name. The leading space stops legends from hiding one that starts with "_"."""
    is_long = len(name) > _MAX_NAME_LENGTH
    return " " + printable(f"{name[: _MAX_NAME_LENGTH - 1]}…" if is_long else name)


@contextmanager
def never_failing(what: str) -> Iterator[None]:
    """Turn any error in the block into a warning, so that a plot never fails a run."""
    try:
        yield
    except Exception as error:
        log.warning(f"Could not draw {what} ({type(error).__name__}: {error}).")
