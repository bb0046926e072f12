"""Reading text files in the encodings that editors save them in."""

import codecs
import os

from bs4 import UnicodeDammit

from halfstep.errors import InputError, first_line

StrPath = str | os.PathLike[str]

_MAX_BYTES = 2**28
# UnicodeDammit takes a file without any text for one that it could not decode.
_EMPTY_FILES = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read_bytes(path: StrPath, max_bytes: int = _MAX_BYTES) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (Path costs as much as the read)
            if os.fstat(file.fileno()).st_size > max_bytes:
                raise InputError(
                    f"{path}: is over the limit of {max_bytes >> 20:,} MiB for its kind."
                )
            return file.read()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({first_line(error)}).") from None


def decode(raw: bytes, encoding: str | None = None) -> str:
    """Decode by the byte-order mark, or else as UTF-8, `encoding` or Windows-1252, in order."""
    if raw in _EMPTY_FILES:
        return ""
    # Latin-1 accepts any bytes. Ending with it keeps UnicodeDammit from asking a statistical
    # detector, which misreads short lists of names and is installed on only some machines.
    encodings = ["utf-8", encoding or "cp1252", "cp1252", "latin-1"]
    text = UnicodeDammit(raw, user_encodings=encodings).unicode_markup or ""
    # Concatenated files have byte-order marks inside, and DOS's `copy` appends Ctrl-Z.
    return text.replace("\ufeff", "").rstrip("\x1a")


def read_text(path: StrPath, max_bytes: int = _MAX_BYTES) -> str:
    return decode(read_bytes(path, max_bytes))
