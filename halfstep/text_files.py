"""Reading text files in the encodings that editors save them in."""

import codecs
import os
from collections.abc import Sequence
from typing import NamedTuple

from bs4 import UnicodeDammit

from halfstep.errors import InputError, first_line

StrPath = str | os.PathLike[str]

_MAX_BYTES = 2**28
# UnicodeDammit takes a file without any text for one that it could not decode.
_EMPTY_FILES = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_GUESSES = ("cp1252", "latin-1")
_MAX_NAMES_SHOWN = 8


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


class Decoded(NamedTuple):
    text: str
    is_guess: bool  # True if the bytes fit no known encoding, and were read as Windows-1252


def decode(raw: bytes, *encodings: str | None) -> Decoded:
    """Decode by the byte-order mark, or else as UTF-8, `encodings` or Windows-1252, in order."""
    if raw in _EMPTY_FILES:
        return Decoded("", False)
    # Latin-1 accepts any bytes. Ending with it keeps UnicodeDammit from asking a statistical
    # detector, which misreads short lists of names and is installed on only some machines.
    known = [each for each in encodings if each]
    found = UnicodeDammit(raw, user_encodings=["utf-8", *known, *_GUESSES])
    is_guess = found.original_encoding in _GUESSES and found.original_encoding not in known
    # Concatenated files have byte-order marks inside, and DOS's `copy` appends Ctrl-Z.
    return Decoded((found.unicode_markup or "").replace("\ufeff", "").rstrip("\x1a"), is_guess)


def read_text(path: StrPath, max_bytes: int = _MAX_BYTES) -> str:
    return decode(read_bytes(path, max_bytes)).text


def encoding_warning(files: Sequence[StrPath], names: Sequence[str]) -> str:
    """Word the warning for files whose encoding was guessed. `names` are as they were read."""
    shown = ", ".join(sorted(names, key=str.isascii)[:_MAX_NAMES_SHOWN])
    return (
        f"Files that are not Unicode, and were read as Windows-1252: {len(files):,} (first: "
        f"{files[0]}).{f' The names read as {shown}.' if shown else ''} If that is wrong, set "
        "data.encoding, such as gbk, shift_jis, cp949 or cp1251; cp1252 confirms it."
    )
