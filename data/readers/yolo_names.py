"""The names of YOLO's class numbers, and the mistakes that would shift them."""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from halfstep.class_names import name_lines, shared_length
from halfstep.data.readers.descriptors import Descriptor
from halfstep.data.readers.ledger import Ledger
from halfstep.errors import InputError

NAMES_STEMS = ("classes", "labels", "names", "class_names", "classnames", "predefined_classes")
_COMMENT = re.compile(r"(#|//)(?!\d).+")  # "#" alone, or "#10", may be a class.
_HEADINGS = (*NAMES_STEMS, "class", "class name", "class names", "class_name")
_MAX_UNUSED_NUMBERS = 100

Names = dict[int, str]
Used = Mapping[int, str]  # class number → the file and line where it first appears


def closest_files(files: Sequence[str], folder: str) -> list[str]:
    """Find the names files for a folder, since each may number its classes differently."""

    def closeness(file: str) -> tuple[int, int]:
        parts = os.path.dirname(file).split(os.sep)
        return shared_length(parts, folder.split(os.sep)), -len(parts)

    best = max(map(closeness, files), default=None)
    return [file for file in files if closeness(file) == best]


def names_from_files(files: Sequence[str], used: Used, ledger: Ledger, version: int) -> Names:
    """Read names files that have an equal claim, and so must agree."""
    file, *rivals = files
    lines = name_lines(ledger.read_text(file), file)
    for rival in rivals:
        if [*filter(None, name_lines(ledger.read_text(rival), rival))] != [*filter(None, lines)]:
            raise InputError(
                f"{file} and {rival} name different classes. Choose with data.names=FILE."
            )
    ledger.used.update(files)
    names = _number_lines(lines, file, used, ledger, version)
    _warn_of_repeats(names, file, ledger)
    return names


def names_from_descriptor(
    descriptor: Descriptor, used: Used, ledger: Ledger, version: int
) -> Names:
    if descriptor.names_file:
        names = names_from_files([descriptor.names_file], used, ledger, version)
    else:
        names = descriptor.names
        _warn_of_repeats(names, descriptor.file, ledger)
    if descriptor.class_count not in (None, len(names), max(names) + 1):
        raise InputError(
            f"{descriptor.file}: states {descriptor.class_count} classes but names {len(names)}. "
            "Make them agree."
        )
    return names


def names_from_numbers(used: Used, stated_count: int, ledger: Ledger, version: int) -> Names:
    ledger.notes.append(
        "No class names were found, so classes are numbered. data.names=FILE names them."
    )
    known = sorted({*used, *range(stated_count)})
    numbers = list(range(max(known, default=-1) + 1))
    is_sparse = len(numbers) - len(known) > _MAX_UNUSED_NUMBERS and version > 1
    strays = [after for before, after in pairwise(known) if after > before + 1]
    strays = [number for number in known if number >= stated_count > 0] or strays
    if strays:
        outcome = "Only the numbers in use become classes" if is_sparse else "It is kept as a class"
        ledger.notes.append(
            f"{used[strays[-1]]}: class {strays[-1]} does not follow on from the other class "
            f"numbers, and may be a typing mistake. {outcome}."
        )
    return {number: str(number) for number in (known if is_sparse else numbers)}


def _number_lines(lines: list[str], file: str, used: Used, ledger: Ledger, version: int) -> Names:
    """Tools differ on whether blank and comment lines take a number, so the labels decide."""
    odd = {
        at for at, line in enumerate(lines) if not line or (version > 1 and _is_remark(line, at))
    }
    if len(odd) == len(lines):  # Names such as hashtags only look like comments.
        odd = {at for at in odd if not lines[at]}
    names = dict(enumerate(line for at, line in enumerate(lines) if at not in odd))
    if not odd:
        return names
    by_line = {at: line for at, line in enumerate(lines) if at not in odd or (line and at in used)}
    if version > 1 and used.keys() <= by_line.keys() and not used.keys() <= names.keys():
        names, outcome = by_line, "The labels only fit if every line has a class number"
    else:
        outcome = "Such lines are skipped, and take no class number"
    first, last = min(odd), max(names)
    what = f"'{lines[first][:60]}' looks like a comment" if lines[first] else "is blank"
    more = f" (and {len(odd) - 1:,} more lines)" if len(odd) > 1 else ""
    ledger.notes.append(
        f"{file}, line {first + 1}{more}: {what}. {outcome}, so '{names[last]}' is class {last}."
    )
    return names


def _is_remark(line: str, at: int) -> bool:
    return bool(_COMMENT.fullmatch(line)) or (at == 0 and line.lower().rstrip(":") in _HEADINGS)


def _warn_of_repeats(names: Names, file: str, ledger: Ledger) -> None:
    first: dict[str, int] = {}
    repeats = [
        f"'{name}' is both {first[name]} and {number}"
        for number, name in names.items()
        if first.setdefault(name, number) != number
    ]
    ledger.count(
        f"Names repeated in {file}, whose numbers become one class",
        repeats,
        "If a line is repeated by mistake, every later class is shifted.",
    )
