"""YOLO and darknet text: one file per image, with a class number and four fractions per line."""

import os
import re
from collections import defaultdict
from contextlib import suppress

from halfstep.class_names import name_lines
from halfstep.data.dataset import NORMAL
from halfstep.data.readers import yolo_names
from halfstep.data.readers.descriptors import Descriptor
from halfstep.data.readers.file_index import FileIndex, nearest, proximity, split_path
from halfstep.data.readers.pairing import SECOND_LABELS
from halfstep.data.readers.records import Box, ParsedLabels, Record
from halfstep.data.readers.split_names import role_in_name
from halfstep.data.readers.yolo_names import NAMES_STEMS, Names
from halfstep.data.readers.yolo_rows import (
    MAX_BYTES,
    Row,
    count_sixth_columns,
    has_landmarks,
    read_rows,
    to_corners,
)
from halfstep.errors import InputError
from halfstep.text_files import read_text

_LOOKS_LIKE_A_ROW = re.compile(r"\s*\d+(\.0*)?([\s,;]+[-+\d.e]+){4}")
_HAS_NUMBERS = re.compile(r"\d[\"\s,;]+[-+.\"]*\d[\d.]*[\"\s,;]+[-+.\"]*\d")  # three in a row
_FILES_SAMPLED = 20

Rows = dict[str, list[Row]]  # by label file


def label_files(index: FileIndex) -> list[str]:
    """Find the text files that have an image's name, except captions, lists and names files."""
    by_folder = defaultdict(list)
    for file in index.files(".txt"):
        if index.images_named(split_path(file)[1]):
            by_folder[os.path.dirname(file)].append(file)
    if index.version == 1:
        return [file for files in by_folder.values() for file in files]
    return [
        file
        for files in by_folder.values()
        if not _are_prose(files[:: max(1, len(files) // _FILES_SAMPLED)])
        for file in files
        if not (_has_special_name(file) and _are_prose([file]))
    ]


def read_yolo(
    index: FileIndex,
    files: list[str],
    descriptor: Descriptor | None,
    names_file: str | None,
    encoding: str | None,
) -> ParsedLabels:
    parsed = ParsedLabels(encoding, title="YOLO text", place_word="line", in_fractions=True)
    images, rows = _read_files(index, files, parsed)
    names = _names_by_folder(index, files, rows, descriptor, names_file, parsed)
    parsed.classes = list(dict.fromkeys(name for each in names.values() for name in each.values()))
    with_landmarks = bool(descriptor and descriptor.has_keypoints)
    with_landmarks = with_landmarks or has_landmarks(rows, parsed, index.version)
    count_sixth_columns(rows, parsed)
    for file, image in images.items():
        try:
            boxes = _to_boxes(rows.pop(file), file, names[os.path.dirname(file)], with_landmarks)
            parsed.records.append(Record(image, file, boxes))
        except InputError as problem:
            parsed.problems.append(str(problem))
            parsed.spoiled.add(image)

    # A label file whose image is missing is told from a README by its content.
    paired, folders = set(files), set(map(os.path.dirname, files))
    for file in index.files(".txt"):
        is_among_labels = file not in paired and os.path.dirname(file) in folders
        if is_among_labels and _LOOKS_LIKE_A_ROW.match(_text_or_empty(file)):
            parsed.add_orphan(file)
    return parsed


def _read_files(
    index: FileIndex, files: list[str], parsed: ParsedLabels
) -> tuple[dict[str, str], Rows]:
    """Return the image and the rows of each label file that can be read."""
    images, rows, broken = {}, {}, []
    for file in files:
        with parsed.collecting_problems():
            image = nearest(index.images_named(split_path(file)[1]), file)
            try:
                rows[file], images[file] = read_rows(file), image
            except InputError as problem:
                broken.append((file, image, str(problem)))
    # A converted dataset often keeps its original labels, in another format, in another folder.
    read_from = {image: file for file, image in images.items()} if broken else {}
    folders = set(map(os.path.dirname, read_from.values()))
    for file, image, cause in broken:
        other = read_from.get(image)
        is_original = other and os.path.dirname(file) not in folders
        if other and is_original and proximity(image, other) >= proximity(image, file):
            parsed.leave_out(SECOND_LABELS, [file])
        else:
            parsed.problems.append(cause)
            parsed.spoiled.add(image)
    return images, rows


def _names_by_folder(
    index: FileIndex,
    files: list[str],
    rows: Rows,
    descriptor: Descriptor | None,
    names_file: str | None,
    parsed: ParsedLabels,
) -> dict[str, Names]:
    labels = set(files)
    plain = [file for file in index.files(".txt") if split_path(file)[1].lower() in NAMES_STEMS]
    found = [*index.files(".names", ".labels"), *(file for file in plain if file not in labels)]
    is_described = not names_file and descriptor and (descriptor.names or descriptor.names_file)
    candidates = [names_file] if names_file else [] if is_described else found
    sources = {
        folder: tuple(yolo_names.closest_files(candidates, folder))
        for folder in dict.fromkeys(map(os.path.dirname, files))
    }
    used: dict[tuple[str, ...], dict[int, str]] = {source: {} for source in sources.values()}
    for file, each in rows.items():
        numbers = used[sources[os.path.dirname(file)]]
        for row in each:
            if row.label not in numbers:
                numbers[row.label] = f"{file}, line {row.line}"

    names = {}
    for source, numbers in used.items():
        if source:
            names[source] = yolo_names.names_from_files(source, numbers, parsed, index.version)
        elif descriptor and is_described:
            names[()] = yolo_names.names_from_descriptor(descriptor, numbers, parsed, index.version)
        else:
            count = (descriptor and descriptor.class_count) or 0
            names[()] = yolo_names.names_from_numbers(numbers, count, parsed, index.version)
    # Labelling tools leave copies of the names in each folder.
    known = [list(each.values()) for each in names.values()]
    for file in found:
        with suppress(InputError):
            if file not in parsed.used and name_lines(read_text(file), file) in known:
                parsed.used.add(file)
    return {folder: names[source] for folder, source in sources.items()}


def _to_boxes(rows: list[Row], file: str, names: Names, with_landmarks: bool) -> list[Box]:
    boxes = []
    for line, label, values in rows:
        try:
            if label not in names:
                has_gaps = len(names) <= max(names)
                known = "the named numbers" if has_gaps else f"0 to {len(names) - 1}"
                raise InputError(f"class {label} is not one of {known}. Correct it, or name it.")
            boxes.append(Box(names[label], *to_corners(values, with_landmarks), NORMAL, line))
        except InputError as problem:
            raise InputError(f"{file}, line {line}: {problem}") from None
    return boxes


def _has_special_name(file: str) -> bool:
    """An image called test.jpg or labels.jpg does not make test.txt or labels.txt its labels."""
    stem = split_path(file)[1].lower()
    if stem in (*NAMES_STEMS, "readme"):
        return True
    return len(stem) < 16 and not stem[-1:].isdigit() and bool(role_in_name(file, 2))


def _are_prose(files: list[str]) -> bool:
    texts = [re.sub("#.*", "", _text_or_empty(file)).strip() for file in files]
    return any(texts) and not any(map(_HAS_NUMBERS.search, texts))


def _text_or_empty(file: str) -> str:
    try:
        return read_text(file, MAX_BYTES)
    except InputError:
        return ""
