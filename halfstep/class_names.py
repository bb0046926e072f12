"""Class names: reading a list of them, and matching them between a model and a dataset."""

import re
import unicodedata
from collections.abc import Sequence

from halfstep.errors import InputError
from halfstep.text_files import StrPath, read_text

# Darknet's coco.names and Pascal VOC spell these of COCO's classes in their own way.
_SYNONYMS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}
# Terminal colour codes, and the NUL padding of a fixed-width field.
_CONTROL_CODES = re.compile(r"\x1b\[[\d;]*m|\x00")


def clean_name(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(_CONTROL_CODES.sub("", text).split()))


def read_names(path: StrPath) -> list[str]:
    """Read a file with one name per line, in the order of the class numbers."""
    names = [name for line in read_text(path).splitlines() if (name := clean_name(line))]
    if not names:
        raise InputError(f"{path}: is empty. Give it one class name a line.")
    return names


def match_names(names: Sequence[str], others: Sequence[str]) -> dict[int, int]:
    """Map indices of `names` to indices of `others`: exact matches first, then loose ones."""
    matches: dict[int, int] = {}
    for spelling in (str, _normalized):
        taken = set(matches.values())
        free = {spelling(name): at for at, name in enumerate(others) if at not in taken}
        for at, name in enumerate(names):
            if at not in matches and spelling(name) in free:
                matches[at] = free.pop(spelling(name))
    return matches


def _normalized(name: str) -> str:
    squeezed = re.sub(r"[\s_-]", "", name.casefold())
    return _SYNONYMS.get(squeezed, squeezed)
