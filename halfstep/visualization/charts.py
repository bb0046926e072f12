"""What every chart shares: no global state, and users' names shown as plain text."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from halfstep.terminal import printable

log = logging.getLogger(__name__)

MAX_SERIES = 10  # the colours that can be told apart
_MAX_TEXT = 28


@contextmanager
def chart(file: Path, width: float = 7, height: float = 4.5) -> Iterator[Figure]:
    """A figure to draw on, which is then saved."""
    style = {
        "text.parse_math": False,
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((width, height), dpi=100, layout="constrained")
        yield figure
        figure.savefig(file)


def short(name: str) -> str:
    """A leading space keeps a name that starts with an underscore in a legend."""
    return " " + printable(name if len(name) <= _MAX_TEXT else f"{name[: _MAX_TEXT - 1]}…")


@contextmanager
def never_failing(what: str) -> Iterator[None]:
    """A picture is not worth a run."""
    try:
        yield
    except Exception as error:
        log.warning(f"Could not draw {what} ({type(error).__name__}: {error}).")
