"""Reading text as editors really save it."""

import codecs
import os
from contextlib import suppress

from halfstep.errors import InputError, first_line

StrPath = str | os.PathLike[str]

MOST_BYTES = 2**28
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # first, since it starts like UTF-16's
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_DOS_END_OF_FILE = "\x1a"


def read_bytes(path: StrPath, most_bytes: int = MOST_BYTES) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (Path costs as much as the read)
            if os.fstat(file.fileno()).st_size > most_bytes:
                raise InputError(
                    f"{path}: is over the limit of {most_bytes >> 20:,} MiB for its kind."
                )
            return file.read()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({first_line(error)}).") from None


def decode(raw: bytes, fallback_encoding: str | None = None) -> str:
    """By the byte-order mark, else as UTF-8, the fallback or Windows-1252, in that order."""
    marked = [name for mark, name in _BYTE_ORDER_MARKS.items() if raw.startswith(mark)]
    for encoding in (*marked, "utf-8", fallback_encoding or "cp1252"):
        with suppress(UnicodeError, LookupError):
            # Files that were joined together have marks in their middle too.
            return raw.decode(encoding).replace("\ufeff", "").rstrip(_DOS_END_OF_FILE)
    return raw.decode("cp1252", errors="replace")


def read_text(path: StrPath, most_bytes: int = MOST_BYTES) -> str:
    return decode(read_bytes(path, most_bytes))
