"""Lists of a split's images, such as train.txt: finding them, and reading their lines."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from itertools import islice

from halfstep.data.image_files import USUAL_SUFFIXES
from halfstep.data.readers.file_index import FileIndex, split_path, written_parts
from halfstep.data.readers.ledger import Ledger
from halfstep.data.readers.split_names import plain_role, role_in_name, role_of
from halfstep.errors import InputError

_LINES_SAMPLED = 50
_CELL = re.compile(r'"[^"]*"|[^\t,;"]+')


def find_lists(index: FileIndex, labels: Container[str], ledger: Ledger) -> dict[str, list[str]]:
    """Return each split's lists. A name such as cat_val.txt counts if no list has a plainer one."""
    files = [file for file in index.files(".txt", ".list", ".lst", ".csv") if file not in labels]
    by_role: dict[str, list[str]] = defaultdict(list)
    for is_named_so in (is_plain_list, _is_named_for_split, _mentions_split):
        lists = [file for file in files if is_named_so(file)]
        if index.version > 1:
            lists = [file for file in lists if _names_images(file, index, ledger)]
        # VOC also lists its segmentation and layout tasks under the same names.
        main = [file for file in lists if os.path.basename(os.path.dirname(file)).lower() == "main"]
        taken = {*by_role, "train"} if "trainval" in by_role else {*by_role}
        for file in main or lists:
            if (role := role_in_name(file, index.version) or "") not in taken:
                by_role[role].append(file)
        if index.version == 1:
            break
    return dict(by_role)


def is_plain_list(file: str) -> bool:
    _, stem, suffix = split_path(file)
    return suffix in (".txt", ".list") and bool(plain_role(re.sub(r"^(\d+|autosplit)_", "", stem)))


def list_entries(file: str, ledger: Ledger) -> Iterator[tuple[int, str]]:
    is_table = split_path(file)[2] == ".csv"
    for number, line in enumerate(ledger.read_text(file).splitlines(), start=1):
        if is_table and not line.startswith("#"):  # The file's name may be in any column.
            cells = (cell.strip('" ') for cell in _CELL.findall(line))
            line = next((cell for cell in cells if split_path(cell)[2] in USUAL_SUFFIXES), line)
        if (entry := line.strip().strip("\"'")) and not entry.startswith("#"):
            yield number, entry


def readings(entry: str) -> Iterator[tuple[str, str]]:
    """Yield each (path, file name) that a line may mean: it may have more columns after a path."""
    first_cell, first_word = (re.split(marks, entry)[0] for marks in (r'[\t,;"]', r'[\s,;"]'))
    for written in (entry, first_word, first_cell, entry.rpartition(" ")[0].rstrip()):
        yield written, next(reversed(written_parts(written)), "")


def _is_named_for_split(file: str) -> bool:
    return bool(role_of(split_path(file)[1]))


def _mentions_split(file: str) -> bool:
    return bool(role_in_name(file, 2))


def _names_images(file: str, index: FileIndex, ledger: Ledger) -> bool:
    """Tell a list from, say, a log that is called training.txt."""
    with suppress(InputError):
        entries = [entry for _, entry in islice(list_entries(file, ledger), _LINES_SAMPLED)]
        # A table of results may begin its rows with numbers, which are also images' names.
        is_table = not is_plain_list(file) and any(re.match(r"\d+[\s,;]", e) for e in entries)
        return not is_table and any(
            index.images_named(re.sub(r"\.(xml|txt|json)$", "", name))
            for entry in entries
            for _, name in readings(entry)
        )
    return is_plain_list(file)  # so that reading it names the cause
