"""Reading text as editors really save it."""

import codecs
from contextlib import suppress
from pathlib import Path

from halfstep.errors import InputError, first_line

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # first, since it starts like UTF-16's
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_DOS_END_OF_FILE = "\x1a"


def read_text(path: Path, fallback_encoding: str | None = None) -> str:
    """Decode by the byte-order mark, else as UTF-8, the fallback or Windows-1252, in that order."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({first_line(error)}).") from None
    marked = [name for mark, name in _BYTE_ORDER_MARKS.items() if raw.startswith(mark)]
    for encoding in (*marked, "utf-8-sig", fallback_encoding or "cp1252"):
        with suppress(UnicodeDecodeError, LookupError):
            return raw.decode(encoding).rstrip(_DOS_END_OF_FILE)
    return raw.decode("cp1252", errors="replace")
